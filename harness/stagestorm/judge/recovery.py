"""How long after a fault the target took to be itself again.

A request is *off* in one of two ways: its outcome is not `ok` or `blocked` (so a fallback is not
recovery), or it is slow, against the P95 or the median before the fault. The target is back
once it is off in neither way more often than before the fault, plus a margin.

It takes one pass over the requests, however many faults there are.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.change_points import (
    HOLD_S,
    back_from,
    first_clear_s,
    has_settled,
    lingers_until,
)
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.percentiles import Samples
from stagestorm.judge.scope import Floats, Mask, Scope, harmful_faults
from stagestorm.outcomes import Outcome
from stagestorm.record.manifest import Window

Ids = NDArray[np.intp]
Trouble = Literal["well", "off"]

_OUTCOME_MARGIN = 0.02
_SLOW_FACTOR, _SLOW_SLACK_MS = 1.5, 25.0
_BULK_FACTOR, _BULK_SLACK_MS, _BULK_MARGIN = 2.0, 50.0, 0.12
# A pause of the machine can slow a whole second.
_SLOW_RELAPSE_S = 3.0
_SLOW_MARGIN, _LINGERING_MARGIN = 0.25, 0.045
# A baseline that would have had fewer slow answers than this may have missed them by chance.
_UNSEEN = 5
_BASELINE_S, _MAX_BASELINE = 10.0, 2000
_MIN_REQUESTS = 10
_HEAVIER = 1.25
DEFAULT_PATIENCE_S = 3.0


@dataclass(frozen=True)
class Recovery:
    """What was seen from the end of a fault until the next one, or the end of the load."""

    at_least_s: float = 0.0
    """When it was last seen to be off, from the fault's end."""
    recovered: bool = False
    """It then stayed well for long enough to state that time."""
    watched_s: float = 0.0
    obstacle: Note | None = None
    """Why no time can be stated, if so."""
    ended_well: bool = False
    """It was itself when last seen, if only briefly."""
    first_well_s: float = math.inf
    """From then on, a failure or a fallback is no longer the fault's."""
    excuse: Note | None = None
    """If it was only slow in the end: what other than the fault may explain that."""

    def never(self, patience_s: float = DEFAULT_PATIENCE_S) -> bool:
        """It was still not itself after that long, and nothing else explains it."""
        may_be_well = self.ended_well or self.watched_s - self.at_least_s >= DEFAULT_PATIENCE_S
        return not (may_be_well or self.excuse) and self.at_least_s >= patience_s

    def state(self, patience_s: float) -> Literal["recovered", "never", "unknown"]:
        if self.recovered:
            return "recovered"
        return "never" if self.never(patience_s) and not self.obstacle else "unknown"


def recoveries(
    ledger: Ledger,
    cases: tuple[int, ...] | None = None,
    trouble_is: Trouble = "off",
    best_case: bool = False,
) -> dict[str, Recovery]:
    """Each fault's recovery, with the harness's own trouble counted as well or as off."""
    return ledger.once(_by_fault, cases, "well" if best_case else trouble_is)


def _by_fault(
    ledger: Ledger, cases: tuple[int, ...] | None, trouble_is: Trouble
) -> dict[str, Recovery]:
    found = ledger.once(after_spells, cases, trouble_is)
    return {fault.name: found[fault.spells[-1][1]] for fault in ledger.outline.faults}


def after_spells(
    ledger: Ledger, cases: tuple[int, ...] | None, trouble_is: Trouble
) -> dict[float, Recovery]:
    """The recovery from each time at which a spell of a fault ends.

    A fault with a share of 0% has one too, for a control run, but is no part of any other's.
    """
    faults, harmful = ledger.outline.faults, harmful_faults(ledger.outline)
    found = _in_turn(ledger, faults, cases, trouble_is) if len(faults) > len(harmful) else {}
    return found | _in_turn(ledger, harmful, cases, trouble_is)


def _in_turn(
    ledger: Ledger, faults: list[Window], cases: tuple[int, ...] | None, trouble_is: Trouble
) -> dict[float, Recovery]:
    outline, found = ledger.outline, dict[float, Recovery]()
    if not (spells := sorted((*spell, f.name) for f in faults for spell in f.spells)):
        return found
    starts_s = [*(start_s for start_s, _, _ in spells), math.inf]
    requests = _Requests(ledger, cases, trouble_is, starts_s)
    # The baseline comes only from time known to be quiet. A target still on its fallback after
    # one fault must not have that taken for its normal level at the next.
    baseline = requests.latest(requests.due(outline.warmup_s, starts_s[0]))
    if len(baseline) < _MIN_REQUESTS:
        baseline = requests.latest(requests.due(0.0, starts_s[0]))
    longest_yet = list(accumulate(((end_s, name) for _, end_s, name in spells), max))
    for end_s, name in sorted({end_s: name for _, end_s, name in spells}.items()):
        following = bisect_left(starts_s, end_s)
        until_s, other = longest_yet[following - 1]
        span = Scope(end_s, min(starts_s[following], outline.duration_s, ledger.load_stopped_s))
        if end_s > ledger.load_stopped_s:
            found[end_s] = Recovery(obstacle=Note(Why.FAULT_NOT_OVER, fault=name))
        elif until_s > end_s:
            found[end_s] = Recovery(obstacle=Note(Why.OTHER_FAULT_ACTIVE, fault=other))
        else:
            watched = requests.due(span.start_s, span.end_s)
            found[end_s] = recovery = requests.recovery(span, watched, baseline)
            if recovery.recovered:
                quiet = watched[ledger.due_s[watched] > end_s + recovery.at_least_s]
                baseline = requests.latest(np.concatenate([baseline, quiet]))
    return found


