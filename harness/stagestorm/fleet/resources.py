"""Samples memory and CPU from outside, so that a frozen process is still measured."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, NoReturn

import psutil

from stagestorm.record.rows import ResourceRow

_EVERY_S = 0.25


class Watched(NamedTuple):
    name: str
    role: str
    pid: int
    loop_lag_s: Callable[[], float] | None = None


async def sample_resources(
    watched: Callable[[], Iterable[Watched]], record: Callable[[list[ResourceRow]], None]
) -> NoReturn:
    """`watched` is asked each time, since a fault may have a process replaced."""
    processes: dict[Watched, psutil.Process] = {}
    while True:
        now, rows = time.monotonic(), []
        for entry in watched():
            with suppress(psutil.Error):
                if entry not in processes:
                    processes[entry] = psutil.Process(entry.pid)
                process = processes[entry]
                if rss_bytes := process.memory_info().rss:
                    lag_ms = entry.loop_lag_s() * 1000 if entry.loop_lag_s else None
                    usage = (rss_bytes, process.cpu_percent(), lag_ms)
                    rows.append(ResourceRow(now, entry.name, entry.role, *usage))
        record(rows)
        await asyncio.sleep(_EVERY_S)
