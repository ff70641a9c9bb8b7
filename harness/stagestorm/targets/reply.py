"""Reads the body of an HTTP reply, up to a size limit."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import RawResponseMessage

from stagestorm.targets.base import CURRENT, BadReply, Failure
from stagestorm.targets.body import is_json
from stagestorm.targets.streams.completion import CompletionBuilder
from stagestorm.targets.streams.framing import (
    NOT_JSON,
    Framing,
    apparent_framing,
    declared_framing,
    json_or_none,
)
from stagestorm.targets.streams.joiner import StreamJoiner
from stagestorm.targets.streams.layouts import UNPARSED_TOKEN
from stagestorm.units import format_bytes

_END_OF_BODY_WAIT_S = 0.01
_STREAMED_AS_TEXT = ("", "text/plain", "text/markdown", "text/event-stream")


class HttpReply:
    def __init__(
        self,
        head: RawResponseMessage,
        content: aiohttp.StreamReader,
        max_bytes: float,
        head_only: bool,
    ) -> None:
        self.status = head.code
        content_type = head.headers.get("Content-Type", "").lower()
        self.media_type = content_type.partition(";")[0].strip()
        self._charset = content_type.partition("charset=")[2].partition(";")[0].strip('" ')
        self._head = head
        self._content = content
        self._max_bytes = max_bytes
        self._has_body = not head_only and self.status not in (204, 205)
        self._bytes = 0
        self._ahead: deque[tuple[bytes, float]] = deque()
        """The chunks that were read to tell the framing, and when each came."""

    @property
    def is_streamed_text(self) -> bool:
        is_text = self._has_body and self.media_type in _STREAMED_AS_TEXT
        return is_text and "Content-Length" not in self._head.headers

    async def framing(self) -> Callable[[], Framing] | None:
        """How the body is split into events, or None if it is not a stream of events."""
        if not self._has_body:
            return None
        if declared := declared_framing(self.media_type):
            return declared
        first = await self._read_ahead()
        # One line of JSON is a whole reply, unless more follows.
        is_one_line = first.startswith(b"{") and b"\n" not in first.rstrip()
        if is_one_line and not (b"}{" in first and json_or_none(first) is None):
            more = (await self._read_ahead()).strip()
            if not (more.startswith(b"{") or (more and first.endswith(b"\n"))):
                return None
        return apparent_framing(first)

    async def read_into(self, stream: StreamJoiner) -> None:
        if trace := CURRENT.get():
            trace.watch(stream)
        while not stream.is_over:
            chunk, came_at = await self._next()
            if not chunk:
                return
            stream.add(chunk, came_at)
        # The connection can be used again only if the body's end is read. But the answer is
        # whole, so a server that holds the stream open is not waited for.
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_END_OF_BODY_WAIT_S):
                while chunk := (await self._next())[0]:
                    stream.add(chunk)

    async def _read_ahead(self) -> bytes:
        self._ahead.append((chunk := await self._chunk(), time.monotonic()))
        return chunk

    async def _next(self) -> tuple[bytes, float]:
        return self._ahead.popleft() if self._ahead else (await self._chunk(), time.monotonic())

    async def _chunk(self) -> bytes:
        """What has arrived since the last call, or nothing at the end."""
        chunk = await self._content.readany()
        self._bytes += len(chunk)
        if self._bytes > self._max_bytes:
            limit = format_bytes(self._max_bytes)
            raise BadReply("too_large", f"the reply is over {limit}. To allow it, set max_reply.")
        return chunk

    async def text(self, due_at: float = 0.0) -> str:
        """With `due_at`, each chunk is timed as a token."""
        chunks, tokens = [], None
        if due_at and (trace := CURRENT.get()):
            trace.watch(tokens := CompletionBuilder(streamed=True))
        while True:
            chunk, came_at = await self._next()
            if not chunk:
                break
            chunks.append(chunk)
            if tokens:
                tokens.add(UNPARSED_TOKEN, (came_at - due_at) * 1000)
        if tokens:
            tokens.ended_ms = (came_at - due_at) * 1000
        body = b"".join(chunks)
        try:
            text = body.decode(self._charset or "utf-8", "replace")
        except LookupError:
            text = body.decode(errors="replace")
        return text.removeprefix("\ufeff")

    async def value(self, due_at: float) -> Any:
        """The body as JSON if it is JSON, and else as text."""
        text = await self.text(due_at if self.is_streamed_text else 0.0)
        if not self._has_body:
            return text
        if is_json(self.media_type):
            try:
                return msgspec.json.decode(text)
            except NOT_JSON as error:
                message = f"it is sent as JSON, but is not ({error}): {text}"
                raise BadReply("bad_json", message) from None
        # JSON Lines stay text even if there is one line, so that a check always sees one type.
        if "json" not in self.media_type and text.lstrip().startswith(("{", "[")):
            with suppress(*NOT_JSON):
                return msgspec.json.decode(text)
        return text

    async def error_body(self) -> str:
        """The body of a reply that is not a 2xx. Empty if it cannot be read to its end."""
        with suppress(BadReply, aiohttp.ClientError):
            return (await self.text()).strip()
        return ""

    def failure(self, body: str) -> Failure:
        if 300 <= self.status < 400 and (location := self._head.headers.get("Location")):
            body = f"it redirects to {location}, and redirects are not followed"
        status_line = f"{self.status} {self._head.reason or ''}".strip()
        return Failure(f"http_{self.status}", f"{status_line}: {body}" if body else status_line)
