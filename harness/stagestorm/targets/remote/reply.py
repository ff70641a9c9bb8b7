"""Reads the body of a reply, up to a limit."""

from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from stagestorm.plan.body import is_json
from stagestorm.record.rows import Exchange
from stagestorm.targets.base import Failure
from stagestorm.targets.remote.connections import Response
from stagestorm.targets.trace import CURRENT
from stagestorm.units import format_bytes

NOT_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)


class BadReply(Exception):
    """`message` may quote the server at length: it is masked before it is cut short."""

    def __init__(self, kind: str, message: str) -> None:
        self.failure = Failure(kind, message)


def note(exchange: Exchange) -> None:
    if trace := CURRENT.get():
        trace.exchange = exchange


class Reply:
    def __init__(self, response: Response, most_bytes: float, head_only: bool) -> None:
        self.status = response.head.code
        content_type = response.head.headers.get("Content-Type", "").lower()
        self.media_type = content_type.partition(";")[0].strip()
        self._charset = content_type.partition("charset=")[2].partition(";")[0].strip('" ')
        self._response = response
        self._most_bytes = most_bytes
        self._head_only = head_only
        self._bytes = 0

    async def chunk(self) -> bytes:
        """What has arrived since the last call, or nothing at the end."""
        chunk = await self._response.content.readany()
        self._bytes += len(chunk)
        if self._bytes > self._most_bytes:
            limit = format_bytes(self._most_bytes)
            raise BadReply("too_large", f"the reply is over {limit}. To allow it, set max_reply.")
        return chunk

    async def text(self) -> str:
        chunks = []
        while chunk := await self.chunk():
            chunks.append(chunk)
        body = b"".join(chunks)
        try:
            text = body.decode(self._charset or "utf-8", "replace")
        except LookupError:
            text = body.decode(errors="replace")
        return text.removeprefix("\ufeff")

    async def value(self) -> Any:
        """The body as JSON if it is JSON, and else as text."""
        text = await self.text()
        if self.status in (204, 205) or self._head_only:
            return text
        if is_json(self.media_type):
            try:
                return msgspec.json.decode(text)
            except NOT_JSON as error:
                message = f"it is sent as JSON, but is not ({error}): {text}"
                raise BadReply("bad_json", message) from None
        # Lines of JSON are text however many they are, so that a check means one thing.
        if "json" not in self.media_type and text.lstrip().startswith(("{", "[")):
            with suppress(*NOT_JSON):
                return msgspec.json.decode(text)
        return text

    async def refusal(self) -> Failure:
        """The failure that a status other than 2xx is, however its body ends."""
        said = ""
        with suppress(BadReply, aiohttp.ClientError):
            said = (await self.text()).strip()
        if 300 <= self.status < 400 and (location := self._response.head.headers.get("Location")):
            said = f"it redirects to {location}, and redirects are not followed"
        status_line = f"{self.status} {self._response.head.reason or ''}".strip()
        return Failure(f"http_{self.status}", f"{status_line}: {said}" if said else status_line)
