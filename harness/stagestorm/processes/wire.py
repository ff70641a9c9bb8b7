"""The messages between a run's processes: msgpack, each behind a four-byte length.

    coordinator ◄──control──► Locust worker ──[Request]──► actor
         ▲                                  ◄───Reply────    │
         └────────────────────control────────────────────────┘

A Locust worker keeps one socket to each actor, however many requests are in flight. Times named
`_at` are readings of `time.monotonic()`, which all the processes of a machine share.
"""

import asyncio
import select
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from stagestorm.errors import Problem
from stagestorm.outcomes import Outcome
from stagestorm.record.manifest import AnyReason
from stagestorm.record.rows import Detail, EventRow, Exchange, RequestRow, StageRow

T = TypeVar("T")

REPLY_GRACE_S = 2.0
"""How long after a deadline a Locust worker waits to hear of it from the actor."""
REPORT_EVERY_S = 0.25

_LENGTH = struct.Struct("!I")
_READ_BYTES = 1 << 16
_encode = msgspec.msgpack.Encoder().encode


class Request(msgspec.Struct, array_like=True, gc=False):
    id: int
    case: int
    due_at: float
    metadata: dict[str, int] | None = None
    """From a trace's row, to add to the case's own."""
    due_s: float = 0.0
    """When it is due, from the start of the run."""
    recorded: bool = True
    """False for one that is no part of the load."""


class Reply(msgspec.Struct, array_like=True, gc=False):
    id: int
    outcome: Outcome
    started_at: float
    ended_at: float
    checked: bool = False
    detail: Detail | None = None
    exchange: Exchange | None = None
    check_delay_s: float = 0.0


class _Control(msgspec.Struct, tag=True):
    pass


class Hello(_Control):
    pid: int


class Ready(_Control):
    warnings: list[Problem] = []
    hosts: list[str] = []
    """From a locustfile: those of its users."""


class Refused(_Control):
    problems: list[Problem]


class Start(_Control):
    origin_at: float


class Stop(_Control):
    pass


class Progress(_Control):
    """From a Locust worker: the requests that have ended since its last word."""

    rows: list[RequestRow]
    sent: int
    names: list[str] = []
    """From a locustfile: the new names of requests, which take the next case numbers."""


class Observations(_Control):
    """From an actor. `at_s` in these rows is still on the machine's clock."""

    stages: list[StageRow]
    events: list[EventRow]
    hits: dict[str, int] = {}
    """For each fault inside the actor, how many calls it has met since the last word."""
    loop_lag_s: float = 0.0
    """How late the timer for this word ran."""


class Switch(_Control):
    """To an actor: turn one of its faults on or off. It answers with the same message."""

    fault: str
    on: bool


class Place(_Control):
    """To the Ray host: start one more actor, which is to connect to this control address."""

    address: str


class Done(_Control):
    duration_s: float | None = None
    """From a locustfile: how long its load lasted."""
    problems: list[AnyReason] = []
    left_out: list[str] = []
    """From a locustfile: the names of request events that were custom metrics."""


class TakeBaselines(_Control):
    """To an actor that has built its target. `from_file` once another has taken them."""

    from_file: bool


class Alone(_Control):
    """From the actor that takes the baselines: the case that it sends next, if there is one."""

    case: int | None


class Setup(_Control):
    """What a process is to do, as JSON: unlike msgpack, it holds any number or string of a plan."""

    json: str


Control = (
    Switch
    | Place
    | Hello
    | Setup
    | Ready
    | Refused
    | Start
    | Stop
    | Progress
    | Observations
    | Done
    | TakeBaselines
    | Alone
)


def frame(message: Any) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


async def messages(reader: asyncio.StreamReader, kind: Any) -> AsyncIterator[Any]:
    """What the other end sends with `frame`, until it has gone."""
    decode = msgspec.msgpack.Decoder(kind).decode
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
            yield decode(await reader.readexactly(length))


def connect(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


class Channel(Generic[T]):
    """A socket that never blocks: what it cannot take yet waits in a buffer."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.closed = False
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._received = bytearray()
        self._unsent = bytearray()

    @property
    def backlog(self) -> bool:
        return bool(self._unsent) and not self.closed

    def send(self, message: Any) -> None:
        self._unsent += frame(message)
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            # `closed` is left to `receive`, which may still have the peer's last words to read.
            self._unsent.clear()

    def wait(self) -> T | None:
        """Block for the next messages, and return the last. None if the other end has gone."""
        while not (messages := self.receive()) and not self.closed:
            select.select([self.socket], [], [])
        return messages[-1] if messages else None

    def receive(self, *, once: bool = False) -> list[T]:
        """Every whole message that has arrived. Reading `once` suits one who is told of more."""
        try:
            while chunk := self.socket.recv(_READ_BYTES):
                self._received += chunk
                if once:
                    break
            else:
                self.closed = True
        except BlockingIOError:
            pass
        except OSError:
            self.closed = True
        messages, position, data = [], 0, self._received
        while position + _LENGTH.size <= len(data):
            end = position + _LENGTH.size + _LENGTH.unpack_from(data, position)[0]
            if end > len(data):
                break
            messages.append(self._decode(data[position + _LENGTH.size : end]))
            position = end
        del data[:position]
        return messages


class Link:
    """One end of a control connection, for asyncio."""

    _decode = msgspec.msgpack.Decoder(Control).decode

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, message: Control) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Control | None:
        """None once the other end has gone."""
        try:
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            message: Control = self._decode(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return message

    async def flush(self) -> None:
        self._writer.transport.set_write_buffer_limits(0)
        await self._writer.drain()

    def close(self) -> None:
        self._writer.close()
