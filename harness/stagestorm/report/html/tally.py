"""A run's rows added up over time. The saved report and the live page both draw from it."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from stagestorm.outcomes import ANSWERED, GOOD, Outcome
from stagestorm.record.events import (
    ACTOR_DIED,
    ACTOR_KILLED,
    ACTOR_OUT_OF_MEMORY,
    FAULT_ENDED,
    FAULT_STARTED,
)
from stagestorm.report.html.bins import Bins, Grid, Ints, Labels, numbers
from stagestorm.report.html.latencies import BucketedLatencies, ExactLatencies
from stagestorm.report.html.states import HALF_OPEN, OFF, ON, History

COLUMNS = {
    "requests": ("due_s", "outcome", "latency_ms", "send_lag_ms", "status"),
    "stages": ("at_s", "stage", "duration_ms"),
    "events": ("at_s", "type", "subject", "value", "actor"),
    "resources": ("at_s", "process", "role", "rss_bytes", "cpu_percent", "loop_lag_ms"),
    "calls": ("at_s", "dependency", "status"),
}
"""What each method of a Tally, named for its table, reads."""

SERVER_TARGET = "the target"

_BREAKER_CHANGED = "breaker.changed"
_BREAKER_STATES = {"closed": OFF, "half_open": HALF_OPEN, "open": ON}
_DEATHS = (ACTOR_KILLED, ACTOR_OUT_OF_MEMORY, ACTOR_DIED)
_MAX_BREAKERS = 256
_TOO_MANY_REQUESTS = 429


class Tally:
    def __init__(self, bins: Bins, latencies: ExactLatencies | BucketedLatencies) -> None:
        self.bins, self.latencies = bins, latencies
        self.outcomes = Grid(bins.count)
        """By when each request was due."""
        self.goodput = Grid(bins.count)
        """By when each answer came."""
        self.planned_per_s = Grid(bins.count, peak=True)
        """Only while a run is going, when the requests in flight have no row yet."""
        self.stage_runs, self.stage_ms = Grid(bins.count), Grid(bins.count)
        self.fallbacks, self.retries = Grid(bins.count), Grid(bins.count)
        self.refusals = Grid(bins.count)
        self.rss_bytes = Grid(bins.count, peak=True)
        self.cpu_samples, self.cpu_percent = Grid(bins.count), Grid(bins.count)
        self.lag_ms = Grid(bins.count, peak=True)
        self.roles: dict[str, str] = {}
        self.faults: defaultdict[str, History] = defaultdict(History)
        self.breakers: dict[tuple[str, int | None], History] = {}
        self.breakers_left_out = False

    def requests(self, batch: pa.RecordBatch) -> None:
        due_s, latency_ms = numbers(batch, "due_s"), numbers(batch, "latency_ms")
        outcomes = Labels.of(batch["outcome"])
        due, ended = self.bins.of(due_s), self.bins.of(due_s + latency_ms / 1000)
        self.outcomes.add(outcomes, due)
        _count(self.goodput, "goodput", ended[outcomes.among(*GOOD)])
        timed, failed = (due >= 0) & ~np.isnan(latency_ms), outcomes.among(Outcome.ERROR)
        timed &= failed | outcomes.among(*ANSWERED, Outcome.TIMEOUT)
        self.latencies.add(due[timed], latency_ms[timed], failed[timed])
        _count(self.refusals, SERVER_TARGET, ended[numbers(batch, "status") == _TOO_MANY_REQUESTS])
        self.lag_ms.add(Labels.all("send lag", len(due)), due, numbers(batch, "send_lag_ms"))

    def stages(self, batch: pa.RecordBatch) -> None:
        stages, duration_ms = Labels.of(batch["stage"]), numbers(batch, "duration_ms")
        bins = self._when(batch)
        bins[np.isnan(duration_ms)] = -1
        self.stage_runs.add(stages, bins)
        self.stage_ms.add(stages, bins, duration_ms)

    def events(self, batch: pa.RecordBatch) -> None:
        types = Labels.of(batch["type"])
        if (used := batch.filter(types.among("fallback.used"))).num_rows:
            tiers = Labels.of(used["subject"]).joined(Labels.of(used["value"]), " → ")
            self.fallbacks.add(tiers, self._when(used))
        _count(self.retries, "retries", self._when(batch.filter(types.among("retry.scheduled"))))
        changes = batch.filter(types.among(FAULT_STARTED, FAULT_ENDED, _BREAKER_CHANGED, *_DEATHS))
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
        self.lag_ms.add(Labels.all("actors' event-loop lag", len(bins)), bins, lag_ms)

    def calls(self, batch: pa.RecordBatch) -> None:
        refused = batch.filter(numbers(batch, "status") == _TOO_MANY_REQUESTS)
        self.refusals.add(Labels.of(refused["dependency"]), self._when(refused))

    def widen(self) -> None:
        """Cover twice the time with as many bins. Their number must be even."""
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
        elif kind in _DEATHS:
            # Its replacement starts with every breaker closed.
            for (_, owner), history in self.breakers.items():
                if owner == actor:
                    history.add(at_s, OFF)
        elif value in _BREAKER_STATES:
            key = (subject or "breaker", actor)
            if key in self.breakers or len(self.breakers) < _MAX_BREAKERS:
                self.breakers.setdefault(key, History()).add(at_s, _BREAKER_STATES[value])
            else:
                self.breakers_left_out = True


def _count(grid: Grid, name: str, bins: Ints) -> None:
    grid.add(Labels.all(name, len(bins)), bins)
