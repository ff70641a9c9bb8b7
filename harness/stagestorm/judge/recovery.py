"""How long the target took to recover after a fault.

A request is *bad* if its outcome is not `ok` or `blocked` (so a fallback is not recovery), or if it
is slow compared with the P95 or the median before the fault. The target has recovered once neither
kind is more frequent than before the fault, plus a margin.

That moment is where the running sum of (bad - allowed share) peaks: the change point of a CUSUM
test. So one hiccup long afterwards does not move it. All faults take one pass over the requests.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.latency import Samples
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Note, Unmeasured, Why
from stagestorm.judge.scope import Scope, harmful_faults
from stagestorm.record.manifest import Window
from stagestorm.record.tables import Floats, Mask

Ids = NDArray[np.intp]
CaseIds = tuple[int, ...] | None
"""None for all the cases."""

_OUTCOME_MARGIN = 0.02
_SLOW_FACTOR, _SLOW_SLACK_MS = 1.5, 25.0
_BULK_FACTOR, _BULK_SLACK_MS, _BULK_MARGIN = 2.0, 50.0, 0.12
# A pause of the machine can slow a whole second.
_SLOW_RELAPSE_S = 3.0
_SLOW_MARGIN, _LINGERING_MARGIN = 0.25, 0.045
# If the baseline would have had fewer slow answers than this, it may have missed them by chance.
_MIN_SLOW_IN_BASELINE = 5
_BASELINE_S, _MAX_BASELINE = 10.0, 2000
_MIN_REQUESTS = 10
_HEAVIER = 1.25
DEFAULT_PATIENCE_S = 3.0

_HOLD_S = 1.0
_STEP_REQUESTS, _MIN_STEPS, _STEPS_ALLOWED = 20, 4, 0.4
# A target that has not recovered looks this healthy by chance once in 1,000 times: e to the -7.
_MIN_LOG_ODDS, _MIN_SHARE = 7, 0.05


@dataclass(frozen=True)
class Recovery:
    """What was seen from the end of a fault until the next one, or the end of the load."""

    at_least_s: float = 0.0
    """The time from the fault's end to the last sign that the target was unhealthy."""
    recovered: bool = False
    """The target then stayed healthy for long enough to report that time."""
    watched_s: float = 0.0
    obstacle: Note | None = None
    """Why the recovery time cannot be measured, if it cannot."""
    ended_healthy: bool = False
    """The target was healthy when last seen, if only briefly."""
    first_healthy_s: float = math.inf
    """After this time, failures and fallbacks are no longer blamed on the fault."""
    excuse: Note | None = None
    """If the target stayed slow but did not fail: what else, besides the fault, may explain it."""

    def never(self, patience_s: float = DEFAULT_PATIENCE_S) -> bool:
        """True if the target was still unhealthy after `patience_s`, with no other explanation."""
        was_quiet = self.watched_s - self.at_least_s >= DEFAULT_PATIENCE_S
        explained = self.ended_healthy or was_quiet or self.excuse
        return not explained and self.at_least_s >= patience_s

    def state(self, patience_s: float) -> Literal["recovered", "never", "unknown"]:
        if self.recovered:
            return "recovered"
        return "never" if self.never(patience_s) and not self.obstacle else "unknown"


def recoveries(
    ledger: Ledger, cases: CaseIds = None, best_case: bool = False
) -> dict[str, Recovery]:
    """Each fault's recovery. `best_case` counts the requests that the harness failed as good."""
    return ledger.once(_by_fault, cases, best_case)


def recoveries_by_end(ledger: Ledger, best_case: bool = False) -> dict[float, Recovery]:
    """The recovery after each interval of each fault, by the time at which the interval ends."""
    return ledger.once(_by_end, None, best_case)


def _by_fault(ledger: Ledger, cases: CaseIds, best_case: bool) -> dict[str, Recovery]:
    found = ledger.once(_by_end, cases, best_case)
    return {fault.name: found[fault.intervals[-1][1]] for fault in ledger.outline.faults}


