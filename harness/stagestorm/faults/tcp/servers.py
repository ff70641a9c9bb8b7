"""The server that holds a run's TCP proxies: one that the run starts, or one that the user runs."""

import asyncio
import ctypes
import errno
import os
import re
import socket
import struct
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from stagestorm.errors import SetupError
from stagestorm.faults.tcp.api import ProxyError, ProxyRoute, ToxiproxyApi
from stagestorm.faults.tcp.install import SETTING
from stagestorm.hosts import LOOPBACK
from stagestorm.plan.address import Address
from stagestorm.processes.supervisor import Child, Supervisor, python_module
from stagestorm.record.fault_problems import NoProxyMetrics

_START_TIMEOUT_S = 30.0
_GRACE_S = 0.5
_CHECK_EVERY_S = 0.5
_CLOSE_POLLS = 100
_CLOSE_POLL_S = 0.02
_MARKED = re.compile(r"stagestorm-[0-9a-f]{16}-.+")
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_TCP_MD5SIG_EXT, _BY_PREFIX = 32, 1
# `struct tcp_md5sig` in `linux/tcp.h`. The peer's address and its prefix length stay zero, since a
# key for 127.0.0.1 alone would let in whoever called from 127.0.0.2.
_SIGNATURE = struct.Struct("=H126xBxH4x80s")


class OwnServer:
    """A server that the run starts. Its proxies end with it.

    Whoever reaches its API could redirect a dependency's traffic, with the keys in it. So the
    embedded proxy's API is a Unix socket in the scratch folder. Toxiproxy's must be a TCP port. We
    lock that with a key or, if the system cannot, poll it for proxies that are not ours.
    """

    def __init__(self, process: Child, address: str | tuple[str, int], key: bytes = b"") -> None:
        self.process = process
        self.api = ToxiproxyApi(partial(_connect, process, address, key))
        self.taken_over = False
        """Something else made or redirected a proxy, so the server was killed."""
        self._routes: dict[str, ProxyRoute] = {}

    async def create(self, dependency: str, port: int, upstream: str) -> str:
        """The name of a new proxy, from `port` on loopback to `upstream`."""
        # The prefix keeps a dependency named `..` from being read as a step in a URL's path.
        name = f"to-{dependency}"
        self._routes[name] = route = ProxyRoute(f"{LOOPBACK}:{port}", upstream)
        await self.api.create(name, *route)
        return name

    async def _kill_if_taken_over(self) -> None:
        while not self.taken_over:
            await asyncio.sleep(_CHECK_EVERY_S)
            with suppress(ProxyError):
                found = await self.api.routes()
                self.taken_over = not found.items() <= self._routes.items()
        await self.process.kill()


class SharedServer:
    """A Toxiproxy that the user runs. We must not touch its other proxies, or other runs'.

    A run's proxies have a random mark in their names. A live run holds the UDP port with each
    proxy's number (see `Supervisor.reserve_port`), and the system frees it however the run ends.
    So a marked proxy whose UDP port is free was left behind.
    """

    process = None
    taken_over = False

    def __init__(self, address: Address, say: Callable[[str], None]) -> None:
        self.api = _api_at(address)
        self._say = say
        self._mark = os.urandom(8).hex()
        self._names: list[str] = []

    async def create(self, dependency: str, port: int, upstream: str) -> str:
        """The name of a new proxy, from `port` on loopback to `upstream`."""
        name = f"stagestorm-{self._mark}-{dependency}"
        self._names.append(name)
        await self.api.create(name, f"{LOOPBACK}:{port}", upstream)
        if _is_free(port, socket.SOCK_STREAM):
            raise ProxyError(
                "Toxiproxy does not share this machine's loopback. "
                "In a container, it needs the host's network"
            )
        # Only after that check: from another network, every live run's ports would look free.
        if len(self._names) == 1:
            await self._clear_leftovers()
        return name

    async def remove_own(self) -> None:
        await asyncio.gather(*map(self._remove, self._names))

    async def _clear_leftovers(self) -> None:
        try:
            routes = await self.api.routes()
        except ProxyError as error:
            self._say(f"Warning: could not look for proxies that a killed run left: {error}.")
            return
        for name, route in routes.items():
            host, _, port = route.listen.rpartition(":")
            ours = _MARKED.fullmatch(name) and host == LOOPBACK
            if ours and _is_free(int(port), socket.SOCK_DGRAM) and await self._remove(name):
                self._say(f"Removed {name}, which a killed run left on Toxiproxy.")

    async def _remove(self, name: str) -> bool:
        try:
            await self.api.remove(name)
        except ProxyError as error:
            self._say(f"Warning: could not remove {name} from Toxiproxy: {error}.")
            return False
        return True


