"""Watches a node's processes from outside, so that a frozen one is still measured.

It samples their memory and CPU. It also records when a part of the harness dies or freezes, so
that the target is not blamed for what follows.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, NoReturn

import psutil

from stagestorm.processes.wire import Rows
from stagestorm.record.events import PART_DOWN, PART_UP
from stagestorm.record.rows import EventRow, ResourceRow

_EVERY_S = 0.25
_DIED, _FROZEN = "died", "was frozen"


class Watched(NamedTuple):
    name: str
    role: str
    pid: int
    checked: bool = False
    """Whether it is a failure of the harness if this process dies or freezes."""
    actor: int | None = None
    """Its number, if it is an actor. An actor's death is recorded by its slot instead."""
    loop_lag_s: Callable[[], float] | None = None


class HealthCheck:
    def __init__(self, watched: Callable[[], Iterable[Watched]]) -> None:
        """`watched` is called for every sample, since a fault may have a process replaced."""
        self._watched = watched
        self._processes: dict[int, psutil.Process] = {}
        self._last_states: dict[Watched, str | None] = {}
        self._down: set[Watched] = set()

    async def run(self, record: Callable[[Rows], None]) -> NoReturn:
        while True:
            record(self.sample())
            await asyncio.sleep(_EVERY_S)

    def sample(self) -> Rows:
        watched, now = list(self._watched()), time.monotonic()
        usage = [row for each in watched if (row := self._usage(each, now))]
        return Rows(events=self._changes(watched, now), resources=usage)

    def _usage(self, watched: Watched, now: float) -> ResourceRow | None:
        with suppress(psutil.Error):
            if watched.pid not in self._processes:
                self._processes[watched.pid] = psutil.Process(watched.pid)
            process = self._processes[watched.pid]
            if rss_bytes := process.memory_info().rss:
                lag_ms = watched.loop_lag_s() * 1000 if watched.loop_lag_s else None
                cpu_percent = process.cpu_percent()
                return ResourceRow(now, watched.name, watched.role, rss_bytes, cpu_percent, lag_ms)
        return None

    def _changes(self, watched: Iterable[Watched], now: float) -> list[EventRow]:
        """A process counts as down on the second sample, as one that we resume takes a moment."""
        states, rows = {each: _state(each) for each in watched if each.checked}, []
        for each, state in states.items():
            if state and state == self._last_states.get(each) and each not in self._down:
                self._down.add(each)
                rows.append(EventRow(now, PART_DOWN, each.name, state, each.actor))
        for each in [each for each in self._down if not states.get(each)]:
            self._down.remove(each)
            rows.append(EventRow(now, PART_UP, each.name, None, each.actor))
        self._last_states = states
        return rows


async def poll_server(
    name: str, answers: Callable[[], Awaitable[bool]], record: Callable[[Rows], None]
) -> NoReturn:
    """The health check of a server whose process the run did not start."""
    was_up = True
    while True:
        asked_at, is_up = time.monotonic(), await answers()
        if was_up and not is_up:
            record(Rows(events=[EventRow(asked_at, PART_DOWN, name, "stopped answering")]))
        elif is_up and not was_up:
            record(Rows(events=[EventRow(time.monotonic(), PART_UP, name)]))
        was_up = is_up
        await asyncio.sleep(2 * _EVERY_S)


def _state(watched: Watched) -> str | None:
    try:
        status = psutil.Process(watched.pid).status()
    except psutil.NoSuchProcess:
        status = psutil.STATUS_ZOMBIE
    if status == psutil.STATUS_ZOMBIE:
        return _DIED if watched.actor is None else None
    return _FROZEN if status == psutil.STATUS_STOPPED else None
