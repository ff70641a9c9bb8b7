"""Finds the connections that no hook or proxy could refuse: those of C drivers and other programs.

A connection may last only 0.1 ms, and polling that often would take a whole core. But Linux reports
every socket that closes, though not its owner. So after a connection closes unseen, the watcher
polls fast to catch the next one, and `during` repeats its request.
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
    HostPort,
    ListTrees,
    SeenConnection,
    SocketTable,
    open_table,
)

_INTERVAL_S, _CLOSE_INTERVAL_S = 0.05, 0.002
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.0001, 1.0
_FAST_POLL_S = 2.0
_MAX_UNEXPLAINED = 4096

# Linux reports a close once the peer has acknowledged it, which may take 40 ms.
_SETTLE_S = 0.05
_REPEATS = 3
# The pause between repeats, as a multiple of the request's duration. An outside process that
# connects at random, at the worst rate, hits three repeats and misses their pauses once in 3,000
# times: (5^5 / 6^6)^3.
_PAUSE = (4, 6)

_MIN_SILENCE_S, _MAX_SILENCE_S = 1.0, 30.0
_MAX_CHANCE = 0.001
# Connections come in bursts, so those within this time count as one piece of evidence.
_BURST_S = 0.25


class Unexplained(NamedTuple):
    """An outgoing connection to another machine that closed before its owner was found."""

    address: str
    port: int
    seen_at: float
    """By `time.monotonic`."""


class SocketWatcher:
    """Reports each address and port that a process in the trees connects to, once."""

    def __init__(
        self,
        trees: ListTrees,
        on_connection: Callable[[SeenConnection], None],
        is_expected: Callable[[str, int], bool] = lambda address, port: False,
    ) -> None:
        """The watcher ignores unseen connections to a peer for which `is_expected` is true.

        `on_connection` is called on the event loop. The other two are called from any thread.
        """
        self._trees = trees
        self._on_connection = on_connection
        self._is_expected = is_expected
        self._lock = threading.Lock()
        self._table: SocketTable | None = None
        self._closely = self._sending = 0
        self._reported: set[HostPort] = set()
        self._unexplained: deque[Unexplained] = deque(maxlen=_MAX_UNEXPLAINED)
        self._fast_polls: dict[HostPort, tuple[float, float]] = {}
        """For each peer that closed unseen: until when to poll fast, and at what interval.

        After a peer's second unseen close, fast polling lasts until its owner is found, within the
        CPU budget.
        """
        self._ever_unexplained: set[HostPort] = set()

    async def run(self) -> None:
        """Watches until it is cancelled."""
        loop, stop = asyncio.get_running_loop(), threading.Event()
        self._table = table = open_table(self._trees)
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
        """Reports every connection that is open now."""
        loop = asyncio.get_running_loop()

        def look() -> None:
            with self._locked_table() as table:
                self._read_closings(table)
                self._look(table, loop, loopback=True)

        await asyncio.to_thread(look)

    async def is_foreign_server(self, address: str, port: int) -> bool:
        """Whether something listens there that is neither this process nor one of the trees."""

        def ask() -> bool:
            with self._locked_table() as table:
                return table.is_foreign_server(address, port)

        return await asyncio.to_thread(ask)

    @property
    def unexplained(self) -> list[Unexplained]:
        """The latest unseen connections to unreported peers. Any process may own them."""
        return [each for each in self._unexplained.copy() if each[:2] not in self._reported]

    async def during(self, send: Callable[[], Awaitable[object]]) -> None:
        """Calls `send`, and reports its connections even if they are too short to be seen.

        If one closed unseen, it calls `send` up to three more times. A peer that gets a connection
        each time, and none in the longer pauses between, is reported with no pid. `run` must be
        running.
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
                self._report(SeenConnection(*peer, None, None))

    async def after_the_run(self) -> list[SeenConnection]:
        """Call it after the trees have ended, while `run` is running. It takes up to 30 s.

        A peer whose connections kept closing unseen, and stopped when the trees ended, is reported
        with no pid. Returns the peers that also stopped, but had too few connections to be sure.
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
                    self._report(SeenConnection(*peer, None, None))
                    del needed[peer]
                if not self._table or all(each > _MAX_SILENCE_S for each in needed.values()):
                    return [SeenConnection(*peer, None, None) for peer in needed]
                await asyncio.sleep(_SETTLE_S)

    def _recurring(self) -> dict[HostPort, list[float]]:
        """The times of each peer's unseen connections, unless an outside process uses the peer."""
        seen: dict[HostPort, list[float]] = {}
        for each in self.unexplained:
            seen.setdefault(each[:2], []).append(each.seen_at)
        outsiders = self._table.outsiders_peers if self._table else set()
        return {peer: at for peer, at in seen.items() if len(at) > 1 and peer not in outsiders}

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
        return {each[:2] for each in self.unexplained if each.seen_at >= start}

    def _watch(
        self, table: SocketTable, loop: asyncio.AbstractEventLoop, stop: threading.Event
    ) -> None:
        # Shares of a core. Loopback has its own, as it may hold thousands of sockets.
        usual, fast, close = _CpuBudget(0.008, 0.1), _CpuBudget(0.005, 6.0), _CpuBudget(0.5, 0.5)
        usual_loopback, close_loopback = _CpuBudget(0.0005, 0.001), _CpuBudget(0.1, 0.05)
        remote_due = loopback_due = False
        overdue_at = 0.0
        while not stop.is_set():
            budget, interval_s = (
                (close, _CLOSE_INTERVAL_S) if self._closely else (usual, _INTERVAL_S)
            )
            fast_budget = close if self._closely else fast
            fast_interval_s = self._fast_interval_s(table)
            if is_fast := fast_interval_s < interval_s and fast_budget.has_time():
                budget, interval_s = fast_budget, fast_interval_s
            with budget.spending():
                table.wait(interval_s)
                with self._lock:
                    if table.has_changed():
                        remote_due = loopback_due = True
                    self._read_closings(table)
                    if remote_due and (budget.has_time() or time.monotonic() > overdue_at):
                        self._look(table, loop, loopback=False)
                        remote_due, overdue_at = False, time.monotonic() + _MAX_INTERVAL_S
                    if is_fast:
                        table.prepare()
            budget = close_loopback if self._closely else usual_loopback
            if loopback_due and budget.has_time():
                loopback_due = False
                with budget.spending(), self._lock:
                    self._look(table, loop, loopback=True)

    def _read_closings(self, table: SocketTable) -> None:
        for peer, round_trip_s in table.closed_unseen():
            if peer not in self._reported and not self._is_expected(*peer):
                self._unexplained.append(Unexplained(*peer, now := time.monotonic()))
                # A connection lasts at least one round trip, so a distant peer needs fewer polls.
                interval_s = max(_MIN_INTERVAL_S, round_trip_s / 2)
                until = math.inf if peer in self._ever_unexplained else now + _FAST_POLL_S
                self._fast_polls[peer] = until, interval_s
                self._ever_unexplained.add(peer)

    def _fast_interval_s(self, table: SocketTable) -> float:
        """Infinite if no fast polling is needed."""
        if self._sending:
            return _MIN_INTERVAL_S
        with self._lock:
            now = time.monotonic()
            for peer, (until, _) in list(self._fast_polls.items()):
                if until < now or peer in self._reported or peer in table.outsiders_peers:
                    del self._fast_polls[peer]
            return min(
                (interval_s for _, interval_s in self._fast_polls.values()), default=math.inf
            )

    def _look(self, table: SocketTable, loop: asyncio.AbstractEventLoop, *, loopback: bool) -> None:
        for connection in table.look(self._reported, loopback=loopback):
            loop.call_soon_threadsafe(self._report, connection)

    def _report(self, connection: SeenConnection) -> None:
        if connection[:2] not in self._reported:
            self._reported.add(connection[:2])
            self._on_connection(connection)

    @contextmanager
    def _locked_table(self) -> Iterator[SocketTable]:
        """The table of `run`, or a temporary one if that is not running."""
        with self._lock:
            table = self._table or open_table(self._trees)
            try:
                yield table
            finally:
                if table is not self._table:
                    table.close()


def _silence_needed_s(seen_at: list[float], ended_at: float) -> float:
    """How long a peer must stay silent after the trees end, to rule out an outside process.

    An outside process that connects at any steady rate makes all of its n later connections before
    the end with a probability of (before / (before + silence)) ^ n.
    """
    first = seen_at[0]
    if not (later := len({(at - first) // _BURST_S for at in seen_at}) - 1):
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
