"""Counts the CPU time that checking answers takes from an actor.

Checks share the target's process, so a costly one delays the requests that are in flight. That
delay is the harness's, and must not fail the target.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from stagestorm.targets.calling import is_async

_RESOLUTION_S = 0.001


class CheckClock:
    def __init__(self, memory_s: float) -> None:
        self._memory_s = memory_s
        self._spent_s = 0.0
        self._readings: list[tuple[float, float]] = [(0.0, 0.0)]

    @contextmanager
    def running(self) -> Iterator[None]:
        started_s = time.thread_time()
        try:
            yield
        finally:
            self._add(time.thread_time() - started_s)

    def timing(self, check: Callable[..., Any]) -> Callable[..., Any]:
        """While an async check waits, other work is counted too, which errs towards doubt."""

        async def on_the_loop(*args: Any, **kwargs: Any) -> Any:
            with self.running():
                return await check(*args, **kwargs)

        return wraps(check)(on_the_loop) if is_async(check) else self.running()(check)

    def spent_since(self, moment_at: float) -> float:
        readings = self._readings
        index = max(0, bisect_right(readings, (moment_at, self._spent_s)) - 1)
        return self._spent_s - readings[index][1]

    def _add(self, spent_s: float) -> None:
        self._spent_s += spent_s
        now, readings = time.monotonic(), self._readings
        if now - readings[-1][0] >= _RESOLUTION_S:
            readings.append((now, self._spent_s))
            if now - readings[len(readings) // 2][0] > self._memory_s:
                self._readings = readings[len(readings) // 2 :]
