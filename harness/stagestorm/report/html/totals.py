"""Adds up a run's rows over time. The saved report and the live page both draw from it."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa

from stagestorm.outcomes import ANSWERED, GOOD, Outcome
from stagestorm.record.events import (
    ACTOR_EXITS,
    BREAKER_CHANGED,
    FALLBACK_USED,
    FAULT_ENDED,
    FAULT_STARTED,
    RETRY_SCHEDULED,
)
from stagestorm.record.reader import Labels
from stagestorm.record.tables import Ints
from stagestorm.report.html.bins import (
    Bins,
    BucketedLatencies,
    ExactLatencies,
    Grid,
    joined,
    numbers,
    one_label,
)

StateChange = tuple[float, int]
StateSpan = tuple[float, float, int]

OFF, HALF_OPEN, ON = 0, 1, 2
"""A closed breaker is off, and an open one is on."""

_MAX_HELD = 4000

COLUMNS = {
    "requests": ("due_s", "outcome", "latency_ms", "send_lag_ms", "status"),
    "stages": ("at_s", "stage", "duration_ms"),
    "events": ("at_s", "type", "subject", "value", "actor"),
    "resources": ("at_s", "process", "role", "rss_bytes", "cpu_percent", "loop_lag_ms"),
    "calls": ("at_s", "dependency", "status"),
}
"""The columns that BinnedTotals reads. Its method for each table has the table's name."""

SERVER_TARGET = "the target"

_BREAKER_STATES = {"closed": OFF, "half_open": HALF_OPEN, "open": ON}
_STATE_CHANGES = (FAULT_STARTED, FAULT_ENDED, BREAKER_CHANGED, *ACTOR_EXITS)
_MAX_BREAKERS = 256
_TOO_MANY_REQUESTS = 429


