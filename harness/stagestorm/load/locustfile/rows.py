"""Collects a locustfile's rows, and gives each an id, a case and this process's own delay."""

import math
import time
from bisect import bisect_right
from collections import Counter, deque
from typing import NoReturn

import gevent

from stagestorm.load.ledger import abandoned
from stagestorm.masking import Secrets
from stagestorm.outcomes import Kind, Outcome
from stagestorm.processes.wire import LoadProgress
from stagestorm.record.rows import Detail, Exchange, RequestRow

# Names become tags. A file that names requests by their full URLs would make one for each.
_MAX_NAMES = 200
_OTHER = "(other)"

_TICK_S = 0.01
# Timers are this coarse even in an idle process.
_MIN_STALL_S = 0.005
_MAX_STALLS_KEPT = 20_000


class RowBuffer:
    def __init__(self, secrets: Secrets, origin_at: float) -> None:
        self.left_out: Counter[str] = Counter()
        """How many events of each name were custom metrics."""
        self._secrets = secrets
        self._origin_at = origin_at
        self._stalls = _StallMeter()
        self._end_s = math.inf
        self._count = 0
        self._rows: list[RequestRow] = []
        self._cases: dict[str, int] = {}
        self._names_reported = 0

    def progress(self) -> LoadProgress:
        rows, self._rows = self._rows, []
        names = list(self._cases)[self._names_reported :]
        self._names_reported += len(names)
        return LoadProgress(rows, self._count, names)

    def end_load(self, at_s: float) -> float:
        """Excludes requests that start after `at_s`. Returns that time, rounded up to 1 ms."""
        self._end_s = max(0.001, math.ceil(at_s * 1000) / 1000)
        return self._end_s

    def is_during_load(self, started_at: float) -> bool:
        return started_at - self._origin_at < self._end_s

    def draft(
        self,
        started_at: float,
        outcome: Outcome,
        latency_ms: float,
        detail: Detail | None,
        status: int | None = None,
    ) -> RequestRow:
        """A row with no id or case yet."""
        return RequestRow(
            id=-1,
            case=-1,
            due_s=max(0.0, started_at - self._origin_at),
            outcome=outcome,
            latency_ms=latency_ms,
            send_lag_ms=latency_ms and self._own_delay_ms(started_at, latency_ms),
            detail=detail,
            exchange=Exchange(status) if status else None,
        )

    def draft_cut_short(self, started_at: float) -> RequestRow:
        return abandoned(-1, -1, max(0.0, started_at - self._origin_at), Kind.CUT_SHORT, sent=True)

    def add(self, name: str, row: RequestRow, checked: bool = False) -> None:
        """Drops a request that began after the load's end, unless its answer was wrong."""
        is_wrong = row.outcome is Outcome.WRONG
        if row.due_s >= self._end_s:
            if not is_wrong:
                return
            row = row._replace(due_s=self._end_s - 1e-6)
        masked = row.detail and row.detail.masked(self._secrets)
        case, checked = self._case_of(name), checked or is_wrong
        self._rows.append(row._replace(id=self._count, case=case, checked=checked, detail=masked))
        self._count += 1

    def leave_out(self, name: str) -> None:
        self.left_out[self._bounded_name(self.left_out, name)] += 1

    def _case_of(self, name: str) -> int:
        return self._cases.setdefault(self._bounded_name(self._cases, name), len(self._cases))

    def _bounded_name(self, names: dict[str, int], name: str) -> str:
        name = self._secrets.excerpt(name, 100)
        return name if name in names or len(names) < _MAX_NAMES else _OTHER

    def _own_delay_ms(self, started_at: float, latency_ms: float) -> float:
        """The part of a latency spent in stalls, less the time by which a timeout was overdue."""
        overdue_ms = max(0.0, (time.monotonic() - started_at) * 1000 - latency_ms)
        return min(latency_ms, max(0.0, self._stalls.since(started_at) * 1000 - overdue_ms))


class _StallMeter:
    """Measures how long this process was too busy to read its sockets.

    A locustfile's users share one core. While it is busy, replies wait, and Locust would count that
    wait as the target's latency.
    """

    def __init__(self) -> None:
        self._due_at = time.monotonic()
        self._totals = deque([(0.0, 0.0)], _MAX_STALLS_KEPT)
        gevent.spawn(self._watch)

    def since(self, moment_at: float) -> float:
        """The seconds of stall since that time, including a stall that has not ended."""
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