def open_server(
    supervisor: Supervisor, toxiproxy: Path | Address | None, say: Callable[[str], None]
) -> AbstractAsyncContextManager[OwnServer | SharedServer]:
    """Starts the Toxiproxy at a path, joins the one at an address, or starts the embedded proxy."""
    if isinstance(toxiproxy, Address):
        return _shared(toxiproxy, say)
    return _toxiproxy(supervisor, toxiproxy) if toxiproxy else _embedded(supervisor)


@asynccontextmanager
async def _embedded(supervisor: Supervisor) -> AsyncIterator[OwnServer]:
    address = str(supervisor.scratch / f"embedded-{os.urandom(4).hex()}.api")
    command = python_module("stagestorm.faults.tcp.embedded", address)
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

        # Toxiproxy keeps running if its port was taken, so an answer could be another program's.
        async def listening() -> bool:
            listener[:] = await asyncio.to_thread(_sockets, process, address, psutil.CONN_LISTEN)
            return bool(listener)

        await process.until_ready(listening, _START_TIMEOUT_S)
        try:
            key = lock_port(*listener[0])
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
    """The pid and descriptor of each socket at `address`. `child` may be a wrapper script."""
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
    # A closed port's refusal is not signed, so a client with a key would ignore it.
    if not process.running:
        raise ConnectionRefusedError
    client = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    try:
        if key:
            _sign(client, key)
        client.settimeout(timeout_s)
        client.connect(address)
    except OSError:
        client.close()
        raise
    return client


@asynccontextmanager
async def _shared(address: Address, say: Callable[[str], None]) -> AsyncIterator[SharedServer]:
    _, has_metrics = await inspect_server(address)
    if not has_metrics:
        say(f"Warning: {NoProxyMetrics()}")
    server = SharedServer(address, say)
    try:
        yield server
    finally:
        await server.remove_own()


async def inspect_server(address: Address) -> tuple[str, bool]:
    """Its version, and whether it serves metrics. SetupError if it is not Toxiproxy."""
    api = _api_at(address)
    try:
        return await api.version(), await api.bytes_received() is not None
    except ProxyError as error:
        raise SetupError(
            f"{SETTING} names port {address.port} of {address.host}, but {error}. "
            "Start Toxiproxy there, or unset it."
        ) from None


def _api_at(address: Address) -> ToxiproxyApi:
    return ToxiproxyApi(partial(socket.create_connection, (address.host, address.port)))


def _is_free(port: int, kind: socket.SocketKind) -> bool:
    with socket.socket(type=kind) as trial:
        try:
            trial.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def lock_port(pid: int, descriptor: int) -> bytes:
    """Gives a child's listening socket a new key. Raises OSError if the system does not allow it.

    Once a listening socket has a key (RFC 2385), the kernel drops every packet that was not signed
    with it, so nobody else can connect. On Linux, a process may borrow its child's socket to set
    one, with no privilege.
    """
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "only Linux lends a socket")
    process = _system_call(_PIDFD_OPEN, pid, 0)
    try:
        borrowed = _system_call(_PIDFD_GETFD, process, descriptor, 0)
    finally:
        os.close(process)
    with socket.socket(fileno=borrowed) as listener:
        _sign(listener, key := os.urandom(32))
    return key


def _sign(end: socket.socket, key: bytes) -> None:
    """A client calls this before it connects."""
    signature = _SIGNATURE.pack(socket.AF_INET, _BY_PREFIX, len(key), key)
    end.setsockopt(socket.IPPROTO_TCP, _TCP_MD5SIG_EXT, signature)


def _system_call(*arguments: int) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
