"""What the latency of requests and of stages covers. Bounds, tables and `compare` all ask here."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Unmeasured
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.percentiles import Samples
from stagestorm.judge.scope import Floats, Mask
from stagestorm.outcomes import Kind, Outcome
from stagestorm.record.reader import Labels
from stagestorm.record.rows import StageStatus

STAGE_COLUMNS = ("request", "stage", "duration_ms", "status")
_FINISHED = (StageStatus.OK, StageStatus.SKIP, StageStatus.CANCEL)


def request_samples(
    ledger: Ledger, which: Mask | NDArray[np.intp], values_ms: Floats | None = None
) -> Samples:
    """`values_ms` stands in for each request's latency."""
    values_ms = (ledger.latency_ms if values_ms is None else values_ms)[which]
    failed = ledger.once(_errors)[which] & ~np.isnan(values_ms)
    return Samples(
        values_ms[ledger.answered[which]], values_ms[failed], values_ms[ledger.timed_out[which]]
    )


def _errors(ledger: Ledger) -> Mask:
    return ledger.ended_in([Outcome.ERROR])


def request_percentile(requests: Selection, percent: float) -> Measure | Unmeasured:
    ledger = requests.ledger
    fair = requests.mask & ~ledger.harness_failed
    return measure_of(
        percent,
        request_samples(ledger, requests.mask),
        at_best=request_samples(ledger, fair, ledger.latency_ms - ledger.own_delay_ms),
        at_worst=request_samples(ledger, fair),
        unknown=requests.count(ledger.harness_failed),
        missing=Note(Why.NO_ANSWERS),
    )


@dataclass(frozen=True)
class StageRuns:
    """Rows of the stages table. Each run with a duration is finished, cut off or failed."""

    request: NDArray[Any]
    duration_ms: Floats
    finished: Mask
    cut_off: Mask
    """Time ran out, so it would have taken longer."""

    @classmethod
    def of(cls, ledger: Ledger, rows: pa.Table) -> "StageRuns":
        """`rows` has the `STAGE_COLUMNS`."""
        request, status = rows["request"].to_numpy(), Labels.of(rows["status"])
        cut_off = status.among([StageStatus.UNFINISHED])
        if (interrupted := status.among([StageStatus.INTERRUPTED])).any():
            cut_off |= interrupted & ledger.once(_out_of_time)[request]
        if cut_off.any():
            cut_off &= ~ledger.harness_failed[request]
        return cls(request, rows["duration_ms"].to_numpy(), status.among(_FINISHED), cut_off)

    def samples(self, which: Mask | NDArray[np.intp]) -> Samples:
        values, finished, cut_off = (
            self.duration_ms[which],
            self.finished[which],
            self.cut_off[which],
        )
        timed = ~np.isnan(values)
        return Samples(*(values[timed & own] for own in (finished, ~finished & ~cut_off, cut_off)))


def _out_of_time(ledger: Ledger) -> Mask:
    return ledger.timed_out | ledger.of_kind([Kind.STAGE_TIMEOUT])


def stage_percentile(requests: Selection, percent: float, stage: str) -> Measure | Unmeasured:
    ledger, parts = requests.ledger, []
    # An actor that is blocked or dead reports nothing, and this stage may be the reason.
    unreported = ledger.unreported.copy()
    for rows in ledger.recording.parts("stages", STAGE_COLUMNS, {"stage": [stage]}):
        runs = StageRuns.of(ledger, rows)
        parts.append(runs.samples(requests.mask[runs.request]))
        unreported[runs.request[runs.finished | runs.cut_off]] = False
    seen = Samples.joined(parts)
    missing = Note(Why.STAGE_NEVER_RAN, stage=stage)
    return measure_of(percent, seen, seen, seen, requests.count(unreported), missing)


def measure_of(
    percent: float,
    seen: Samples,
    at_best: Samples,
    at_worst: Samples,
    unknown: int,
    missing: Note,
    floor: float = 0.0,
) -> Measure | Unmeasured:
    """`at_best` and `at_worst` leave out the `unknown` requests, which the harness failed.

    `floor` is the best value that a sample can have.
    """
    if not (shown := seen.shown([percent])):
        return Unmeasured(missing)
    on_timeout = bool(len(seen.cut_off)) and math.isinf(seen.ranked(percent))
    measure = Measure(
        observed=shown[0],
        low=at_best.ranked(percent, best=unknown, floor=floor),
        high=at_worst.ranked(percent, worst=unknown, floor=floor),
        samples=seen.count,
        at_least=on_timeout,
        note=Note(Why.ON_TIMEOUT) if on_timeout else None,
    )
    # Failures alone can show that it is too slow, and never that it is fast enough.
    return measure if seen.count else replace(measure, high=math.inf, doubt=missing)
