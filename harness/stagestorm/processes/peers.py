"""The coordinator's side of a control connection to one of the run's processes."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from stagestorm.processes.supervisor import Child, Supervisor
from stagestorm.processes.wire import Hello, Link

_START_TIMEOUT_S = 180.0


class Peer:
    """Each has a socket of its own in the run's private folder, so no stranger can connect."""

    link: Link
    pid: int

    def __init__(self, name: str, address: Path, log: Path) -> None:
        self.name = name
        self.address = address
        self.log = log
        self._connected = False

    async def until_connected(self, host: Child) -> None:
        """`host` is the process that is to start this one, or this one itself."""

        async def connected() -> bool:
            return self._connected

        await host.until_ready(connected, _START_TIMEOUT_S)

    def hang_up(self) -> None:
        if hasattr(self, "link"):
            self.link.close()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.link = Link(reader, writer)
        if isinstance(hello := await self.link.receive(), Hello):
            self.pid, self._connected = hello.pid, True


@asynccontextmanager
async def listening_for(supervisor: Supervisor, names: Sequence[str]) -> AsyncIterator[list[Peer]]:
    peers = [Peer(n, supervisor.scratch / f"{n}.control", supervisor.log_of(n)) for n in names]
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(listening(peer)) for peer in peers]


@asynccontextmanager
async def listening(peer: Peer) -> AsyncIterator[Peer]:
    server = await asyncio.start_unix_server(peer._greet, peer.address)
    try:
        yield peer
    finally:
        server.close()
        peer.hang_up()
