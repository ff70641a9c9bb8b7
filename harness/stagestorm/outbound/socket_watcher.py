"""Sees the connections that nothing could refuse: those of C drivers and of child processes.

A connection may last a tenth of a millisecond, and to look that often would take a whole core. But
Linux tells of every socket that is closed, though not whose it was. So one that closed unseen makes
the watcher hunt (look very often) for the next, and makes `during` repeat its request.
"""

import asyncio
import math
import random
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from stagestorm.outbound.socket_table import (
    Connection,
    HostPort,
    ListTrees,
    SocketTable,
    open_table,
)

_INTERVAL_S, _CLOSE_INTERVAL_S = 0.05, 0.002
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.0001, 1.0
_HUNT_S = 2.0
_MAX_UNEXPLAINED = 4096

# A closing is heard once the peer has acknowledged it, which Linux may put off for 40 ms.
_SETTLE_S = 0.05
_REPEATS = 3
# In lengths of the request. A stranger that connects at random, at the worst rate for us, fits
# three repeats and misses their pauses once in 3,000 times: (5^5 / 6^6)^3.
_PAUSE = (4, 6)

_MIN_SILENCE_S, _MAX_SILENCE_S = 1.0, 30.0
_MAX_CHANCE = 0.001
# Connections come in bursts, so those within this time count as one piece of evidence.
_BURST_S = 0.25


class Unexplained(NamedTuple):
    """An outgoing connection to another machine that closed before its owner was found."""

    address: str
    port: int
    heard_at: float
    """By `time.monotonic`."""


