"""Where actors' processes come from: Ray places each, or a warm Ray actor forks it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Protocol

import msgspec
import psutil

from stagestorm.fleet.hosting import Cluster, Hosting
from stagestorm.processes.fork_server import Nursery
from stagestorm.processes.peers import Peer, listening_for
from stagestorm.processes.supervisor import Child, Supervisor, python_module
from stagestorm.processes.tree import ProcessTree
from stagestorm.processes.wire import Place


class Host(Protocol):
    async def place(self, actor: Peer) -> None:
        """Returns once a new process has connected as `actor`. Raises SetupError."""

    async def end(self) -> None:
        """End every actor, and all that it started."""


class _Ray:
    def __init__(
        self,
        process: Child,
        orders: Peer,
        first: Sequence[Peer],
        adopt: Callable[[int], ProcessTree] | None,
    ) -> None:
        """It places the `first` unasked. On a cluster, actors do not descend from `process`."""
        self._process = process
        self._orders = orders
        self._first = first
        self._adopt = adopt
        self._adopted: list[ProcessTree] = []

    async def place(self, actor: Peer) -> None:
        if actor not in self._first:
            await self._orders.until_connected(self._process)
            self._orders.link.send(Place(str(actor.address)))
        await actor.until_connected(self._process)
        if self._adopt:
            with suppress(psutil.Error):
                self._adopted.append(self._adopt(actor.pid))

    async def end(self) -> None:
        await self._process.end()
        for family in self._adopted:
            await asyncio.to_thread(family.end, 0)


class _Forks:
    def __init__(self, supervisor: Supervisor, nurseries: Mapping[str, Nursery]) -> None:
        self._supervisor = supervisor
        self._nurseries = nurseries
        self._held = AsyncExitStack()

    async def place(self, actor: Peer) -> None:
        forking = self._supervisor.fork(actor.name, self._nurseries[actor.name], str(actor.address))
        await actor.until_connected(await self._held.enter_async_context(forking))

    async def end(self) -> None:
        await self._held.aclose()


@asynccontextmanager
async def on_ray(
    supervisor: Supervisor, actors: Sequence[Peer], cluster: Cluster | None
) -> AsyncIterator[Host]:
    """A private Ray, or this machine's node of a cluster. Yields while that is starting."""
    async with listening_for(supervisor, ["ray"]) as (orders,):
        command = ray_command(supervisor, [a.address for a in actors], orders.address, cluster)
        # Ray puts its working folder on the workers' path, where a user's file could shadow a
        # library. Its state is all in the scratch folder, so it needs no time to shut down.
        async with supervisor.start(
            "ray", command, cwd=supervisor.scratch, grace_s=0, trusted=cluster is not None
        ) as process:
            yield _Ray(process, orders, actors, supervisor.adopt if cluster else None)


@asynccontextmanager
async def forked_from(
    supervisor: Supervisor, actors: Sequence[Peer], nurseries: Sequence[Nursery]
) -> AsyncIterator[Host]:
    host = _Forks(supervisor, {a.name: n for a, n in zip(actors, nurseries, strict=False)})
    try:
        yield host
    finally:
        await host.end()


def ray_command(
    supervisor: Supervisor,
    addresses: Sequence[Path],
    orders: Path | None = None,
    cluster: Cluster | None = None,
) -> list[str]:
    listed, taking_orders = [*map(str, addresses)], str(orders) if orders else None
    hosting = Hosting(str(supervisor.scratch), taking_orders, listed, cluster)
    return python_module("stagestorm.fleet.ray_host", msgspec.json.encode(hosting).decode())
