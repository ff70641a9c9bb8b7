"""An actor's side of its sockets to the Locust workers."""

import asyncio
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from stagestorm.processes.wire import Channel, Reply, Request

Submit = Callable[[Request, Callable[[Reply], None]], None]

_NOT_INHERITED: WeakSet[socket.socket] = WeakSet()


def not_inherited(connection: socket.socket) -> socket.socket:
    """Others learn of an actor's death when its sockets close, so no fork may hold them open."""
    _NOT_INHERITED.add(connection)
    return connection


def _drop_in_child() -> None:
    # Replaced rather than closed, as the child's copies of our objects still name these numbers.
    nothing = os.open(os.devnull, os.O_RDWR)
    for connection in _NOT_INHERITED:
        if connection.fileno() >= 0:
            os.dup2(nothing, connection.fileno(), inheritable=False)
    os.close(nothing)


os.register_at_fork(after_in_child=_drop_in_child)


@contextmanager
def taking_requests(address: str, submit: Submit) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    callers: list[_Caller] = []
    with not_inherited(socket.socket(socket.AF_UNIX)) as listener:
        listener.bind(address)
        listener.listen()
        loop.add_reader(listener, lambda: callers.append(_Caller(listener.accept()[0], submit)))
        try:
            yield
        finally:
            loop.remove_reader(listener)
            for caller in callers:
                caller.close()


class _Caller:
    """One Locust worker's socket.

    A reply is written at once, not at the end of the loop's turn as a transport would write it:
    the next request may hold the loop, and this one must not time out for that.
    """

    def __init__(self, connection: socket.socket, submit: Submit) -> None:
        self._channel: Channel[list[Request]] = Channel(not_inherited(connection), list[Request])
        self._submit = submit
        self._loop = asyncio.get_running_loop()
        self._open = True
        self._loop.add_reader(connection, self._read)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._loop.remove_reader(self._channel.socket)
            self._loop.remove_writer(self._channel.socket)
            self._channel.socket.close()

    def _read(self) -> None:
        for batch in self._channel.receive(once=True):
            for request in batch:
                self._submit(request, self._reply)
        if self._channel.closed:
            self.close()

    def _reply(self, reply: Reply) -> None:
        if self._open:
            waiting = self._channel.backlog
            self._channel.send(reply)
            if self._channel.backlog and not waiting:
                self._loop.add_writer(self._channel.socket, self._write)

    def _write(self) -> None:
        self._channel.flush()
        if not self._channel.backlog:
            self._loop.remove_writer(self._channel.socket)