def recovery_time(requests: Selection, window: Window) -> Measure:
    ledger, cases = requests.ledger, requests.scope.cases
    best = recoveries(ledger, cases, best_case=True)[window.name]
    worst = recoveries(ledger, cases)[window.name]
    if reason := worst.obstacle or best.excuse:
        raise Unmeasured(reason.why, **reason.values)
    if worst.recovered:
        return Measure(worst.at_least_s, min(best.at_least_s, worst.at_least_s), worst.at_least_s)
    note = Note(Why.NOT_RECOVERED, watched_s=worst.watched_s)
    measure = Measure(worst.at_least_s, best.at_least_s, math.inf, at_least=True, note=note)
    if best.recovered:
        return measure
    # A target that has not recovered took longer than the time watched, not just as long.
    low = math.nextafter(best.at_least_s, math.inf)
    return replace(measure, low=low, if_undecided=Note(Why.RECOVERY_TOO_SOON, **note.values))


def _by_end(ledger: Ledger, cases: CaseIds, best_case: bool) -> dict[float, Recovery]:
    """A fault with a share of 0% gets a recovery too, as a control, but affects no other's."""
    faults, harmful = ledger.outline.faults, harmful_faults(ledger.outline)
    found = _after_each(ledger, faults, cases, best_case) if len(faults) > len(harmful) else {}
    return found | _after_each(ledger, harmful, cases, best_case)


def _after_each(
    ledger: Ledger, faults: list[Window], cases: CaseIds, best_case: bool
) -> dict[float, Recovery]:
    outline, found = ledger.outline, dict[float, Recovery]()
    if not (intervals := sorted((*interval, f.name) for f in faults for interval in f.intervals)):
        return found
    starts_s = [*(start_s for start_s, _, _ in intervals), math.inf]
    finder = _RecoveryFinder(ledger, cases, best_case, starts_s)
    # The baseline uses only time when the target was known to be healthy. If it is still on its
    # fallback after one fault, that must not become its normal level for the next.
    baseline = finder.baseline_of(finder.due(outline.warmup_s, starts_s[0]))
    if len(baseline) < _MIN_REQUESTS:
        baseline = finder.baseline_of(finder.due(0.0, starts_s[0]))
    longest_yet = list(accumulate(((end_s, name) for _, end_s, name in intervals), max))
    for end_s, name in sorted({end_s: name for _, end_s, name in intervals}.items()):
        following = bisect_left(starts_s, end_s)
        until_s, other = longest_yet[following - 1]
        span = Scope(end_s, min(starts_s[following], outline.duration_s, ledger.load_stopped_s))
        if end_s > ledger.load_stopped_s:
            found[end_s] = Recovery(obstacle=Note(Why.FAULT_NOT_OVER, fault=name))
        elif until_s > end_s:
            found[end_s] = Recovery(obstacle=Note(Why.OTHER_FAULT_ACTIVE, fault=other))
        else:
            watched = finder.due(span.start_s, span.end_s)
            found[end_s] = recovery = finder.recovery(span, watched, baseline)
            if recovery.recovered:
                quiet = watched[ledger.due_s[watched] > end_s + recovery.at_least_s]
                baseline = finder.baseline_of(np.concatenate([baseline, quiet]))
    return found


class _BadShare(NamedTuple):
    """The share of the baseline that was bad in one way, and the share allowed after a fault."""

    share: float
    allowed: float

    @classmethod
    def of(cls, bad: Mask, margin: float) -> "_BadShare":
        """The allowance is the baseline's share, plus the margin, plus three standard errors."""
        count = max(1, len(bad))
        share = np.count_nonzero(bad) / count
        return cls(share, min(0.99, share + margin + 3 * math.sqrt(share * (1 - share) / count)))


class _HealthyLevels(NamedTuple):
    answers: int
    failing: _BadShare
    slower_than_ms: dict[float, _BadShare]
    """Two limits: one for the tail, and one for the bulk, which a long tail would hide."""