class StateHistory:
    """The states of one fault or breaker, in bounded memory. It starts OFF. Any order is fine."""

    def __init__(self) -> None:
        self.changes: list[StateChange] = []
        self.merged = False
        """Some changes were too close together to keep, and were merged."""

    def add(self, at_s: float, state: int) -> None:
        self.changes.append((at_s, state))
        if len(self.changes) > _MAX_HELD:
            self.thin(_MAX_HELD // 2)

    def thin(self, limit: int) -> None:
        """Cuts time into cells, and keeps only the worst state and the last state of each."""
        if len(self.changes) <= limit:
            return
        changes = _in_order(self.changes)
        first_s = changes[0][0]
        cell_s = (changes[-1][0] - first_s) / max(1, limit // 2 - 1) or 1.0
        self.changes, self.merged = [], True
        for _, cell in groupby(changes, lambda change: (change[0] - first_s) // cell_s):
            inside = list(cell)
            self.changes += dict.fromkeys([max(inside, key=lambda change: change[1]), inside[-1]])

    def spans(self, end_s: float) -> list[StateSpan]:
        """The times for which it was not off."""
        runs = (next(run) for _, run in groupby(_in_order(self.changes), lambda c: c[1]))
        return [
            (round(max(0.0, from_s), 3), round(max(0.0, min(to_s, end_s)), 3), state)
            for (from_s, state), (to_s, _) in pairwise([*runs, (end_s, OFF)])
            if state != OFF and from_s <= end_s
        ]


def thin_to_fit(histories: Iterable[StateHistory], limit: int) -> None:
    """Thins the longest histories until all of them together have about `limit` changes."""
    waiting = sorted(histories, key=lambda history: -len(history.changes))
    while waiting:
        share = max(4, limit // len(waiting))
        (history := waiting.pop()).thin(share)
        limit -= len(history.changes)


def _in_order(changes: list[StateChange]) -> list[StateChange]:
    return sorted(changes, key=lambda change: change[0])


class BinnedTotals:
    def __init__(self, bins: Bins, latencies: ExactLatencies | BucketedLatencies) -> None:
        self.bins, self.latencies = bins, latencies
        self.outcomes = Grid(bins.count)
        """By when each request was due."""
        self.goodput = Grid(bins.count)
        """By when each answer came."""
        self.planned_per_s = Grid(bins.count, peak=True)
        """Filled only for the live page, because requests in flight have no row yet."""
        self.stage_runs, self.stage_ms = Grid(bins.count), Grid(bins.count)
        self.fallbacks, self.retries = Grid(bins.count), Grid(bins.count)
        self.refusals = Grid(bins.count)
        self.rss_bytes = Grid(bins.count, peak=True)
        self.cpu_samples, self.cpu_percent = Grid(bins.count), Grid(bins.count)
        self.lag_ms = Grid(bins.count, peak=True)
        self.roles: dict[str, str] = {}
        self.faults: defaultdict[str, StateHistory] = defaultdict(StateHistory)
        self.breakers: dict[tuple[str, int | None], StateHistory] = {}
        self.breakers_left_out = False

    def requests(self, batch: pa.RecordBatch) -> None:
        due_s, latency_ms = numbers(batch, "due_s"), numbers(batch, "latency_ms")
        outcomes = Labels.of(batch["outcome"])
        due, ended = self.bins.of(due_s), self.bins.of(due_s + latency_ms / 1000)
        self.outcomes.add(outcomes, due)
        _count(self.goodput, "goodput", ended[outcomes.among(GOOD)])
        timed, failed = (due >= 0) & ~np.isnan(latency_ms), outcomes.among([Outcome.ERROR])
        timed &= failed | outcomes.among([*ANSWERED, Outcome.TIMEOUT])
        self.latencies.add(due[timed], latency_ms[timed], failed[timed])
        _count(self.refusals, SERVER_TARGET, ended[numbers(batch, "status") == _TOO_MANY_REQUESTS])
        self.lag_ms.add(one_label("send lag", len(due)), due, numbers(batch, "send_lag_ms"))

    def stages(self, batch: pa.RecordBatch) -> None:
        stages, duration_ms = Labels.of(batch["stage"]), numbers(batch, "duration_ms")
        bins = self._when(batch)
        bins[np.isnan(duration_ms)] = -1
        self.stage_runs.add(stages, bins)
        self.stage_ms.add(stages, bins, duration_ms)

    def events(self, batch: pa.RecordBatch) -> None:
        types = Labels.of(batch["type"])
        if (used := batch.filter(types.among([FALLBACK_USED]))).num_rows:
            tiers = joined(Labels.of(used["subject"]), Labels.of(used["value"]), " → ")
            self.fallbacks.add(tiers, self._when(used))
        _count(self.retries, "retries", self._when(batch.filter(types.among([RETRY_SCHEDULED]))))
        changes = batch.filter(types.among(_STATE_CHANGES))
        for row in zip(*(changes[name].to_pylist() for name in COLUMNS["events"]), strict=True):
            self._change(*row)

    def resources(self, batch: pa.RecordBatch) -> None:
        processes, roles = Labels.of(batch["process"]), Labels.of(batch["role"])
        for code, row in zip(*np.unique(processes.codes, return_index=True), strict=True):
            self.roles[processes.names[code]] = roles.names[roles.codes[row]]
        bins = self._when(batch)
        self.rss_bytes.add(processes, bins, numbers(batch, "rss_bytes"))
        self.cpu_samples.add(processes, bins)
        self.cpu_percent.add(processes, bins, numbers(batch, "cpu_percent"))
        lag_ms = numbers(batch, "loop_lag_ms")
        self.lag_ms.add(one_label("actors' event-loop lag", len(bins)), bins, lag_ms)

    def calls(self, batch: pa.RecordBatch) -> None:
        refused = batch.filter(numbers(batch, "status") == _TOO_MANY_REQUESTS)
        self.refusals.add(Labels.of(refused["dependency"]), self._when(refused))

    def widen(self) -> None:
        """Covers twice the time with as many bins. Their number must be even."""
        self.bins = Bins(2 * self.bins.width_s, 2 * self.bins.end_s)
        for part in vars(self).values():
            if isinstance(part, Grid | BucketedLatencies):
                part.halve()

    def _when(self, batch: pa.RecordBatch) -> Ints:
        return self.bins.of(numbers(batch, "at_s"))

    def _change(
        self, at_s: float, kind: str, subject: str | None, value: str | None, actor: int | None
    ) -> None:
        if kind in (FAULT_STARTED, FAULT_ENDED):
            self.faults[subject or ""].add(at_s, ON if kind == FAULT_STARTED else OFF)
        elif kind in ACTOR_EXITS:
            # Its replacement starts with every breaker closed.
            for (_, owner), history in self.breakers.items():
                if owner == actor:
                    history.add(at_s, OFF)
        elif value in _BREAKER_STATES:
            key = (subject or "breaker", actor)
            if key in self.breakers or len(self.breakers) < _MAX_BREAKERS:
                self.breakers.setdefault(key, StateHistory()).add(at_s, _BREAKER_STATES[value])
            else:
                self.breakers_left_out = True


def _count(grid: Grid, name: str, bins: Ints) -> None:
    grid.add(one_label(name, len(bins)), bins)
