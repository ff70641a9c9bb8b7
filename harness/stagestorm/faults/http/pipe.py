"""One end of a connection. Unlike asyncio's streams, it reports a hang-up while nobody reads."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import cast

_MAX_UNREAD_BYTES = 1 << 18
_TLS_RECORD_BYTES = 1 << 14


class Dropped(Exception):
    """The connection ended, or its data cannot be parsed."""


class TlsSession:
    """The server's side of a client's TLS, with no I/O."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self.over = False
        self.alert: str | None = None
        """What OpenSSL calls the error that ended it."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def decrypt(self, data: bytes) -> bytes:
        """It also advances the handshake, so send `outgoing` afterwards."""
        self._incoming.write(data)
        pieces = []
        try:
            while not self.over:
                pieces.append(piece := self._ssl.read(_TLS_RECORD_BYTES))
                self.over = not piece
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self.over, self.alert = True, error.reason
        return b"".join(pieces)

    def encrypt(self, data: bytes) -> bytes:
        if data and not self.over:
            self._ssl.write(data)
        return self.outgoing()

    def outgoing(self) -> bytes:
        return self._outgoing.read()

    def close(self) -> bytes:
        """The close_notify alert. Without it, a reply that ends by closing looks cut short."""
        self.over = True
        with suppress(ssl.SSLError):
            self._ssl.unwrap()
        return self.outgoing()


class Pipe(asyncio.Protocol):
    def __init__(self, on_open: Callable[["Pipe"], None] | None = None) -> None:
        self.buffer = bytearray()
        self.closed = False
        self.on_close: Callable[[], object] | None = None
        self._tls: TlsSession | None = None
        self._on_open = on_open
        self._arrived = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self._on_open:
            self._on_open(self)

    def terminate_tls(self, session: TlsSession) -> None:
        """From the bytes in `buffer` on, what is read is decrypted and what is written encrypted.

        asyncio's `start_tls` cannot begin with a ClientHello that has already been read.
        """
        self._tls = session
        self.data_received(take(self.buffer, len(self.buffer)))

    def data_received(self, data: bytes) -> None:
        if self._tls:
            data = self._tls.decrypt(data)
            self._send(self._tls.outgoing())
            if self._tls.over:
                self.close()
        self.buffer += data
        self._arrived.set()
        if len(self.buffer) > _MAX_UNREAD_BYTES and not self._paused:
            self._paused = True
            self.transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._arrived.set()
        self._has_room.set()
        if self.on_close:
            self.on_close()

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    async def more(self) -> None:
        """Wait until `buffer` has grown. Raises Dropped if it never will."""
        size = len(self.buffer)
        while len(self.buffer) == size:
            if self.closed:
                raise Dropped
            self._arrived.clear()
            self._resume()
            await self._arrived.wait()

    def read_on(self) -> None:
        """Call it after taking from `buffer`: while reading is paused, no hang-up is seen."""
        if len(self.buffer) <= _MAX_UNREAD_BYTES:
            self._resume()

    def _resume(self) -> None:
        if self._paused and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()

    def write(self, data: bytes) -> None:
        """Does nothing once the other end has gone: reading is what finds that out."""
        self._send(self._tls.encrypt(data) if self._tls else data)

    def close(self) -> None:
        if self._tls:
            self._send(self._tls.close())
        self.transport.close()

    def _send(self, data: bytes) -> None:
        if data and not self.closed and not self.transport.is_closing():
            self.transport.write(data)

    async def drain(self) -> None:
        await self._has_room.wait()


async def splice(one: Pipe, other: Pipe) -> None:
    """Pass bytes both ways until either end has gone, and all that it sent is passed on."""
    one.on_close = other.on_close = None
    await asyncio.gather(_copy(one, other), _copy(other, one))


async def _copy(source: Pipe, sink: Pipe) -> None:
    with suppress(Dropped):
        while True:
            sink.write(take(source.buffer, len(source.buffer)))
            await sink.drain()
            if not source.buffer:
                await source.more()
    sink.close()


def take(buffer: bytearray, count: int) -> bytes:
    taken = bytes(buffer[:count])
    del buffer[:count]
    return taken