class _RecoveryFinder:
    """Finds recoveries among the requests of some cases, sorted by when they were due."""

    def __init__(
        self, ledger: Ledger, cases: CaseIds, best_case: bool, starts_s: list[float]
    ) -> None:
        self._ledger, self._starts_s = ledger, np.array(starts_s)
        # In a closed loop, ids are not in that order.
        order = np.argsort(ledger.due_s, kind="stable")
        self._order = order if cases is None else order[np.isin(ledger.case[order], cases)]
        self._due_s = ledger.due_s[self._order]
        self._healthy = ledger.healthy
        self._failing, self._latency_ms = ~self._healthy, ledger.latency_ms
        if best_case:
            self._failing &= ~ledger.harness_failed
            self._latency_ms = ledger.net_latency_ms

    def due(self, from_s: float, to_s: float) -> Ids:
        return self._order[slice(*self._due_s.searchsorted([from_s, to_s]))]

    def baseline_of(self, quiet: Ids) -> Ids:
        """The last 10 s of `quiet` and more of that phase, without harness errors.

        With only the last 10 s, a target that got a little slower at each fault would always pass.
        """
        ledger = self._ledger
        quiet = quiet[~ledger.harness_failed[quiet]]
        if len(quiet) < _MIN_REQUESTS:
            return quiet
        due_s = ledger.due_s[quiet]
        phase_s = max(p.start_s for p in ledger.outline.phases if p.start_s <= due_s[-1])
        in_phase_s = max(phase_s, due_s[-_MAX_BASELINE:][0])
        from_s = min(due_s[-1] - _BASELINE_S, due_s[-_MIN_REQUESTS], in_phase_s)
        return quiet[due_s.searchsorted(from_s) :]

    def recovery(self, span: Scope, watched: Ids, baseline: Ids) -> Recovery:
        """If the target recovered before the load rose, what follows is not blamed on the fault."""
        rise_s = self._rise_s(span, baseline)
        if len(early := watched[self._ledger.due_s[watched] < rise_s]):
            recovery, _ = self._watch(replace(span, end_s=min(span.end_s, rise_s)), early, baseline)
            if recovery.recovered or rise_s >= span.end_s:
                return recovery
        recovery, only_slow = self._watch(span, watched, baseline)
        return replace(recovery, excuse=Note(Why.LOAD_ROSE)) if only_slow else recovery

    def _watch(self, span: Scope, watched: Ids, baseline: Ids) -> tuple[Recovery, bool]:
        """Returns the recovery, and whether the target stopped failing but stayed slow."""
        ledger, usual = self._ledger, self._usual(baseline)
        slow_ms = max(usual.slower_than_ms, default=math.inf)
        # Drop the requests that the next fault reached before they had become slow.
        left_ms = self._until_fault_ms(watched)
        watched = watched[~((ledger.latency_ms[watched] >= left_ms) & (left_ms < slow_ms))]
        if not len(watched):
            return Recovery(watched_s=span.duration_s, obstacle=Note(Why.NOTHING_AFTER)), False
        since_s, failing = ledger.due_s[watched] - span.start_s, self._failing[watched]
        back = back_failing = _recovered_from(since_s, failing, *usual.failing)
        still_slow = 0.0
        for limit_ms, (share, allowed) in usual.slower_than_ms.items():
            slow = self._healthy[watched] & (self._latency_ms[watched] > limit_ms)
            back_slow = max(
                _recovered_from(since_s, slow, share, max(_SLOW_MARGIN, allowed), _SLOW_RELAPSE_S),
                _lingers_until(since_s, slow, share, allowed),
            )
            back = max(back, back_slow)
            if not _has_settled(slow, back_slow):
                still_slow = max(still_slow, float(slow.mean()), float(slow[-_MIN_REQUESTS:].all()))
        took_s = round(float(since_s[back - 1]), 3) if back else 0.0
        if back == len(since_s):
            took_s = span.duration_s
        # Users who are stuck send nothing, so in a closed loop silence is no sign of health.
        elif ledger.outline.closed_loop and self._were_stuck(span.start_s, slow_ms):
            took_s = round(float(since_s[back]), 3)
        first_healthy_s = _first_clear_s(since_s, failing, self._share_before(span.start_s))
        if settled := _has_settled(failing, back_failing):
            first_healthy_s = min(first_healthy_s, float(since_s[back_failing]))
        ended_healthy, only_slow = settled and not still_slow, settled and bool(still_slow)
        held = len(since_s) - back >= _MIN_REQUESTS and span.duration_s - took_s >= _HOLD_S
        few = usual.answers < _MIN_REQUESTS
        obstacle = Note(Why.NO_BASELINE, needed=_MIN_REQUESTS) if few else None
        recovered = ended_healthy and held and not few
        recovery = Recovery(
            took_s, recovered, span.duration_s, obstacle, ended_healthy, first_healthy_s
        )
        if only_slow and still_slow * usual.answers < _MIN_SLOW_IN_BASELINE:
            recovery = replace(recovery, excuse=Note(Why.SHORT_BASELINE, answers=usual.answers))
        return recovery, only_slow

    def _usual(self, baseline: Ids) -> _HealthyLevels:
        """For a request that a fault caught in flight, only its time until the fault is known."""
        left_ms = self._until_fault_ms(baseline)
        caught = self._ledger.latency_ms[baseline] >= left_ms
        healthy = self._healthy[baseline[~caught]]
        answers_ms = self._latency_ms[baseline[~caught]][healthy]
        failing = _BadShare.of(~healthy, _OUTCOME_MARGIN)
        if not (count := len(answers_ms)):
            return _HealthyLevels(0, failing, {})
        p50, p75, p95 = Samples(answers_ms, left_ms[caught]).shown([50, 75, 95]) or (0, 0, 0)
        # The P95 of a few widely varying answers may be far below the true one.
        widening = min(2.0, max(1.0, p95 / max(p75, 1e-3)) ** (8 / math.sqrt(count)))
        tail_ms = _SLOW_FACTOR * widening * p95 + _SLOW_SLACK_MS
        # A caught request that was already among the slower ones could have had any latency.
        may_be_ms = np.concatenate([answers_ms, np.full((left_ms[caught] > p75).sum(), np.inf)])
        limits = {tail_ms: _BadShare.of(may_be_ms > tail_ms, _LINGERING_MARGIN + 1 / count)}
        if (bulk_ms := _BULK_FACTOR * p50 + _BULK_SLACK_MS) < tail_ms:
            limits[bulk_ms] = _BadShare.of(may_be_ms > bulk_ms, _BULK_MARGIN + 4 / count)
        return _HealthyLevels(count, failing, limits)

    def _until_fault_ms(self, ids: Ids) -> Floats:
        due_s = self._ledger.due_s[ids]
        next_s: Floats = self._starts_s[self._starts_s.searchsorted(due_s, "right")]
        return (next_s - due_s) * 1000

    def _were_stuck(self, at_s: float, slow_ms: float) -> bool:
        earlier = self.due(at_s - self._ledger.outline.timeout_s, at_s)
        in_flight = self._ledger.ended_s[earlier] > at_s
        return bool((self._latency_ms[earlier[in_flight]] > slow_ms).any())

    def _share_before(self, end_s: float) -> float:
        """The share of requests that failed during the fault interval that ended at `end_s`."""
        start_s = self._starts_s[self._starts_s.searchsorted(end_s) - 1]
        during = self._failing[self.due(start_s, end_s)]
        return float(during.mean()) if len(during) else 0.0

    def _rise_s(self, span: Scope, baseline: Ids) -> float:
        """The start of the first phase in `span` with more load than the baseline had."""
        outline, due_s = self._ledger.outline, self._ledger.due_s
        if len(baseline) < 2 or not (before_s := float(np.ptp(due_s[baseline]))):
            return math.inf
        usual_per_s = len(self.due(due_s[baseline[0]], due_s[baseline[-1]])) / before_s
        for phase in outline.phases:
            from_s, to_s = max(phase.start_s, span.start_s), min(phase.end_s, span.end_s)
            usual = usual_per_s * (to_s - from_s)
            if outline.closed_loop:
                # The number of users is not recorded, so any later phase may be heavier.
                heavier = phase.start_s > due_s[baseline[-1]]
            else:
                heavier = len(self.due(from_s, to_s)) > _HEAVIER * usual + 3 * math.sqrt(abs(usual))
            if from_s < to_s and heavier:
                return from_s
        return math.inf


