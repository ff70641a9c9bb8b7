"""Rewrites or cuts the body of a reply as it passes through the proxy."""

import json
import zlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from stagestorm.faults.http.framing import LAST_CHUNK, Body, Head, chunk
from stagestorm.faults.http.pipe import Dropped, Pipe

_STREAM_CUT_BYTES = 1024
_COMPRESSED = (b"gzip", b"x-gzip", b"deflate")
_JSON_LINES = (b"ndjson", b"jsonl", b"json-lines")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32

BodyChange = Callable[[bytes], bytes]


def is_readable(head: Head) -> bool:
    """Whether `changed` can undo the reply's compression."""
    return head[b"content-encoding"].lower() in (b"", b"identity", *_COMPRESSED)


def changed(head: Head, body: Body, source: Pipe, change: BodyChange) -> AsyncIterator[bytes]:
    """The reply and its head, with `change` applied to each event or line, or to the whole body."""
    content, kind = _content(head, body, source), head[b"content-type"].lower()
    head = head.changed({b"content-encoding": None, b"content-length": None})
    if b"event-stream" in kind:
        return _as_framed(head, body, _by_line(content, lambda line: _in_event(line, change)))
    if any(word in kind for word in _JSON_LINES):
        return _as_framed(head, body, _by_line(content, change))
    return _at_once(head, content, change)


def emptied(text: bytes) -> bytes:
    try:
        return json.dumps(_emptied_json(json.loads(text))).encode()
    except (ValueError, RecursionError):
        return b""


def _emptied_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _emptied_json(item) for key, item in value.items()}
    if isinstance(value, list):
        # A vector database gives a list for each query, even when it finds nothing.
        return [[] for _ in value] if all(isinstance(item, list) for item in value) else []
    return "" if isinstance(value, str) else value


def _in_event(line: bytes, change: BodyChange) -> bytes:
    field, _, data = line.partition(b":")
    is_content = field == b"data" and data.strip() not in (b"", b"[DONE]")
    return b"data: " + change(data.strip()) if is_content else line


async def truncated(head: Head, body: Body, source: Pipe) -> AsyncIterator[bytes]:
    """The head and the start of the body. Then it raises Dropped."""
    enough = body.length // 2 if body.length else 2 * _STREAM_CUT_BYTES
    seen = bytearray()
    async for _, content in body.pieces(source):
        seen += content
        if len(seen) >= enough:
            break
    kept = bytes(seen[: enough if body.length else min(len(seen), enough) // 2])
    yield head.raw + (chunk(kept) if body.chunked else kept)
    raise Dropped


async def _content(head: Head, body: Body, source: Pipe) -> AsyncIterator[bytes]:
    is_compressed = head[b"content-encoding"].lower() in _COMPRESSED
    inflate = zlib.decompressobj(_GZIP_OR_ZLIB).decompress
    async for _, content in body.pieces(source):
        try:
            yield inflate(content) if is_compressed else content
        except zlib.error:
            raise Dropped from None


async def _by_line(content: AsyncIterator[bytes], change: BodyChange) -> AsyncIterator[bytes]:
    def rewritten(line: bytes) -> bytes:
        text = line.rstrip(b"\r")
        return change(text) + line[len(text) :] if text else line

    rest = b""
    async for data in content:
        *lines, rest = (rest + data).split(b"\n")
        yield b"".join(rewritten(line) + b"\n" for line in lines)
    yield rewritten(rest)


async def _as_framed(head: Head, body: Body, content: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A stream stays a stream. One that came with a length needs a new one, so it is gathered."""
    if body.length:
        async for data in _at_once(head, content, lambda whole: whole):
            yield data
        return
    yield head.raw
    async for data in content:
        yield chunk(data) if body.chunked else data
    yield LAST_CHUNK if body.chunked else b""


async def _at_once(
    head: Head, content: AsyncIterator[bytes], change: BodyChange
) -> AsyncIterator[bytes]:
    data = change(b"".join([piece async for piece in content]))
    yield (
        head.changed({b"transfer-encoding": None, b"content-length": b"%d" % len(data)}).raw + data
    )