class _Usual(NamedTuple):
    """How often the baseline was off in one way, and how often the target may be afterwards."""

    share: float
    allowed: float

    @classmethod
    def of(cls, off: Mask, margin: float) -> "_Usual":
        """It is allowed the margin, and three standard errors."""
        count = max(1, len(off))
        share = np.count_nonzero(off) / count
        return cls(share, min(0.99, share + margin + 3 * math.sqrt(share * (1 - share) / count)))


class _Baseline(NamedTuple):
    answers: int
    failing: _Usual
    slower_than_ms: dict[float, _Usual]
    """Two limits: one for the tail, and one for the bulk, which a long tail would hide."""


class _Requests:
    """Those of some cases, in the order in which they were due."""

    def __init__(
        self,
        ledger: Ledger,
        cases: tuple[int, ...] | None,
        trouble_is: Trouble,
        starts_s: list[float],
    ) -> None:
        self._ledger, self._starts_s = ledger, np.array(starts_s)
        # In a closed loop, ids are not in that order.
        order = np.argsort(ledger.due_s, kind="stable")
        self._order = order if cases is None else order[np.isin(ledger.case[order], cases)]
        self._due_s = ledger.due_s[self._order]
        self._well = ledger.ended_in([Outcome.OK, Outcome.BLOCKED])
        self._failing, self._latency_ms = ~self._well, ledger.latency_ms
        if trouble_is == "well":
            self._failing &= ~ledger.harness_failed
            self._latency_ms = ledger.latency_ms - ledger.own_delay_ms

    def due(self, from_s: float, to_s: float) -> Ids:
        return self._order[slice(*self._due_s.searchsorted([from_s, to_s]))]

    def latest(self, quiet: Ids) -> Ids:
        """The last 10 s of them, and more from the same phase, less those that the harness failed.

        With only the last, a target that each fault left a little slower would always seem itself.
        """
        ledger = self._ledger
        quiet = quiet[~ledger.harness_failed[quiet]]
        if len(quiet) < _MIN_REQUESTS:
            return quiet
        due_s = ledger.due_s[quiet]
        phase_s = max(p.start_s for p in ledger.outline.phases if p.start_s <= due_s[-1])
        in_phase_s = max(phase_s, due_s[-_MAX_BASELINE:][0])
        return quiet[
            due_s.searchsorted(min(due_s[-1] - _BASELINE_S, due_s[-_MIN_REQUESTS], in_phase_s)) :
        ]

    def recovery(self, span: Scope, watched: Ids, baseline: Ids) -> Recovery:
        """What happens once the load has risen is not the fault's, if it had recovered by then."""
        rise_s = self._rise_s(span, baseline)
        if len(early := watched[self._ledger.due_s[watched] < rise_s]):
            recovery, _ = self._watch(replace(span, end_s=min(span.end_s, rise_s)), early, baseline)
            if recovery.recovered or rise_s >= span.end_s:
                return recovery
        recovery, only_slow = self._watch(span, watched, baseline)
        return replace(recovery, excuse=Note(Why.LOAD_ROSE)) if only_slow else recovery

    def _watch(self, span: Scope, watched: Ids, baseline: Ids) -> tuple[Recovery, bool]:
        """Also whether it was still slow after its outcomes were well again."""
        ledger, usual = self._ledger, self._usual(baseline)
        slow_ms = max(usual.slower_than_ms, default=math.inf)
        # What the next fault caught before it had become slow says nothing of this one.
        left_ms = self._until_fault_ms(watched)
        watched = watched[~((ledger.latency_ms[watched] >= left_ms) & (left_ms < slow_ms))]
        if not len(watched):
            return Recovery(watched_s=span.duration_s, obstacle=Note(Why.NOTHING_AFTER)), False
        since_s, failing = ledger.due_s[watched] - span.start_s, self._failing[watched]
        back = back_failing = back_from(since_s, failing, *usual.failing)
        still_slow = 0.0
        for limit_ms, (share, allowed) in usual.slower_than_ms.items():
            slow = self._well[watched] & (self._latency_ms[watched] > limit_ms)
            back_slow = max(
                back_from(since_s, slow, share, max(_SLOW_MARGIN, allowed), _SLOW_RELAPSE_S),
                lingers_until(since_s, slow, share, allowed),
            )
            back = max(back, back_slow)
            if not has_settled(slow, back_slow):
                still_slow = max(still_slow, float(slow.mean()), float(slow[-_MIN_REQUESTS:].all()))
        took_s = round(float(since_s[back - 1]), 3) if back else 0.0
        if back == len(since_s):
            took_s = span.duration_s
        # Users who are stuck send nothing, so in a closed loop silence is no sign of health.
        elif ledger.outline.closed_loop and self._were_stuck(span.start_s, slow_ms):
            took_s = round(float(since_s[back]), 3)
        first_well_s = first_clear_s(since_s, failing, self._share_before(span.start_s))
        if settled := has_settled(failing, back_failing):
            first_well_s = min(first_well_s, float(since_s[back_failing]))
        ended_well, only_slow = settled and not still_slow, settled and bool(still_slow)
        held = len(since_s) - back >= _MIN_REQUESTS and span.duration_s - took_s >= HOLD_S
        few = usual.answers < _MIN_REQUESTS
        obstacle = Note(Why.NO_BASELINE, needed=_MIN_REQUESTS) if few else None
        recovered = ended_well and held and not few
        recovery = Recovery(took_s, recovered, span.duration_s, obstacle, ended_well, first_well_s)
        if only_slow and still_slow * usual.answers < _UNSEEN:
            recovery = replace(recovery, excuse=Note(Why.SHORT_BASELINE, answers=usual.answers))
        return recovery, only_slow

    def _usual(self, baseline: Ids) -> _Baseline:
        """Of a request that a fault caught in flight, only the time until then is known."""
        left_ms = self._until_fault_ms(baseline)
        caught = self._ledger.latency_ms[baseline] >= left_ms
        well = self._well[baseline[~caught]]
        answers_ms = self._latency_ms[baseline[~caught]][well]
        failing = _Usual.of(~well, _OUTCOME_MARGIN)
        if not (count := len(answers_ms)):
            return _Baseline(0, failing, {})
        p50, p75, p95 = Samples(answers_ms, left_ms[caught]).shown([50, 75, 95]) or (0, 0, 0)
        # The P95 of few answers that vary widely may be well under the true one.
        widening = min(2.0, max(1.0, p95 / max(p75, 1e-3)) ** (8 / math.sqrt(count)))
        tail_ms = _SLOW_FACTOR * widening * p95 + _SLOW_SLACK_MS
        # One that was among the slower by then may have been as slow as any.
        may_be_ms = np.concatenate([answers_ms, np.full((left_ms[caught] > p75).sum(), np.inf)])
        limits = {tail_ms: _Usual.of(may_be_ms > tail_ms, _LINGERING_MARGIN + 1 / count)}
        if (bulk_ms := _BULK_FACTOR * p50 + _BULK_SLACK_MS) < tail_ms:
            limits[bulk_ms] = _Usual.of(may_be_ms > bulk_ms, _BULK_MARGIN + 4 / count)
        return _Baseline(count, failing, limits)

    def _until_fault_ms(self, ids: Ids) -> Floats:
        due_s = self._ledger.due_s[ids]
        next_s: Floats = self._starts_s[self._starts_s.searchsorted(due_s, "right")]
        return (next_s - due_s) * 1000

    def _were_stuck(self, at_s: float, slow_ms: float) -> bool:
        earlier = self.due(at_s - self._ledger.outline.timeout_s, at_s)
        in_flight = self._ledger.ended_s[earlier] > at_s
        return bool((self._latency_ms[earlier[in_flight]] > slow_ms).any())

    def _share_before(self, end_s: float) -> float:
        """Of the requests in the spell that ended then, how many were failing."""
        start_s = self._starts_s[self._starts_s.searchsorted(end_s) - 1]
        during = self._failing[self.due(start_s, end_s)]
        return float(during.mean()) if len(during) else 0.0

    def _rise_s(self, span: Scope, baseline: Ids) -> float:
        """The start of the first phase in it that has more load than the baseline had."""
        outline, due_s = self._ledger.outline, self._ledger.due_s
        if len(baseline) < 2 or not (before_s := float(np.ptp(due_s[baseline]))):
            return math.inf
        usual_per_s = len(self.due(due_s[baseline[0]], due_s[baseline[-1]])) / before_s
        for phase in outline.phases:
            from_s, to_s = max(phase.start_s, span.start_s), min(phase.end_s, span.end_s)
            usual = usual_per_s * (to_s - from_s)
            if outline.closed_loop:
                # How many users there are cannot be told from their requests.
                heavier = phase.start_s > due_s[baseline[-1]]
            else:
                heavier = len(self.due(from_s, to_s)) > _HEAVIER * usual + 3 * math.sqrt(abs(usual))
            if from_s < to_s and heavier:
                return from_s
        return math.inf
