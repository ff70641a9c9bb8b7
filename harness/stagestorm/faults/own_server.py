"""A proxy server that the run starts, and that takes its proxies along when it ends.

Whoever reaches its API could send a dependency's traffic, keys and all, anywhere. So the embedded
proxy's API is a Unix socket in the scratch folder. Toxiproxy's can only be a TCP port: that is
locked with a key or, on a system that will not have it, checked for proxies that are not ours.
"""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from stagestorm.errors import SetupError
from stagestorm.faults import port_key
from stagestorm.faults.toxiproxy_api import ProxyError, Route, ToxiproxyApi
from stagestorm.processes.supervisor import LOOPBACK, Child, Supervisor, python_module

_START_TIMEOUT_S = 30.0
_GRACE_S = 0.5
_CHECK_EVERY_S = 0.5
_CLOSE_POLLS = 100
_CLOSE_POLL_S = 0.02


class OwnServer:
    def __init__(self, process: Child, address: str | tuple[str, int], key: bytes = b"") -> None:
        self.process = process
        self.api = ToxiproxyApi(partial(_connect, process, address, key))
        self.taken_over = False
        """Something else made or redirected a proxy, so the server was killed."""
        self._routes: dict[str, Route] = {}

    async def create(self, dependency: str, port: int, upstream: str) -> str:
        """The name of a new proxy, from `port` on loopback to `upstream`."""
        # The prefix keeps a dependency named `..` from being read as a step in a URL's path.
        name = f"to-{dependency}"
        self._routes[name] = route = Route(f"{LOOPBACK}:{port}", upstream)
        await self.api.create(name, *route)
        return name

    async def _kill_if_taken_over(self) -> None:
        while not self.taken_over:
            await asyncio.sleep(_CHECK_EVERY_S)
            with suppress(ProxyError):
                found = await self.api.routes()
                self.taken_over = not found.items() <= self._routes.items()
        await self.process.kill()


def own_server(
    supervisor: Supervisor, binary: Path | None
) -> AbstractAsyncContextManager[OwnServer]:
    """Run Toxiproxy's server on loopback or, with no `binary`, the embedded proxy."""
    return _toxiproxy(supervisor, binary) if binary else _embedded(supervisor)


@asynccontextmanager
async def _embedded(supervisor: Supervisor) -> AsyncIterator[OwnServer]:
    address = str(supervisor.scratch / f"embedded-{os.urandom(4).hex()}.api")
    command = python_module("stagestorm.faults.embedded", address)
    async with supervisor.start(
        "embedded-proxy", command, grace_s=_GRACE_S, trusted=True
    ) as process:

        async def listening() -> bool:
            with suppress(OSError), _connect(process, address, b"", _START_TIMEOUT_S):
                return True
            return False

        await process.until_ready(listening, _START_TIMEOUT_S)
        yield OwnServer(process, address)


@asynccontextmanager
async def _toxiproxy(supervisor: Supervisor, binary: Path) -> AsyncIterator[OwnServer]:
    address = LOOPBACK, supervisor.reserve_port()
    command = [str(binary), "-host", LOOPBACK, "-port", str(address[1]), "-proxy-metrics"]
    # At any lower level, Toxiproxy logs every connection. A multipath socket takes no key.
    env = {**os.environ, "LOG_LEVEL": "error", "GODEBUG": "multipathtcp=0"}
    async with supervisor.start(
        "toxiproxy", command, env=env, grace_s=_GRACE_S, trusted=True
    ) as process:
        listener: list[tuple[int, int]] = []

        # Toxiproxy runs on if its port was taken, so an answer there could be a stranger's.
        async def listening() -> bool:
            listener[:] = await asyncio.to_thread(_sockets, process, address, psutil.CONN_LISTEN)
            return bool(listener)

        await process.until_ready(listening, _START_TIMEOUT_S)
        try:
            key = port_key.lock(*listener[0])
        except OSError:
            key = b""
        server = OwnServer(process, address, key)
        await _refuse_if_used(server, address)
        checking = None if key else asyncio.create_task(server._kill_if_taken_over())
        try:
            yield server
        finally:
            if checking:
                checking.cancel()


async def _refuse_if_used(server: OwnServer, address: tuple[str, int]) -> None:
    """A connection made before the lock would go on working, and so would a proxy."""
    try:
        # Connections are accepted in order, so after this the server holds every earlier one.
        await server.api.version()
        for _ in range(_CLOSE_POLLS):
            if len(await asyncio.to_thread(_sockets, server.process, address)) == 1:
                if not await server.api.routes():
                    return
                break
            await asyncio.sleep(_CLOSE_POLL_S)
    except ProxyError as error:
        raise SetupError(f"{server.process.name} started, but {error}.") from None
    raise SetupError(
        f"Something else on this machine used Toxiproxy's API as it started on port {address[1]}. "
        "That could send a dependency's traffic anywhere, so the run was not begun."
    )


def _sockets(
    child: Child, address: tuple[str, int], status: str | None = None
) -> list[tuple[int, int]]:
    """The pid and descriptor of each at `address`, in `child` or, if it is a shim, its children."""
    try:
        leader = psutil.Process(child.pid)
        return [
            (process.pid, connection.fd)
            for process in (leader, *leader.children(recursive=True))
            for connection in process.net_connections("tcp4")
            if connection.laddr == address and status in (None, connection.status)
        ]
    except psutil.Error:
        return []


def _connect(
    process: Child, address: str | tuple[str, int], key: bytes, timeout_s: float
) -> socket.socket:
    # A closed port's refusal is not signed, so a client with a key would never hear it.
    if not process.running:
        raise ConnectionRefusedError
    client = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    try:
        if key:
            port_key.sign(client, key)
        client.settimeout(timeout_s)
        client.connect(address)
    except OSError:
        client.close()
        raise
    return client
