"""The target keeps up: no backlog is still growing at the end of a level phase."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from stagestorm.judge.backlog import ceiling_per_s
from stagestorm.judge.expectations import Expectation, Implied, Judged
from stagestorm.judge.grammar import Clause
from stagestorm.judge.implied.own import covered_by, implied
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure
from stagestorm.judge.metrics import QPS
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.scope import Floats, Scope, during, harmful_faults
from stagestorm.outcomes import Verdict
from stagestorm.record.manifest import Window

_MIN_REQUESTS = 12
_LEVEL = 0.1
# Less than this is a hiccup, or a queue that comes and goes.
_SLOWER, _SLOWER_SLACK_S = 1.5, 0.25


def keeps_up(ledger: Ledger, stated: Sequence[Expectation]) -> Iterator[Judged]:
    """Only a bound on throughput replaces this. A longer phase would break any bound on latency."""
    if ledger.outline.closed_loop:
        return
    unbounded = ~covered_by(ledger, [e for e in stated if e.is_throughput])
    for phase in ledger.outline.phases:
        if not (scope := _unchanged_end(ledger, phase)):
            continue
        requests = ledger.select(scope)
        if not requests.count(unbounded) or not _is_level(requests):
            continue
        offered_per_s = requests.count() / scope.duration_s
        if (pace_per_s := _pace_if_growing(requests, offered_per_s)) is None:
            continue
        text = f"keeps up during {phase.name}"
        clause = Clause(text, "qps", ">=", "", relation="during", window=phase.name)
        verdict, note = Verdict.FAIL, Note(Why.BACKLOG_GREW, offered_per_s=offered_per_s)
        if requests.count(ledger.trouble):
            verdict, note = Verdict.INCONCLUSIVE, Note(Why.HARNESS)
        measure = Measure(pace_per_s, pace_per_s, pace_per_s, requests.count())
        yield Judged.of(
            implied(Implied.KEEPS_UP, clause, QPS, offered_per_s), verdict, measure, note
        )


def _unchanged_end(ledger: Ledger, phase: Window) -> Scope | None:
    """From when a fault last started or ended in it. None under one that it is to recover from."""
    outline, from_s = ledger.outline, max(phase.start_s, ledger.outline.warmup_s)
    for start_s, end_s in (spell for fault in harmful_faults(outline) for spell in fault.spells):
        if start_s < phase.end_s <= end_s < outline.duration_s:
            return None
        from_s = max([from_s, *(at_s for at_s in (start_s, end_s) if at_s < phase.end_s)])
    scope = Scope(from_s, min(phase.end_s, ledger.load_stopped_s))
    return scope if scope.duration_s else None


def _is_level(requests: Selection) -> bool:
    """By the arrivals themselves, so that it holds for a trace too."""
    scope = requests.scope
    due_s = requests.ledger.due_s[requests.mask]
    quarters, _ = np.histogram(due_s, 4, (scope.start_s, scope.end_s))
    mean = len(due_s) / 4
    return len(due_s) >= _MIN_REQUESTS and bool(
        np.abs(quarters - mean).max() <= _LEVEL * mean + 4 * math.sqrt(mean)
    )


def _pace_if_growing(requests: Selection, offered_per_s: float) -> float | None:
    """A request counts from when the harness had done with it, so its lag is no backlog."""
    ledger = requests.ledger
    sent = requests.mask & ~ledger.trouble
    sent_s = ledger.due_s[sent] + np.nan_to_num(ledger.own_delay_ms[sent]) / 1000
    ended_s = ledger.ended_s[sent]
    ended_s[ended_s > _disturbed_s(requests, offered_per_s)] = np.nan
    if not _still_rising(sent_s, ended_s - sent_s):
        return None
    return ceiling_per_s(
        sent_s, ended_s, ~ledger.timed_out[sent], offered_per_s, requests.scope.end_s
    )


def _disturbed_s(requests: Selection, offered_per_s: float) -> float:
    """When a fault or a heavier phase follows, which may slow the requests still in flight."""
    ledger, end_s = requests.ledger, requests.scope.end_s
    for phase in ledger.outline.phases:
        if phase.start_s == end_s and (
            ledger.select(during(phase)).count() > (1 + _LEVEL) * offered_per_s * phase.duration_s
        ):
            return end_s
    return min((s for s in ledger.outline.spell_starts_s if s >= end_s), default=math.inf)


def _still_rising(sent_s: Floats, latency_s: Floats) -> bool:
    """The median rose over each of the last sixths, and by much in all. Or the slowest did."""
    ended = ~np.isnan(latency_s)
    if np.count_nonzero(ended) < _MIN_REQUESTS:
        return False
    in_turn = latency_s[ended][np.argsort(sent_s[ended], kind="stable")]
    sixths = np.array([np.percentile(part, [50, 100]) for part in np.array_split(in_turn, 6)])
    risen = sixths[-1] > _SLOWER * sixths[:3].min(axis=0) + _SLOWER_SLACK_S
    return bool((risen & (np.diff(sixths[-3:], axis=0) > 0).all(axis=0)).any())
