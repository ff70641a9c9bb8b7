"""A Toxiproxy that the user runs, where other proxies, and other runs, must be left alone.

A run's proxies carry a random mark in their names. While the run lives it holds the UDP port with
each one's number (see `Supervisor.reserve_port`), and the system frees that however the run ends.
So a marked proxy whose UDP port is free was left behind.
"""

import asyncio
import os
import re
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from stagestorm.errors import SetupError
from stagestorm.faults.toxiproxy import SETTING
from stagestorm.faults.toxiproxy_api import ProxyError, ToxiproxyApi
from stagestorm.plan.address import Address
from stagestorm.processes.supervisor import LOOPBACK
from stagestorm.record.fault_problems import NoProxyMetrics

_MARKED = re.compile(r"stagestorm-[0-9a-f]{16}-.+")


class SharedServer:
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
        # Not sooner: from another network, every live run's ports would look free.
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


@asynccontextmanager
async def shared_server(
    address: Address, say: Callable[[str], None]
) -> AsyncIterator[SharedServer]:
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
