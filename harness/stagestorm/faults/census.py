"""Whether a fault on a share of connections met enough of them to have hit one.

Toxiproxy draws in secret, so this is a matter of odds: it misses all of n with (1 - share)^n.
"""

import asyncio
import math

from stagestorm.faults.socket_table import clients_of
from stagestorm.faults.tcp import TcpFault
from stagestorm.record.fault_problems import TooFewConnections
from stagestorm.record.problems import Reason

_MAX_CHANCE_OF_NO_HIT = 0.01
_POLL_S = 0.1


def connections_needed(share: float) -> int:
    return math.ceil(math.log(_MAX_CHANCE_OF_NO_HIT) / math.log1p(-share)) if share < 1 else 1


class Census:
    """Counts the connections to `port` in each spell of one fault, as each spell draws anew."""

    def __init__(self, fault: TcpFault, port: int) -> None:
        self._fault = fault
        self._port = port
        self._needed = connections_needed(fault.connection_share)
        self._count = 0
        self._known: set[int] = set()
        self._watching: asyncio.Task[None] | None = None

    async def begin(self) -> None:
        if self._count < self._needed and not self._watching:
            clients = await asyncio.to_thread(clients_of, self._port)
            self._known = set(clients)
            self._count += sum(clients.values())
            self._watching = asyncio.create_task(self._watch())

    async def end(self) -> None:
        if self._watching:
            self._watching.cancel()
            self._watching = None
            await self._look()

    @property
    def doubt(self) -> Reason | None:
        if self._count >= self._needed:
            return None
        fault = self._fault
        return TooFewConnections(
            fault.name, fault.dependency, fault.connection_share, self._count, self._needed
        )

    async def _watch(self) -> None:
        while self._count < self._needed:
            await asyncio.sleep(_POLL_S)
            await self._look()

    async def _look(self) -> None:
        if self._count < self._needed:
            new = (await asyncio.to_thread(clients_of, self._port)).keys() - self._known
            self._known |= new
            self._count += len(new)
