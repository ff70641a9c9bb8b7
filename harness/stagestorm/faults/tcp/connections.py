"""Counts a proxy's connections from the machine's socket table, since Toxiproxy lists none.

Toxiproxy does not say which connections a fault with a `share` has hit. It misses all of n
connections with probability (1 - share)^n, so we require enough of them to make that unlikely.
"""

import asyncio
import math
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from stagestorm.faults.tcp import TcpFault
from stagestorm.record.fault_problems import TooFewConnections
from stagestorm.record.problems import Reason

_MAX_CHANCE_OF_NO_HIT = 0.01
_POLL_S = 0.1
_LINUX_TABLE = Path("/proc/net/tcp")
_LINUX_ROW = re.compile(r": 0100007F:(\w{4}) 0100007F:(\w{4}) (\w\w) ")
_NETSTAT_ROW = re.compile(r" 127\.0\.0\.1\.(\d+) +127\.0\.0\.1\.(\d+) +(\w+)")
_OPEN = {"01", "08", "ESTABLISHED", "CLOSE_WAIT"}
_NETSTAT_TIMEOUT_S = 2.0


def connections_needed(share: float) -> int:
    return math.ceil(math.log(_MAX_CHANCE_OF_NO_HIT) / math.log1p(-share)) if share < 1 else 1


class ConnectionCount:
    """Counts the connections to `port` in each interval of one fault, since each draws again."""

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

    def check_effect(self) -> Reason | None:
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


def clients_of(port: int) -> dict[int, bool]:
    """For each client's port, whether the server still holds that connection.

    A closed connection stays listed for a while, unless it was reset. We do not use psutil, which
    searches every process for each socket's owner, and needs root for that on macOS.
    """
    clients: dict[int, bool] = {}
    for local, remote, state in _rows():
        if local == port:
            clients[remote] = state in _OPEN
        elif remote == port:
            clients.setdefault(local, False)
    return clients


def _rows() -> list[tuple[int, int, str]]:
    with suppress(OSError):
        return _parsed(_LINUX_ROW, _LINUX_TABLE.read_text(), base=16)
    with suppress(OSError, subprocess.TimeoutExpired):
        netstat = subprocess.run(
            ["netstat", "-an", "-p", "tcp"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_NETSTAT_TIMEOUT_S,
        )
        return _parsed(_NETSTAT_ROW, netstat.stdout, base=10)
    return []


def _parsed(row: re.Pattern[str], table: str, base: int) -> list[tuple[int, int, str]]:
    return [
        (int(local, base), int(remote, base), state) for local, remote, state in row.findall(table)
    ]
