"""The target keeps up: no backlog is still growing at the end of a level phase."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import numpy as np

from stagestorm.judge.backlog import ceiling_per_s
from stagestorm.judge.expectations import Expectation, Implied, Judged, unless_overrun
from stagestorm.judge.grammar import Clause
from stagestorm.judge.implied.own import covered_by, implied
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure
from stagestorm.judge.metrics import QPS
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.scope import Floats, Mask, Scope, during, harmful_faults
from stagestorm.outcomes import Verdict
from stagestorm.record.manifest import Window

_MIN_REQUESTS = 12
_LEVEL = 0.1
# Less than this is a hiccup, or a queue that comes and goes.
_SLOWER, _SLOWER_SLACK_S = 1.5, 0.25
_NOT_FALLING = 0.8


def keeps_up(ledger: Ledger, stated: Sequence[Expectation]) -> Iterator[Judged]:
    """Only a least throughput replaces this. A longer phase would break any bound on latency."""
    if ledger.outline.closed_loop:
        return
    own = [e for e in stated if e.is_throughput and not e.clause.op.startswith("<")]
    unbounded = ~covered_by(ledger, own)
    for phase in ledger.outline.phases:
        scope = Scope(
            max(phase.start_s, ledger.outline.warmup_s), min(phase.end_s, ledger.load_stopped_s)
        )
        requests = ledger.select(scope)
        if requests.count(unbounded) and _is_level(requests):
            stretches = map(ledger.select, _last_stretches(ledger, scope))
            found = (_if_growing(phase, requests, stretch) for stretch in stretches)
            yield from islice(filter(None, found), 1)


def _last_stretches(ledger: Ledger, phase: Scope) -> Iterator[Scope]:
    """The phase's last stretch with no fault, and any after it under faults that never end."""
    spells = [spell for fault in harmful_faults(ledger.outline) for spell in fault.spells]
    inner_s = {at_s for spell in spells for at_s in spell if phase.start_s < at_s < phase.end_s}
    for to_s, from_s in pairwise([phase.end_s, *sorted(inner_s, reverse=True), phase.start_s]):
        ends_s = [end_s for start_s, end_s in spells if start_s <= from_s < end_s]
        if all(end_s >= ledger.outline.duration_s for end_s in ends_s):
            yield Scope(from_s, to_s)
        if not ends_s:
            return


def _is_level(requests: Selection) -> bool:
    """By the arrivals themselves, so that it holds for a trace too."""
    scope, due_s = requests.scope, requests.ledger.due_s[requests.mask]

    def is_even(parts: int, standard_errors: float) -> bool:
        counts, _ = np.histogram(due_s, parts, (scope.start_s, scope.end_s))
        mean = len(due_s) / parts
        return bool(np.abs(counts - mean).max() <= _LEVEL * mean + standard_errors * mean**0.5)

    return is_even(2, 2.5) and is_even(4, 4.0)


def _if_growing(window: Window, phase: Selection, stretch: Selection) -> Judged | None:
    """A request counts from when the harness had done with it, so its lag is no backlog."""
    ledger, offered_per_s = stretch.ledger, stretch.count() / stretch.scope.duration_s
    sent = phase.mask & ~ledger.harness_failed & (ledger.due_s < stretch.scope.end_s)
    sent_s = ledger.due_s[sent] + np.nan_to_num(ledger.own_delay_ms[sent]) / 1000
    ended_s, own = ledger.ended_s[sent], stretch.mask[sent]
    ended_s[ended_s > _disturbed_s(stretch, offered_per_s)] = np.nan
    if not _still_rising(ended_s - sent_s, own):
        return None
    finished, until_s = ~ledger.timed_out[sent][own], stretch.scope.end_s
    pace_per_s = ceiling_per_s(sent_s[own], ended_s[own], finished, offered_per_s, until_s)
    if pace_per_s is None:
        return None
    verdict, note = Verdict.FAIL, Note(Why.BACKLOG_GREW, offered_per_s=offered_per_s)
    if stretch.count(ledger.harness_failed):
        verdict, note = Verdict.INCONCLUSIVE, Note(Why.HARNESS)
    text = f"keeps up during {window.name}"
    clause = Clause(text, "qps", ">=", "", relation="during", window=window.name)
    measure = Measure(pace_per_s, pace_per_s, pace_per_s, stretch.count())
    expectation = implied(Implied.KEEPS_UP, clause, QPS, offered_per_s)
    return unless_overrun(Judged.of(expectation, verdict, measure, note), stretch)


def _disturbed_s(requests: Selection, offered_per_s: float) -> float:
    """When a fault or a heavier phase follows, which may slow the requests still in flight."""
    ledger, end_s = requests.ledger, requests.scope.end_s
    for phase in ledger.outline.phases:
        if phase.start_s == end_s and (
            ledger.select(during(phase)).count() > (1 + _LEVEL) * offered_per_s * phase.duration_s
        ):
            return end_s
    return min((s for s in ledger.outline.spell_starts_s if s >= end_s), default=math.inf)


def _still_rising(latency_s: Floats, in_stretch: Mask) -> bool:
    """It ends far above the phase's early level, rose up to its last third, and is not falling.

    That is asked of the median, and of the slowest, which shows a queue on a rare route.
    """
    ended = ~np.isnan(latency_s)
    if np.count_nonzero(ended & in_stretch) < _MIN_REQUESTS:
        return False
    early, sixths = (
        np.array([np.percentile(part, [50, 100]) for part in np.array_split(latency_s[some], 6)])
        for some in (ended, ended & in_stretch)
    )
    risen = sixths[-1] > _SLOWER * early[:3].min(axis=0) + _SLOWER_SLACK_S
    rising = sixths[4:].min(axis=0) > sixths[2:4].mean(axis=0)
    return bool((risen & rising & (sixths[-1] > _NOT_FALLING * sixths.max(axis=0))).any())
