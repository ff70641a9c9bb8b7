"""Requests, replies and rows on their way between processes: msgpack, behind a four-byte length.

    node ◄──control──► Locust worker ──[Request]──► actor
                                     ◄───Reply────

A Locust worker keeps one socket to each actor, however many requests are in flight. It has no
asyncio loop, so its control messages are here too, and not method calls as in `rpc`. Times named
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
from stagestorm.processes.rpc import Batch
from stagestorm.record.manifest import AnyReason
from stagestorm.record.rows import (
    CallRow,
    Detail,
    EventRow,
    Exchange,
    RequestRow,
    ResourceRow,
    StageRow,
)

T = TypeVar("T")

REPLY_GRACE_S = 2.0
"""How long after a deadline a Locust worker waits for the actor's reply."""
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
    """False for a request that is not part of the load."""


class Reply(msgspec.Struct, array_like=True, gc=False):
    id: int
    outcome: Outcome
    started_at: float
    ended_at: float
    checked: bool = False
    detail: Detail | None = None
    exchange: Exchange | None = None
    check_delay_s: float = 0.0


class Rows(Batch):
    """New rows, by table. `at_s` is still a reading of the clock, not a time in the run."""

    stages: list[StageRow] = []
    events: list[EventRow] = []
    calls: list[CallRow] = []
    resources: list[ResourceRow] = []


class _ControlMessage(Batch, tag=True):
    pass


class Hello(_ControlMessage):
    pid: int


class Ready(_ControlMessage):
    hosts: list[str] = []
    """From a locustfile: those of its users."""


class JobRefused(_ControlMessage):
    problems: list[Problem]


class Start(_ControlMessage):
    origin_at: float


class Stop(_ControlMessage):
    pass


class LoadProgress(_ControlMessage):
    """The requests that have ended since the last report."""

    rows: list[RequestRow]
    sent: int
    names: list[str] = []
    """From a locustfile: the new names of requests, which take the next case numbers."""


class Done(_ControlMessage):
    duration_s: float | None = None
    """From a locustfile: how long its load lasted."""
    problems: list[AnyReason] = []
    left_out: list[str] = []
    """From a locustfile: the names of request events that were custom metrics."""


class Setup(_ControlMessage):
    """The worker's job, as JSON. Unlike msgpack, that holds any number or string of a plan."""

    json: str


Control = Hello | Setup | Ready | JobRefused | Start | Stop | LoadProgress | Done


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
            # `closed` is left to `receive`, which may still have messages to read.
            self._unsent.clear()

    def wait(self) -> T | None:
        """Block for the next messages, and return the last. None if the other end has gone."""
        while not (messages := self.receive()) and not self.closed:
            select.select([self.socket], [], [])
        return messages[-1] if messages else None

    def receive(self, *, once: bool = False) -> list[T]:
        """Every whole message that has arrived. `once` is for a caller that polls the socket."""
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