def _recovered_from(
    since_s: Floats, bad: Mask, usual: float, allowed: float, relapse_s: float = 1.0
) -> int:
    """The index of the first request from which the target is healthy and stays so.

    `since_s` has the requests' times, in order. `usual` is the share that is bad without a fault,
    and a stretch that it explains by chance is not an outage.
    """
    # A step of `relapse_s` that is mostly bad is a relapse, however long the target was healthy
    # before. A short step at the end is merged with the one before it.
    last_s = max(0.0, since_s[-1] - relapse_s / 2)
    step = (np.clip(since_s, 0, last_s) // relapse_s).astype(np.int64)
    total, failed = np.bincount(step), np.bincount(step, weights=bad)
    relapses = np.flatnonzero((failed > total * (1 + allowed) / 2) & (failed >= 3))
    start = int(np.searchsorted(step, relapses[-1])) if len(relapses) else 0
    length = _peak(bad[start:] - allowed)
    return start + length if start or _beyond_chance(bad[:length], usual, allowed) else 0


def _lingers_until(since_s: Floats, bad: Mask, usual: float, allowed: float) -> int:
    """Like `_recovered_from`, but counts steps of about a second and at least 20 requests.

    This ignores a stall, which slows many requests for a moment. It finds lasting slowness, which
    affects fewer requests but shows in most steps.
    """
    steps = max(1, min(len(bad) // _STEP_REQUESTS, max(_MIN_STEPS, round(float(since_s[-1])))))
    step = np.arange(len(bad)) * steps // len(bad)
    total, count = np.bincount(step), np.bincount(step, weights=bad)
    back = _peak(((count > allowed * total) & (count >= 2)) - _STEPS_ALLOWED)
    length = int(np.flatnonzero(bad & (step < back)).max(initial=-1)) + 1
    return length if _beyond_chance(bad[:length], usual, allowed) else 0


def _has_settled(bad: Mask, back: int) -> bool:
    """Whether the good stretch from `back` on is too long to be luck."""
    since = len(bad) - back
    if since >= 3 * back:
        return True
    share = np.count_nonzero(bad[:back]) / (back + 1)
    unexplained = since - np.count_nonzero(bad[back:]) / share
    return bool(-math.log1p(-share) * unexplained >= _MIN_LOG_ODDS)


def _first_clear_s(since_s: Floats, bad: Mask, share_before: float) -> float:
    """The start of the first stretch with no bad request that lasts 1 s and is too long for luck.

    `share_before` is the share of requests that were bad just before the series.
    """
    ends = np.concatenate([np.flatnonzero(bad), [len(bad)]])
    starts = np.concatenate([[0], ends[:-1] + 1])
    share = np.where(starts > 0, np.arange(len(starts)) / np.maximum(starts, 1), share_before or 1)
    at_s = np.concatenate([since_s, since_s[-1:]])
    unlikely = (ends - starts) * np.maximum(share, _MIN_SHARE) >= _MIN_LOG_ODDS
    clear = unlikely & (at_s[ends] - at_s[starts] >= _HOLD_S)
    return float(at_s[starts[clear][0]]) if clear.any() else math.inf


def _beyond_chance(bad: Mask, usual: float, allowed: float) -> bool:
    count = len(bad)
    return bool(bad.sum() > count * allowed + 3 * math.sqrt(count * usual * (1 - usual)))


def _peak(excess: NDArray[np.floating]) -> int:
    return int(np.argmax(np.concatenate([[0.0], np.cumsum(excess)])))
