"""Server-sent events, from bytes that may be cut anywhere."""

from typing import NamedTuple


class Event(NamedTuple):
    name: bytes
    data: bytes


class EventParser:
    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._name = b""
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes."""
        self._unfinished.append(chunk)
        if b"\n" not in chunk:
            return []
        *lines, rest = b"".join(self._unfinished).split(b"\n")
        self._unfinished = [rest]
        events = []
        for line in lines:
            field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if field == b"data":
                self._data.append(value.strip())
            elif field == b"event":
                self._name = value.strip()
            elif field == b"error":
                # Not in the standard, but it is how llama.cpp has reported a failure.
                events.append(Event(field, value.strip()))
            elif line in (b"", b"\r"):
                if any(self._data) or self._name == b"error":
                    events.append(Event(self._name, b"\n".join(self._data)))
                self._name, self._data = b"", []
        return events

    def end(self) -> list[Event]:
        """The last event, if the server left out the blank line after it."""
        return self.feed(b"\n\n")
