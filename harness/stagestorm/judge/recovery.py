"""How long after a fault the target took to be itself again.

A request is *off* in one of two ways: its outcome is not `ok` or `blocked` (so a fallback is not
recovery), or it is slow, meaning above 1.5 × the P95 before the fault + 25 ms. The target is back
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
from stagestorm.judge.scope import Floats, Mask, Scope, from_end
from stagestorm.outcomes import Outcome

Ids = NDArray[np.intp]
Trouble = Literal["well", "off"]

_OUTCOME_MARGIN = 0.02
_SLOW_FACTOR, _SLOW_SLACK_MS = 1.5, 25.0
_SLOW_MARGIN, _LINGERING_MARGIN = 0.25, 0.045
# A baseline that would have had fewer slow answers than this may have missed them by chance.
_UNSEEN = 5
_BASELINE_S = 10.0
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
        return not (self.ended_well or self.excuse) and self.at_least_s >= patience_s

    def state(self, patience_s: float) -> Literal["recovered", "never", "unknown"]:
        if self.recovered:
            return "recovered"
        return "never" if self.never(patience_s) and not self.obstacle else "unknown"


def recoveries(
    ledger: Ledger, cases: tuple[int, ...] | None = None, trouble_is: Trouble = "off"
) -> dict[str, Recovery]:
    """Each fault's recovery, with the harness's own trouble counted as well or as off."""
    return ledger.once(_by_fault, cases, trouble_is)


def _by_fault(
    ledger: Ledger, cases: tuple[int, ...] | None, trouble_is: Trouble
) -> dict[str, Recovery]:
    found = ledger.once(after_spells, cases, trouble_is)
    return {fault.name: found[fault.spells[-1][1]] for fault in ledger.outline.faults}


def after_spells(
    ledger: Ledger, cases: tuple[int, ...] | None, trouble_is: Trouble
) -> dict[float, Recovery]:
    """The recovery from each time at which a spell of a fault ends."""
    outline, found = ledger.outline, dict[float, Recovery]()
    spells = sorted((*spell, f.name, f.inert) for f in outline.faults for spell in f.spells)
    if not spells:
        return found
    requests = _Requests(ledger, cases, trouble_is)
    # The baseline comes only from time known to be quiet. A target still on its fallback after
    # one fault must not have that taken for its normal level at the next.
    baseline = requests.latest(requests.due(outline.warmup_s, spells[0][0]))
    harmful = ((0.0 if inert else end_s, name) for _, end_s, name, inert in spells)
    longest_yet = list(accumulate(harmful, max))
    for end_s, name in sorted({end_s: name for _, end_s, name, _ in spells}.items()):
        until_s, other = longest_yet[bisect_left(outline.spell_starts_s, end_s) - 1]
        span = from_end(end_s, outline)
        span = replace(span, end_s=min(span.end_s, ledger.load_stopped_s))
        if end_s > ledger.load_stopped_s:
            found[end_s] = Recovery(obstacle=Note(Why.FAULT_NOT_OVER, fault=name))
        elif until_s > end_s:
            found[end_s] = Recovery(obstacle=Note(Why.OTHER_FAULT_ACTIVE, fault=other))
        elif not len(watched := requests.due(span.start_s, span.end_s)):
            found[end_s] = Recovery(watched_s=span.duration_s, obstacle=Note(Why.NOTHING_AFTER))
        else:
            found[end_s] = recovery = requests.recovery(span, watched, baseline)
            if recovery.recovered:
                quiet = watched[ledger.due_s[watched] > end_s + recovery.at_least_s]
                baseline = requests.latest(np.concatenate([baseline, quiet]))
    return found


class _Usual(NamedTuple):
    """What the baseline allows afterwards."""

    answers: int
    failing: float
    may_fail: float
    slow_ms: float
    may_linger: float
    """The share that may be slower than that."""


class _Requests:
    """Those of some cases, in the order in which they were due."""

    def __init__(self, ledger: Ledger, cases: tuple[int, ...] | None, trouble_is: Trouble) -> None:
        self._ledger = ledger
        # In a closed loop, ids are not in that order.
        order = np.argsort(ledger.due_s, kind="stable")
        self._order = order if cases is None else order[np.isin(ledger.case[order], cases)]
        self._due_s = ledger.due_s[self._order]
        self._well = ledger.ended_in([Outcome.OK, Outcome.BLOCKED])
        self._failing, self._latency_ms = ~self._well, ledger.latency_ms
        if trouble_is == "well":
            self._failing &= ~ledger.trouble
            self._latency_ms = ledger.latency_ms - ledger.own_delay_ms
        self._starts_s = np.array([*ledger.outline.spell_starts_s, np.inf])

    def due(self, from_s: float, to_s: float) -> Ids:
        return self._order[slice(*self._due_s.searchsorted([from_s, to_s]))]

    def latest(self, quiet: Ids) -> Ids:
        """The last 10 s of them, less those that the harness failed."""
        ledger = self._ledger
        quiet = quiet[~ledger.trouble[quiet]]
        if len(quiet) < _MIN_REQUESTS:
            return quiet
        due_s = ledger.due_s[quiet]
        return quiet[due_s.searchsorted(min(due_s[-1] - _BASELINE_S, due_s[-_MIN_REQUESTS])) :]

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
        # What the next fault caught before it had become slow says nothing of this one.
        left_ms = self._until_fault_ms(watched)
        watched = watched[~((ledger.latency_ms[watched] >= left_ms) & (left_ms < usual.slow_ms))]
        if not len(watched):
            return Recovery(watched_s=span.duration_s, obstacle=Note(Why.NOTHING_AFTER)), False
        since_s = ledger.due_s[watched] - span.start_s
        failing, latency_ms = self._failing[watched], self._latency_ms[watched]
        slow = self._well[watched] & (latency_ms > usual.slow_ms)
        back_failing = back_from(since_s, failing, usual.may_fail, usual.failing)
        back_slow = max(
            back_from(since_s, slow, max(_SLOW_MARGIN, usual.may_linger)),
            lingers_until(since_s, slow, usual.may_linger),
        )
        back = max(back_failing, back_slow)
        took_s = round(float(since_s[back - 1]), 3) if back else 0.0
        if back == len(since_s):
            took_s = span.duration_s
        # Users who are stuck send nothing, so in a closed loop silence is no sign of health.
        elif ledger.outline.closed_loop and self._were_stuck(span.start_s, usual.slow_ms):
            took_s = round(float(since_s[back]), 3)
        settled = has_settled(failing, back_failing)
        ended_well = settled and has_settled(slow, back_slow)
        held = len(since_s) - back >= _MIN_REQUESTS and span.duration_s - took_s >= HOLD_S
        few = usual.answers < _MIN_REQUESTS
        obstacle = Note(Why.NO_BASELINE, needed=_MIN_REQUESTS) if few else None
        first_well_s = first_clear_s(since_s, failing, self._share_before(span.start_s))
        if settled:
            first_well_s = min(first_well_s, float(since_s[back_failing]))
        recovered = ended_well and held and not obstacle
        recovery = Recovery(took_s, recovered, span.duration_s, obstacle, ended_well, first_well_s)
        only_slow = settled and not ended_well
        if only_slow and slow.mean() * usual.answers < _UNSEEN:
            recovery = replace(recovery, excuse=Note(Why.SHORT_BASELINE, answers=usual.answers))
        return recovery, only_slow

    def _usual(self, baseline: Ids) -> _Usual:
        """Of a request that a fault caught in flight, only the time until then is known."""
        left_ms = self._until_fault_ms(baseline)
        caught = self._ledger.latency_ms[baseline] >= left_ms
        well = self._well[baseline[~caught]]
        answers_ms = self._latency_ms[baseline[~caught]][well]
        failing = np.count_nonzero(~well) / max(1, len(well))
        may_fail = _allowed(~well, _OUTCOME_MARGIN)
        if not len(answers_ms):
            return _Usual(0, failing, may_fail, math.inf, 1.0)
        p75, p95 = Samples(answers_ms, left_ms[caught]).shown([75, 95]) or (0.0, 0.0)
        # The P95 of few answers that vary widely may be well under the true one.
        widening = min(2.0, (p95 / max(p75, 1e-3)) ** (8 / math.sqrt(len(answers_ms))))
        slow_ms = _SLOW_FACTOR * max(1.0, widening) * p95 + _SLOW_SLACK_MS
        margin = _LINGERING_MARGIN + 1 / len(answers_ms)
        may_linger = _allowed(answers_ms > slow_ms, margin)
        return _Usual(len(answers_ms), failing, may_fail, slow_ms, may_linger)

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


def _allowed(off_before: Mask, margin: float) -> float:
    """The share that was off before, plus the margin, plus three standard errors."""
    count = max(1, len(off_before))
    share = np.count_nonzero(off_before) / count
    return min(0.99, share + margin + 3 * math.sqrt(share * (1 - share) / count))