class SocketWatcher:
    """Reports each address and port that a process of the families connects to, once."""

    def __init__(
        self,
        families: ListTrees,
        on_connection: Callable[[Connection], None],
        is_expected: Callable[[str, int], bool] = lambda address, port: False,
    ) -> None:
        """No unseen connection to a peer that `is_expected` is followed up.

        `on_connection` is called on the event loop, and the other two from any thread.
        """
        self._families = families
        self._on_connection = on_connection
        self._is_expected = is_expected
        self._lock = threading.Lock()
        self._table: SocketTable | None = None
        self._closely = self._sending = 0
        self._reported: set[HostPort] = set()
        self._unexplained: deque[Unexplained] = deque(maxlen=_MAX_UNEXPLAINED)
        self._hunts: dict[HostPort, tuple[float, float]] = {}
        """Until when each peer is hunted, and the interval that it needs.

        One that has closed unseen twice is hunted until its owner is seen, as the budget allows.
        """
        self._ever_unexplained: set[HostPort] = set()

    async def run(self) -> None:
        """Watches until it is cancelled."""
        loop, stop = asyncio.get_running_loop(), threading.Event()
        self._table = table = open_table(self._families)
        try:
            with ThreadPoolExecutor(1, "socket-watcher") as thread:
                watching = loop.run_in_executor(thread, self._watch, table, loop, stop)
                try:
                    await asyncio.shield(watching)
                finally:
                    stop.set()
                    await watching
        finally:
            with self._lock:
                self._table = None
                table.close()

    @contextmanager
    def closely(self) -> Iterator[None]:
        """Looks more often, for when no load is being measured."""
        self._closely += 1
        try:
            yield
        finally:
            self._closely -= 1

    async def look(self) -> None:
        """What is open now has been reported when this returns."""
        loop = asyncio.get_running_loop()

        def look() -> None:
            with self._locked_table() as table:
                self._hear(table)
                self._look(table, loop, loopback=True)

        await asyncio.to_thread(look)

    async def is_foreign_server(self, address: str, port: int) -> bool:
        """Whether something listens there that is neither this process nor one of the families."""

        def ask() -> bool:
            with self._locked_table() as table:
                return table.is_foreign_server(address, port)

        return await asyncio.to_thread(ask)

    @property
    def unexplained(self) -> list[Unexplained]:
        """The latest, to peers that have not been reported. They may be any process's."""
        return [each for each in self._unexplained.copy() if each[:2] not in self._reported]

    async def during(self, send: Callable[[], Awaitable[object]]) -> None:
        """Calls `send`, and reports even the connections it causes that are too short to be seen.

        If one closed unseen, it calls `send` up to three more times. A peer that has a connection
        every time, and none in the longer pauses between, is reported with no pid. It needs `run`.
        """
        with self.closely():
            if self._closely == 1:
                await asyncio.sleep(_INTERVAL_S)  # For the thread to notice.
            suspects = await self._unexplained_during(send)
            for _ in range(_REPEATS):
                if not suspects:
                    return
                began_at = time.monotonic()
                suspects &= await self._unexplained_during(send)
                now = time.monotonic()
                until = now + (now - began_at) * random.uniform(*_PAUSE)
                while suspects and time.monotonic() < until:
                    await asyncio.sleep(_SETTLE_S)
                    suspects -= self._unexplained_since(now) | self._reported
            for peer in sorted(suspects):
                self._report(Connection(*peer, None, None))

    async def after_the_run(self) -> list[Connection]:
        """Call it once the families have ended, while `run` goes on. It takes up to 30 s.

        A peer whose connections kept closing unseen, and stop with the families, is reported with
        no pid. Returns those that recurred too seldom to tell, and were not heard of again.
        """
        with self.closely():
            await self.look()
            if not self._recurring():
                return []
            await asyncio.sleep(_SETTLE_S)
            await self.look()
            ended_at = time.monotonic()
            needed = {
                peer: _silence_needed_s(times, ended_at)
                for peer, times in self._recurring().items()
            }
            while True:
                silence_s = time.monotonic() - ended_at
                await self.look()
                silent = self._recurring().keys() - self._unexplained_since(ended_at)
                needed = {peer: needed[peer] for peer in sorted(needed.keys() & silent)}
                for peer in [peer for peer in needed if needed[peer] <= silence_s]:
                    self._report(Connection(*peer, None, None))
                    del needed[peer]
                if not self._table or all(each > _MAX_SILENCE_S for each in needed.values()):
                    return [Connection(*peer, None, None) for peer in needed]
                await asyncio.sleep(_SETTLE_S)

    def _recurring(self) -> dict[HostPort, list[float]]:
        """When each was heard of. A peer that a stranger was seen to use is left out."""
        heard: dict[HostPort, list[float]] = {}
        for each in self.unexplained:
            heard.setdefault(each[:2], []).append(each.heard_at)
        strangers = self._table.strangers_peers if self._table else set()
        return {peer: at for peer, at in heard.items() if len(at) > 1 and peer not in strangers}

    async def _unexplained_during(self, send: Callable[[], Awaitable[object]]) -> set[HostPort]:
        began_at = time.monotonic()
        self._sending += 1
        try:
            await send()
            await asyncio.sleep(_SETTLE_S)
        finally:
            self._sending -= 1
        await self.look()
        return self._unexplained_since(began_at)

    def _unexplained_since(self, start: float) -> set[HostPort]:
        return {each[:2] for each in self.unexplained if each.heard_at >= start}

    def _watch(
        self, table: SocketTable, loop: asyncio.AbstractEventLoop, stop: threading.Event
    ) -> None:
        # Shares of a core. Loopback has its own, as it may hold thousands of sockets.
        usual, hunt, close = _CpuBudget(0.008, 0.1), _CpuBudget(0.005, 6.0), _CpuBudget(0.5, 0.5)
        usual_loopback, close_loopback = _CpuBudget(0.0005, 0.001), _CpuBudget(0.1, 0.05)
        remote_due = loopback_due = False
        overdue_at = 0.0
        while not stop.is_set():
            budget, interval_s = (
                (close, _CLOSE_INTERVAL_S) if self._closely else (usual, _INTERVAL_S)
            )
            hunt_budget = close if self._closely else hunt
            hunt_interval_s = self._hunt_interval_s(table)
            if hunting := hunt_interval_s < interval_s and hunt_budget.has_time():
                budget, interval_s = hunt_budget, hunt_interval_s
            with budget.spending():
                table.wait(interval_s)
                with self._lock:
                    if table.has_news():
                        remote_due = loopback_due = True
                    self._hear(table)
                    if remote_due and (budget.has_time() or time.monotonic() > overdue_at):
                        self._look(table, loop, loopback=False)
                        remote_due, overdue_at = False, time.monotonic() + _MAX_INTERVAL_S
                    if hunting:
                        table.prepare()
            budget = close_loopback if self._closely else usual_loopback
            if loopback_due and budget.has_time():
                loopback_due = False
                with budget.spending(), self._lock:
                    self._look(table, loop, loopback=True)

    def _hear(self, table: SocketTable) -> None:
        for peer, round_trip_s in table.closed_unseen():
            if peer not in self._reported and not self._is_expected(*peer):
                self._unexplained.append(Unexplained(*peer, now := time.monotonic()))
                # No connection is shorter than a round trip, so a distant peer is cheap to hunt.
                interval_s = max(_MIN_INTERVAL_S, round_trip_s / 2)
                until = math.inf if peer in self._ever_unexplained else now + _HUNT_S
                self._hunts[peer] = until, interval_s
                self._ever_unexplained.add(peer)

    def _hunt_interval_s(self, table: SocketTable) -> float:
        """Infinite if there is nothing to hunt for."""
        if self._sending:
            return _MIN_INTERVAL_S
        with self._lock:
            now = time.monotonic()
            for peer, (until, _) in list(self._hunts.items()):
                if until < now or peer in self._reported or peer in table.strangers_peers:
                    del self._hunts[peer]
            return min((interval_s for _, interval_s in self._hunts.values()), default=math.inf)

    def _look(self, table: SocketTable, loop: asyncio.AbstractEventLoop, *, loopback: bool) -> None:
        for connection in table.look(self._reported, loopback=loopback):
            loop.call_soon_threadsafe(self._report, connection)

    def _report(self, connection: Connection) -> None:
        if connection[:2] not in self._reported:
            self._reported.add(connection[:2])
            self._on_connection(connection)

    @contextmanager
    def _locked_table(self) -> Iterator[SocketTable]:
        """That of `run`, or one for the moment."""
        with self._lock:
            table = self._table or open_table(self._families)
            try:
                yield table
            finally:
                if table is not self._table:
                    table.close()


def _silence_needed_s(heard_at: list[float], ended_at: float) -> float:
    """How long a peer must stay silent after the families end, for it not to be a stranger's.

    A stranger that goes on at any steady rate puts all of its n later connections before the end
    with a chance of (before / (before + silence)) ^ n.
    """
    first = heard_at[0]
    if not (later := len({(at - first) // _BURST_S for at in heard_at}) - 1):
        return math.inf
    return max(_MIN_SILENCE_S, (ended_at - first) * (math.pow(_MAX_CHANCE, -1 / later) - 1))


class _CpuBudget:
    """A share of one core for the calling thread. Up to `max_saved_s` of it can be saved up."""

    def __init__(self, share: float, max_saved_s: float) -> None:
        self._share, self._max_saved_s = share, max_saved_s
        self._saved_s, self._at = max_saved_s, time.monotonic()

    def has_time(self) -> bool:
        before, self._at = self._at, time.monotonic()
        self._saved_s = min(self._max_saved_s, self._saved_s + (self._at - before) * self._share)
        return self._saved_s > 0

    @contextmanager
    def spending(self) -> Iterator[None]:
        began_s = time.thread_time()
        yield
        self._saved_s -= time.thread_time() - began_s
