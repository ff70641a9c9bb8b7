"""Measures how long this process could not attend to its sockets.

A locustfile's users share one core. While it is busy, replies wait, and Locust would put that wait
down to the target.
"""

import time
from bisect import bisect_right
from collections import deque
from typing import NoReturn

import gevent

_TICK_S = 0.01
# Timers are this coarse even in an idle process.
_MIN_STALL_S = 0.005
_MAX_REMEMBERED = 20_000


class Stalls:
    def __init__(self) -> None:
        self._due_at = time.monotonic()
        self._totals = deque([(0.0, 0.0)], _MAX_REMEMBERED)
        gevent.spawn(self._watch)

    def since(self, moment_at: float) -> float:
        """The seconds of stall from then until now, the one that is going on included."""
        totals, now = self._totals, time.monotonic()
        before_s = totals[max(0, bisect_right(totals, (moment_at, 0.0)) - 1)][1]
        return min(now - moment_at, totals[-1][1] + self._late_s(now) - before_s)

    def _late_s(self, now: float) -> float:
        return late_s if (late_s := now - self._due_at) > _MIN_STALL_S else 0.0

    def _watch(self) -> NoReturn:
        while True:
            self._due_at = time.monotonic() + _TICK_S
            gevent.sleep(_TICK_S)
            if late_s := self._late_s(now := time.monotonic()):
                self._totals.append((now, self._totals[-1][1] + late_s))
