"""When each fault was really active, and whether it met any calls."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import harmful_faults
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.manifest import Window
from stagestorm.record.tables import Floats, Mask

# A fault that starts or ends later than this no longer matches its planned window.
MAX_LATE_S = 0.5

_SLOWER, _SLOWER_SLACK_MS = 1.2, 10.0
_DEVIATIONS = 3


class FaultInterval(NamedTuple):
    """One interval of a fault, as it was planned and as it happened."""

    start_s: float
    end_s: float
    real_start_s: float
    real_end_s: float
    """Infinite if it was never lifted."""

    @property
    def started_late(self) -> bool:
        allowed_s = min(MAX_LATE_S, max(self.end_s - self.start_s, MAX_LATE_S / 2) / 2)
        return self.real_start_s - self.start_s > allowed_s

    def lifted_late(self, run_s: float) -> bool:
        return min(self.real_end_s, run_s) - self.end_s > MAX_LATE_S


def real_spans(ledger: Ledger) -> dict[str, list[tuple[float, float]]]:
    """For each fault, the times at which its injections and lifts were confirmed."""
    changes = ledger.events_of(FAULT_STARTED, FAULT_ENDED)
    spans: dict[str, list[tuple[float, float]]] = {}
    active: dict[str, float] = {}
    for kind, name, at_s in zip(changes["type"], changes["subject"], changes["at_s"], strict=True):
        if kind == FAULT_STARTED:
            active.setdefault(name, at_s)
        elif name in active:
            spans.setdefault(name, []).append((active.pop(name), at_s))
    for name, start_s in active.items():
        spans.setdefault(name, []).append((start_s, math.inf))
    return spans


def intervals_of(ledger: Ledger, fault: Window) -> list[FaultInterval]:
    """The fault's intervals that took place."""
    real = ledger.once(real_spans).get(fault.name, [])
    return [
        FaultInterval(*planned, *span) for planned, span in zip(fault.intervals, real, strict=False)
    ]


def harmful_intervals(ledger: Ledger) -> Iterator[FaultInterval]:
    for fault in harmful_faults(ledger.outline):
        yield from intervals_of(ledger, fault)


def overrun(ledger: Ledger) -> Mask:
    """The requests that may have been affected by a fault that outlasted its planned end.

    Recovery can take any time, so this covers all requests until the next fault or the run's end.
    """
    outline, met = ledger.outline, np.zeros(len(ledger.due_s), dtype=bool)
    for interval in harmful_intervals(ledger):
        missed = interval.started_late and interval.real_start_s > interval.end_s
        if missed or interval.lifted_late(outline.duration_s):
            from_s = interval.start_s if missed else interval.end_s
            later_s = (at_s for at_s in outline.interval_starts_s if at_s > interval.real_end_s)
            until_s = next(later_s, math.inf)
            met |= (np.fmax(ledger.due_s, ledger.ended_s) >= from_s) & (ledger.due_s < until_s)
    return met


def met_a_call(ledger: Ledger, fault: str, dependencies: Sequence[str]) -> bool:
    """True if an HTTP call was recorded during the fault, or if it alone made requests worse."""
    real = ledger.once(real_spans)
    own = real.get(fault, [])
    wanted = {"dependency": dependencies}
    for part in ledger.recording.parts("calls", ["at_s", "duration_ms"], wanted):
        at_s = part["at_s"].to_numpy()
        if overlaps(at_s, at_s + part["duration_ms"].to_numpy() / 1000, own).any():
            return True
    harmless = {fault, *(each.name for each in ledger.outline.faults if each.inert)}
    others = [span for name, spans in real.items() if name not in harmless for span in spans]
    ended_s = np.fmax(ledger.due_s, ledger.ended_s)
    alone = overlaps(ledger.due_s, ended_s, own) & ~overlaps(ledger.due_s, ended_s, others)
    before = ended_s < min((spans[0][0] for spans in real.values()), default=0.0)
    return _went_worse(ledger, alone & ~ledger.harness_failed, before & ~ledger.harness_failed)


def reaction_types(ledger: Ledger) -> list[str]:
    """The recorded event types with which a pipeline reports a failed call."""
    types = ledger.recording.counts("events", "type")
    return [name for name in types if name.startswith(("retry.", "breaker.", "fallback."))]


def overlaps(from_s: Floats, to_s: Floats, spans: Iterable[tuple[float, float]]) -> Mask:
    found = np.zeros(len(from_s), dtype=bool)
    for start_s, end_s in spans:
        found |= (from_s < end_s) & (to_s >= start_s)
    return found


def _went_worse(ledger: Ledger, during: Mask, before: Mask) -> bool:
    if not (during.any() and before.any()):
        return False
    bad = ~ledger.healthy | ledger.emitted(*reaction_types(ledger))
    # A target that always fails now and then does so during a fault too, by chance.
    expected = bad[before].mean() * during.sum()
    if bad[during].sum() > expected + _DEVIATIONS * math.sqrt(expected):
        return True
    net_ms = np.nan_to_num(ledger.net_latency_ms)
    return bool(np.median(net_ms[during]) > _SLOWER * np.median(net_ms[before]) + _SLOWER_SLACK_MS)
