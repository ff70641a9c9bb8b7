"""Method calls between two processes of one machine, over a Unix socket.

Each end serves one object, and calls the other end's through a proxy:

    connection = RpcConnection(reader, writer, serving=ActorEvents())
    actor = cast(Actor, connection.proxy)
    await actor.switch("slow", True)

Messages are pickles, so the socket must be in a folder that only this user can open.
"""

import asyncio
import inspect
import itertools
import pickle
import socket
import struct
import traceback
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_LENGTH = struct.Struct("!I")


class ConnectionLost(Exception):
    """The other process closed the connection, or died, before it replied."""


class RemoteError(Exception):
    """An unexpected exception in the other process. Its text is the traceback."""

    @property
    def summary(self) -> str:
        return str(self).strip().rpartition("\n")[2]


class Batch(msgspec.Struct):
    """A message with many rows. It pickles itself as msgpack, which is several times faster."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (type(self), msgspec.msgpack.encode(self))


def _unpack(kind: type[T], packed: bytes) -> T:
    return msgspec.msgpack.decode(packed, type=kind)


class Proxy:
    """Turns `proxy.method(*args)` into `call("method", *args)`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)


class RpcConnection:
    """Calls start in the order in which they were made, and async ones then run concurrently."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, serving: object = None
    ) -> None:
        self.serving = serving
        self.proxy = Proxy(self.call)
        self._writer = writer
        self._ids = itertools.count(1)
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._reading = asyncio.create_task(self._read(reader))

    @property
    def closed(self) -> bool:
        return self._reading.done()

    async def call(self, method: str, *args: Any) -> Any:
        """Returns what the method returns, and raises what it raises, or ConnectionLost."""
        if self.closed:
            raise ConnectionLost
        call_id = next(self._ids)
        self._pending[call_id] = reply = asyncio.get_running_loop().create_future()
        self._send(call_id, method, args)
        try:
            return unwrap(await reply)
        finally:
            del self._pending[call_id]

    def notify(self, method: str, *args: Any) -> None:
        """Calls a plain method, and waits for nothing."""
        self._send(0, method, args)

    async def flush(self) -> None:
        self._writer.transport.set_write_buffer_limits(0)
        with suppress(ConnectionError):
            await self._writer.drain()

    async def wait_closed(self) -> None:
        """Raises what a method that was called by `notify` raised, which ends the connection."""
        await asyncio.wait([self._reading])
        if not self._reading.cancelled():
            self._reading.result()

    def on_close(self, callback: Callable[[], None]) -> None:
        self._reading.add_done_callback(lambda _: callback())

    def close(self) -> None:
        self._reading.cancel()
        self._writer.close()

    def _send(self, call_id: int, method: str | None, payload: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(_frame((call_id, method, payload)))

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    self._handle(*await receive(reader))
        finally:
            self._writer.close()
            for task in self._tasks:
                task.cancel()
            for reply in self._pending.values():
                if not reply.done():
                    reply.set_result(ConnectionLost())

    def _handle(self, call_id: int, method: str | None, payload: Any) -> None:
        if method is None:
            if (reply := self._pending.get(call_id)) and not reply.done():
                reply.set_result(payload)
        elif not call_id:
            getattr(self.serving, method)(*payload)
        else:
            self._tasks.add(task := asyncio.create_task(self._reply(call_id, method, payload)))
            task.add_done_callback(self._tasks.discard)

    async def _reply(self, call_id: int, method: str, args: tuple[Any, ...]) -> None:
        self._send(call_id, None, await invoke(self.serving, method, args))


class Listener:
    """A Unix socket that queues its connections. Its file exists only while it is open."""

    def __init__(self, path: Path) -> None:
        self.address = str(path)
        self._path = path
        self._server: asyncio.Server | None = None
        self._callers: asyncio.Queue[Streams] = asyncio.Queue()

    async def open(self) -> None:
        self._server = await asyncio.start_unix_server(self._on_connection, self._path)

    async def has_caller(self) -> bool:
        return not self._callers.empty()

    async def accept(self) -> Streams:
        return await self._callers.get()

    def close(self) -> None:
        """The connections that were accepted stay open."""
        self._path.unlink(missing_ok=True)
        if self._server:
            self._server.close()
        while not self._callers.empty():
            self._callers.get_nowait()[1].close()

    def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._path.exists():
            self._callers.put_nowait((reader, writer))
        else:
            writer.close()  # It connected just before `close`.


async def gather(calls: Iterable[Awaitable[T]]) -> list[T]:
    """As `asyncio.gather`, except that the first failure cancels the other calls."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def invoke(target: object, method: str, args: tuple[Any, ...]) -> Any:
    """The method's result, or else its exception, for `unwrap` to raise in the caller."""
    try:
        result = getattr(target, method)(*args)
        return await result if inspect.isawaitable(result) else result
    except Exception as error:
        # Another library's exception may not survive pickling.
        is_ours = type(error).__module__.startswith("stagestorm.")
        return error if is_ours else RemoteError(traceback.format_exc())


def unwrap(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


def send(writer: asyncio.StreamWriter, message: object) -> None:
    """For a handshake, before the streams are given to an RpcConnection."""
    writer.write(_frame(message))


async def receive(reader: asyncio.StreamReader) -> Any:
    """Raises IncompleteReadError or ConnectionError if the other end has gone."""
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(length))


def handshake(connection: socket.socket, message: object) -> Any:
    """Sends a message and blocks for one, in a process that has no event loop yet.

    Returns None if the other end has gone. That end must send nothing more until it is answered.
    """
    with suppress(ConnectionError), connection.makefile("rb") as incoming:
        connection.sendall(_frame(message))
        if header := incoming.read(_LENGTH.size):
            return pickle.loads(incoming.read(*_LENGTH.unpack(header)))
    return None


def _frame(message: object) -> bytes:
    body = pickle.dumps(message)
    return _LENGTH.pack(len(body)) + body
