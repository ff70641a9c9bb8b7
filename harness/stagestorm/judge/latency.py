"""Percentiles of latency. Bounds, tables and `compare` all use this definition.

A percentile is numpy's, over the samples that finished, with those that were cut off ranked above
all others. Failures count only where they raise it: a slow failure is a slow request, and a fast
failure is ignored. So a request that fails instead of answering never lowers a percentile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Note, Unmeasured, Why
from stagestorm.outcomes import Kind
from stagestorm.record.reader import Labels
from stagestorm.record.rows import StageStatus
from stagestorm.record.tables import Floats, Mask

STAGE_COLUMNS = ("request", "stage", "duration_ms", "status")
_FINISHED = (StageStatus.OK, StageStatus.SKIP, StageStatus.CANCEL)


def _empty() -> Floats:
    return np.zeros(0)


@dataclass(frozen=True)
class Samples:
    finished: Floats
    failed: Floats = field(default_factory=_empty)
    cut_off: Floats = field(default_factory=_empty)
    """These never finished. Each is shown as this value, though it would have taken longer."""

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        parts = [cls(_empty()), *parts]
        return cls(
            np.concatenate([part.finished for part in parts]),
            np.concatenate([part.failed for part in parts]),
            np.concatenate([part.cut_off for part in parts]),
        )

    @property
    def count(self) -> int:
        """Failures are not counted, since they do not show that the tail is short."""
        return len(self.finished) + len(self.cut_off)

    def shown(self, percents: Sequence[float]) -> list[float] | None:
        """The percentiles to display. If every sample failed, they are those of the failures."""
        counted = np.concatenate([self.finished, self.cut_off])
        if not (self.count and len(self.failed)):
            values = counted if self.count else self.failed.copy()
            found = np.percentile(values, percents, overwrite_input=True) if len(values) else None
            return None if found is None else found.tolist()
        counted.sort()
        failed = np.sort(self.failed)
        return [_raised(counted, failed, percent) for percent in percents]

    def ranked(self, percent: float, best: int = 0, worst: int = 0, floor: float = 0.0) -> float:
        """The percentile to judge a bound by. It is infinite if it lands on a cut-off sample.

        `best` samples of the value `floor` are added first, and `worst` more cut-off samples.
        """
        finished, last = len(self.finished) + best, len(self.cut_off) + worst
        rank = round((finished + last - 1) * percent / 100, 9)
        if last and math.ceil(rank) >= finished:
            return math.inf
        top = max(self.finished.max(initial=floor), self.failed.max(initial=floor))
        filled = np.concatenate([self.finished, np.full(best, floor)])
        shown = Samples(filled, self.failed, np.full(last, top)).shown([percent])
        return shown[0] if shown else floor


def _raised(counted: Floats, failed: Floats, percent: float) -> float:
    """The highest percentile of `counted` with the k slowest of `failed`, for any k.

    Both arrays are sorted. Read from the top, each such set equals the two arrays merged as far as
    its last failure, and equals `counted` below that. So one merge serves every k.
    """
    counted, failed = counted[::-1], failed[::-1]
    places = np.arange(len(failed)) + np.searchsorted(-counted, -failed)
    merged = np.insert(counted, places - np.arange(len(failed)), failed)
    taken = np.arange(len(failed) + 1)
    last_place = np.concatenate([[-1], places])
    rank = (len(counted) + taken - 1) * (1 - percent / 100)
    above, below = (
        np.where(place <= last_place, merged[place], counted[np.maximum(place - taken, 0)])
        for place in (np.floor(rank).astype(int), np.ceil(rank).astype(int))
    )
    best = int(np.argmax(above + (below - above) * (rank % 1)))
    return float(np.percentile(np.concatenate([counted, failed[:best]]), percent))


def request_samples(
    ledger: Ledger, which: Mask | NDArray[np.intp], values_ms: Floats | None = None
) -> Samples:
    """`values_ms`, if given, is used instead of the requests' latencies."""
    values_ms = (ledger.latency_ms if values_ms is None else values_ms)[which]
    failed = ledger.errored[which] & ~np.isnan(values_ms)
    return Samples(
        values_ms[ledger.answered[which]], values_ms[failed], values_ms[ledger.timed_out[which]]
    )


def percentile(requests: Selection, percent: float, stage: str | None = None) -> Measure:
    if stage:
        return _stage_percentile(requests, percent, stage)
    ledger = requests.ledger
    fair = requests.mask & ~ledger.harness_failed
    return measure_of(
        percent,
        request_samples(ledger, requests.mask),
        at_best=request_samples(ledger, fair, ledger.net_latency_ms),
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
        finished, cut_off = self.finished[which], self.cut_off[which]
        values = self.duration_ms[which]
        timed = ~np.isnan(values)
        return Samples(*(values[timed & own] for own in (finished, ~finished & ~cut_off, cut_off)))


def _out_of_time(ledger: Ledger) -> Mask:
    return ledger.timed_out | ledger.of_kind([Kind.STAGE_TIMEOUT])


def _stage_percentile(requests: Selection, percent: float, stage: str) -> Measure:
    ledger, parts = requests.ledger, []
    # A blocked or dead actor reports no stages, and this stage may be what blocked it.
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
) -> Measure:
    """`at_best` and `at_worst` leave out the `unknown` requests, which the harness failed.

    `floor` is the best value that a sample can have.
    """
    if not (shown := seen.shown([percent])):
        raise Unmeasured(missing.why, **missing.values)
    on_timeout = bool(len(seen.cut_off)) and math.isinf(seen.ranked(percent))
    measure = Measure(
        observed=shown[0],
        low=at_best.ranked(percent, best=unknown, floor=floor),
        high=at_worst.ranked(percent, worst=unknown, floor=floor),
        samples=seen.count,
        at_least=on_timeout,
        note=Note(Why.ON_TIMEOUT) if on_timeout else None,
    )
    # Failures alone can show that the target is too slow, but never that it is fast enough.
    return measure if seen.count else replace(measure, high=math.inf, if_undecided=missing)
