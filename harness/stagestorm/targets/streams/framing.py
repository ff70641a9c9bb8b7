"""Splits bytes into events, wherever the chunks happen to end."""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

NOT_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)

_BOM = b"\xef\xbb\xbf"
_LIKE_SSE = re.compile(
    rb"\s*(?:(?::|id:|retry:|event:).*\n\s*)*(?:data: ?\{|(?:data:.*\n)+\r?\n)"
    rb"|(?::(?: .*|\w*)|retry: ?\d+|event: ?[\w.-]+)\r?\n\s*\Z"
)
_BARE_LINE = re.compile(rb"data: (.*)|event: ?[\w.-]+")
_LINE_STARTS = (b"data:", b"event:", b"id:", b"retry:", b"error:", b":", b"{")
_LIKE_CODED_LINES = re.compile(rb'([03g]:".*"|[28]:\[.*\]|[9bdefh]:\{.*\})\r?\n')
_LINES_OF_JSON = ("ndjson", "jsonl", "json-lines", "json-seq", "stream+json", "json-stream")
# Vercel's data stream puts a code before each line. These are the same events in its SSE layout.
_CODES = {b"0": b"text-delta", b"3": b"error", b"9": b"tool-call", b"d": b"finish"}
_CODES |= {b"g": b"reasoning-delta"}


Event = tuple[bytes, bytes]
"""An event's name, which may be empty, and its data."""


class Framing:
    def __init__(self) -> None:
        self._unfinished: list[bytes] = []

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes."""
        self._unfinished.append(chunk)
        if b"\n" not in chunk:
            return []
        *lines, rest = b"".join(self._unfinished).replace(b"\r\n", b"\n").split(b"\n")
        self._unfinished = [rest]
        lines[0] = lines[0].removeprefix(_BOM)
        return list(filter(None, map(self._line, lines)))

    def end(self) -> list[Event]:
        """The last event, if the server left out the line break after it."""
        return self.feed(b"\n\n")

    def fits(self, first_chunk: bytes) -> bool:
        """False if the media type was wrong."""
        return not _begins_with_bare_object(first_chunk)

    def _line(self, line: bytes) -> Event | None:
        raise NotImplementedError


class ServerSentEvents(Framing):
    def __init__(self) -> None:
        super().__init__()
        self._name = b""
        self._data: list[bytes] = []

    def fits(self, first_chunk: bytes) -> bool:
        """Bare tokens are often sent under this media type, to keep proxies from buffering."""
        start = first_chunk.removeprefix(_BOM).lstrip()[:6]
        is_line = any(start.startswith(known) or known.startswith(start) for known in _LINE_STARTS)
        return is_line and super().fits(first_chunk)

    def _line(self, line: bytes) -> Event | None:
        if not line:
            event = (self._name, b"\n".join(self._data))
            self._name, self._data = b"", []
            return event if any(event) else None
        field, _, value = line.partition(b":")
        if field == b"data":
            # Any further space is part of the text.
            self._data.append(value.removeprefix(b" "))
        elif field == b"event":
            self._name = value.strip()
        elif field == b"error":
            # Not in the standard, but it is how llama.cpp has reported a failure.
            return (field, value.strip())
        elif field.startswith(b"{"):
            # Lines of JSON are often sent under this media type.
            return (b"", line)
        return None


class BareLines(ServerSentEvents):
    """What a client's `iter_lines` gives: a line in each chunk, without its line break."""

    def feed(self, chunk: bytes) -> list[Event]:
        return super().feed(chunk + (b"\n\n" if chunk.startswith(b"data:") else b"\n"))


class BareObjects(Framing):
    """JSON objects with no line break after each. Text between them is an event too."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[Event]:
        events, rest = [], self._rest + chunk
        while length := _object_length(start := rest.lstrip()):
            events.append((b"", start[:length]))
            rest = start[length:]
        if start and not start.startswith(b"{"):
            events.append((b"", rest))
            rest = b""
        self._rest = rest
        return events

    def end(self) -> list[Event]:
        return [(b"", self._rest)] if self._rest.strip() else []


class JsonLines(Framing):
    def _line(self, line: bytes) -> Event | None:
        data = line.strip(b"\x1e \t")
        return (b"", data.removeprefix(b"data:").lstrip()) if data else None


class CodedLines(Framing):
    def _line(self, line: bytes) -> Event | None:
        code, _, data = line.partition(b":")
        if not line:
            return None
        key = b"delta" if data.startswith(b'"') else b"metadata"
        return (b"", b'{"type":"%s","%s":%s}' % (_CODES.get(code, b"metadata"), key, data))


def declared_framing(media_type: str) -> Callable[[], Framing] | None:
    if media_type == "text/event-stream":
        return ServerSentEvents
    return JsonLines if any(word in media_type for word in _LINES_OF_JSON) else None


def apparent_framing(first_chunk: bytes) -> Callable[[], Framing] | None:
    """Guesses if the media type does not say. Servers write whole events at a time."""
    if _LIKE_SSE.match(first_chunk):
        return ServerSentEvents
    if _LIKE_CODED_LINES.match(first_chunk):
        return CodedLines
    if _begins_with_bare_object(first_chunk):
        return BareObjects
    line, newline, _ = first_chunk.partition(b"\n")
    return JsonLines if newline and isinstance(json_or_none(line), dict) else None


def is_bare_line(chunk: bytes) -> bool:
    line = _BARE_LINE.fullmatch(chunk)
    data = (line and line[1]) or b""
    return bool(line) and (not data.startswith(b"{") or _object_length(data) > 0)


def _begins_with_bare_object(chunk: bytes) -> bool:
    length = _object_length(chunk.partition(b"\n")[0])
    return bool(length) and chunk[length : length + 1] in (b"", b"{")


def _object_length(data: bytes) -> int:
    """The length of the JSON object that `data` starts with. 0 if there is no whole one."""
    if not data.startswith(b"{"):
        return 0
    try:
        # Latin-1 has one character for each byte.
        return json.JSONDecoder().raw_decode(data.decode("latin-1"))[1]
    except (ValueError, RecursionError):
        return 0


def json_or_none(data: bytes | str) -> Any:
    try:
        return msgspec.json.decode(data)
    except NOT_JSON:
        return None
