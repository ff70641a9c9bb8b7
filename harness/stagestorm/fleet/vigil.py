"""Notes when a part of the harness dies or is frozen, so that the target is not blamed for it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple, NoReturn

import psutil

from stagestorm.record.events import PART_DOWN, PART_UP
from stagestorm.record.rows import EventRow

_EVERY_S = 0.25
_DIED, _FROZEN = "died", "was frozen"


class Part(NamedTuple):
    name: str
    pid: int
    actor: int | None = None
    """Its number, if it is one. An actor's death is its seat's to explain."""


class Vigil:
    def __init__(self, parts: Callable[[], Iterable[Part]]) -> None:
        self._parts = parts
        self._last_seen: dict[Part, str | None] = {}
        self._down: set[Part] = set()

    def look(self) -> list[EventRow]:
        """It must be seen down twice running, as a process that we wake or kill takes a moment."""
        seen, rows = {part: _state(part) for part in self._parts()}, []
        for part, state in seen.items():
            if state and state == self._last_seen.get(part) and part not in self._down:
                self._down.add(part)
                rows.append(EventRow(time.monotonic(), PART_DOWN, part.name, state, part.actor))
        for part in [part for part in self._down if not seen.get(part)]:
            self._down.remove(part)
            rows.append(EventRow(time.monotonic(), PART_UP, part.name, None, part.actor))
        self._last_seen = seen
        return rows

    async def keep(self, record: Callable[[list[EventRow]], None]) -> NoReturn:
        while True:
            record(self.look())
            await asyncio.sleep(_EVERY_S)


async def keep_asking(
    name: str, answers: Callable[[], Awaitable[bool]], record: Callable[[list[EventRow]], None]
) -> NoReturn:
    """For a server whose process is not ours to look at."""
    was_up = True
    while True:
        asked_at, is_up = time.monotonic(), await answers()
        if was_up and not is_up:
            record([EventRow(asked_at, PART_DOWN, name, "stopped answering")])
        elif is_up and not was_up:
            record([EventRow(time.monotonic(), PART_UP, name)])
        was_up = is_up
        await asyncio.sleep(2 * _EVERY_S)


def _state(part: Part) -> str | None:
    try:
        status = psutil.Process(part.pid).status()
    except psutil.NoSuchProcess:
        status = psutil.STATUS_ZOMBIE
    if status == psutil.STATUS_ZOMBIE:
        return _DIED if part.actor is None else None
    return _FROZEN if status == psutil.STATUS_STOPPED else None
