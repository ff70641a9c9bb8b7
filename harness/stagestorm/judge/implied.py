"""The expectations that every plan has without stating them.

A stated bound replaces an implied one only for the requests that it covers. Otherwise
`wrong < 10 during outage` would let any number of wrong answers pass outside the outage.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np

from stagestorm.judge.backlog import ceiling_per_s
from stagestorm.judge.expectations import (
    Expectation,
    Implied,
    Judged,
    judge_expectation,
    stated_in,
    unless_overrun,
)
from stagestorm.judge.fault_timing import harmful_intervals, overrun
from stagestorm.judge.grammar import OF_FALLBACKS, Clause, parse_clause
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Note, Unmeasured, Why
from stagestorm.judge.metrics import METRICS, SHARE, Metric
from stagestorm.judge.recovery import DEFAULT_PATIENCE_S, recoveries_by_end
from stagestorm.judge.routing import fell_back, misrouted
from stagestorm.judge.scope import (
    OF_WRONG_ANSWERS,
    Scope,
    during,
    harmful_faults,
    harmful_spans,
    judged_run,
    scope_of,
)
from stagestorm.outcomes import Outcome, Verdict
from stagestorm.record.manifest import Window
from stagestorm.record.tables import Floats, Mask

MAX_SHARE = 0.01
"""The share of errors, or of fallbacks, that is allowed when no fault explains them."""

_MIN_IN_STRETCH = 3
_ELSEWHERE = ", outside the plan's own bounds"
_WORST_LAST = [Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.FAIL]
# The end of a run is its last second or 10 requests. The target is down if this share fail.
_LAST_S, _LAST_REQUESTS, _DOWN = 1.0, 10, 2 / 3
_MIN_REQUESTS = 12
# A load that varies by less than this share is level.
_LEVEL = 0.1
# A smaller rise in latency is a hiccup, or a queue that comes and goes.
_SLOWER, _SLOWER_SLACK_S = 1.5, 0.25
_NOT_FALLING = 0.8


def judge_implied(ledger: Ledger) -> Iterator[Judged]:
    quiet = Selection(ledger, judged_run(ledger.outline), ledger.once(quiet_requests))
    yield from _no_wrong(ledger)
    yield from _few_errors(quiet)
    yield from _few_fallbacks(quiet)
    yield from _recovers(ledger)
    yield from _up_at_end(quiet)
    yield from _never_stuck(quiet)
    yield from _keeps_up(ledger)


def own_bounds(bounds: Sequence[Expectation], *metrics: str) -> list[Expectation]:
    return [expectation for expectation in bounds if expectation.clause.metric.lower() in metrics]


def _limits(ledger: Ledger, *metrics: str) -> list[Expectation]:
    """The bounds that set a limit. `degraded > 0` requires some fallbacks, and sets no limit."""
    return [
        e
        for e in own_bounds(ledger.once(stated_in), *metrics)
        if not e.clause.op.startswith(">") or (e.metric.unit is SHARE and e.bound >= MAX_SHARE)
    ]


def covered_by(ledger: Ledger, own: Sequence[Expectation], with_warmup: bool = False) -> Mask:
    """The requests that the bounds apply to. `with_warmup` adds the warm-up to windowless ones."""
    covered = np.zeros(len(ledger.due_s), dtype=bool)
    for clause in (expectation.clause for expectation in own):
        scope = scope_of(clause, ledger.outline)
        if with_warmup and clause.window is None:
            scope = replace(scope, start_s=0.0)
        covered |= ledger.select(scope).mask
    return covered


def quiet_requests(ledger: Ledger) -> Mask:
    """The requests due after the warm-up, while no fault is active or being recovered from.

    Recovery ends when the target is first healthy again, so a relapse is not excused. If the plan
    bounds `recovery`, it lasts as long as the time that the bound is judged on.
    """
    judged = ledger.after_warmup.mask
    recovered = recoveries_by_end(ledger, best_case=True)
    bounded = {e.clause.window for e in ledger.once(stated_in) if e.metric.after_fault}
    starts_s, ends_s = [], []
    for fault in harmful_faults(ledger.outline):
        for start_s, end_s in fault.intervals:
            recovery = recovered[end_s]
            took_s = min(recovery.first_healthy_s, recovery.watched_s)
            if fault.name in bounded and recovery.recovered:
                took_s = max(took_s, recovery.at_least_s + 1e-3)
            starts_s.append(start_s)
            ends_s.append(end_s + took_s - 1e-9)
    for interval in harmful_intervals(ledger):
        starts_s.append(interval.start_s)
        ends_s.append(max(interval.start_s, interval.real_end_s - 1e-9))
    if not starts_s:
        return judged
    begun, over = (np.sort(s).searchsorted(ledger.due_s, "right") for s in (starts_s, ends_s))
    quiet: Mask = judged & (begun <= over) & ~ledger.once(overrun)
    return quiet


def caught_in_flight(ledger: Ledger) -> Mask:
    """The requests that were in flight when a fault started, whose failures it excuses.

    A request that had by then taken far longer than any answer was already hanging, and is left
    out.
    """
    if not (spans := harmful_spans(ledger.outline)):
        return np.zeros_like(ledger.answered)
    starts_s = [*sorted(start_s for start_s, _ in spans), math.inf]
    next_s = np.take(starts_s, np.searchsorted(starts_s, ledger.due_s, "right"))
    ended: Mask = (ledger.ended_s < next_s) | np.isinf(next_s)
    answers_ms = ledger.latency_ms[ledger.once(quiet_requests) & ended & ledger.answered]
    overdue_s = 2 * float(answers_ms.max()) / 1000 + 0.1 if len(answers_ms) else math.inf
    overdue: Mask = ledger.due_s + overdue_s < next_s
    return ~overdue & ~ledger.harness_failed & ~ended


def _no_wrong(ledger: Ledger) -> Iterator[Judged]:
    """No answer is wrong. A bound on `route_accuracy` takes over for the misrouted ones."""
    bounds = ledger.once(stated_in)
    allowed = covered_by(ledger, own_bounds(bounds, *OF_WRONG_ANSWERS))
    if routing := own_bounds(bounds, "route_accuracy"):
        allowed |= covered_by(ledger, routing, with_warmup=True) & misrouted(ledger)
    expectation = replace(Expectation.of(parse_clause("wrong == 0")), rule=Implied.NO_WRONG)
    yield from _judge(expectation, ledger.everything, allowed)


def _few_errors(quiet: Selection) -> Iterator[Judged]:
    ledger = quiet.ledger
    allowed = covered_by(ledger, _limits(ledger, "error_rate"))
    metric = _share_of("error_rate", ledger.failed)

    def judged(rule: Implied, when: str, requests: Selection) -> Iterator[Judged]:
        return _judge(_rare(rule, f"error_rate < 1%{when}", metric), requests, allowed)

    if not (faults := harmful_faults(ledger.outline)):
        yield from judged(Implied.FEW_ERRORS, "", quiet)
        return
    early = ledger.due_s < faults[0].start_s
    yield from judged(Implied.FEW_ERRORS, " before the first fault", quiet.where(early))
    if quiet.count(~early):
        yield from judged(Implied.FEW_ERRORS_AFTER_FAULTS, " once recovered", quiet.where(~early))


def _few_fallbacks(quiet: Selection) -> Iterator[Judged]:
    """Fallbacks are rare. Errors count too, or a target could pass by failing instead."""
    ledger = quiet.ledger
    if not (used := ledger.once(fell_back)).any():
        return
    allowed = covered_by(ledger, _limits(ledger, *OF_FALLBACKS))
    excused = ledger.once(caught_in_flight)
    if not quiet.count(used & ~allowed & ~excused):
        return
    failed = ledger.failed & ~covered_by(ledger, _limits(ledger, "error_rate"))
    both = quiet.count(failed & ~used & ~allowed & ~excused)
    text = "fallback_rate + error_rate < 1%" if both else "fallback_rate < 1%"
    text += " with no fault" if harmful_faults(ledger.outline) else ""
    metric = _share_of("fallback_rate", used | failed)
    yield from _judge(_rare(Implied.FEW_FALLBACKS, text, metric), quiet, allowed)


def _rare(rule: Implied, text: str, metric: Metric) -> Expectation:
    return Expectation(Clause(text, metric.name, "<", "1%"), metric, MAX_SHARE, rule=rule)


def _judge(expectation: Expectation, requests: Selection, allowed: Mask) -> Iterator[Judged]:
    """Judges the requests that no stated bound covers. Yields nothing if all are `allowed`."""
    if requests.count(allowed):
        requests = requests.where(~allowed)
        clause = replace(expectation.clause, text=expectation.clause.text + _ELSEWHERE)
        expectation = replace(expectation, clause=clause)
    if requests.count() or not allowed.any():
        yield judge_expectation(expectation, requests)


def _share_of(name: str, bad: Mask) -> Metric:
    """The share of `bad` requests, not counting those that a fault caught in flight."""

    def measure(requests: Selection) -> Measure:
        excused = requests.ledger.once(caught_in_flight)
        if not requests.count(~excused):
            raise Unmeasured(Why.ALL_IN_FLIGHT)
        unknown, counted = requests.ledger.harness_failed, bad & ~excused
        sure, total = requests.count(counted & ~unknown), requests.count()
        whole = Measure(requests.count(counted), sure, sure + requests.count(unknown), total)
        if sure < MAX_SHARE * total and (worst := _worst_stretch(requests, counted & ~unknown)):
            return worst
        return whole.divided_by(total)

    return Metric(name, SHARE, measure, handles_harness_down=True)


def _worst_stretch(requests: Selection, bad: Mask) -> Measure | None:
    """The worst phase or gap between faults that is over the bound by three standard errors.

    Over the whole run, a busy phase would hide a quiet one in which every request failed.
    """
    if not requests.count(bad):
        return None
    ledger, outline = requests.ledger, requests.ledger.outline
    edges_s = np.unique([*(p.start_s for p in outline.phases), *outline.interval_starts_s])
    due_s, bad = ledger.due_s[requests.mask], bad[requests.mask]
    stretch = edges_s.searchsorted(due_s, "right")
    total, seen = np.bincount(stretch), np.bincount(stretch, weights=bad)
    usual = MAX_SHARE * total
    clear = (seen > usual + 3 * np.sqrt(usual)) & (seen >= _MIN_IN_STRETCH)
    if not clear.any():
        return None
    worst = int(np.argmax(clear * seen / np.maximum(total, 1)))
    share, own_s = float(seen[worst] / total[worst]), due_s[stretch == worst]
    note = Note(Why.WORST_STRETCH, from_s=float(own_s.min()), to_s=float(own_s.max()))
    return Measure.exact(share, int(total[worst]), note=note)


def _recovers(ledger: Ledger) -> Iterator[Judged]:
    """The target recovers after each fault, or after the next if that comes too soon to tell."""
    bounds = ledger.once(stated_in)
    bounded = {e.clause.window for e in bounds if e.metric.after_fault and not e.clause.qualifiers}
    best, worst = recoveries_by_end(ledger, best_case=True), recoveries_by_end(ledger)
    spans = harmful_spans(ledger.outline)
    seen_s = [s for _, s in spans if best[s].at_least_s or best[s].ended_healthy]
    last_s = max(seen_s, default=math.inf)
    # A gap between faults is too short to tell if some recovery was seen to take as long.
    took_s = (worst[s].at_least_s + 1 for s in seen_s if worst[s].ended_healthy)
    patience_s = max([DEFAULT_PATIENCE_S, *took_s])
    for fault in harmful_faults(ledger.outline):
        text = f"recovery after {fault.name}"
        clause = Clause(text, "recovery", "<", "", relation="after", window=fault.name)
        expectation = Expectation(clause, METRICS["recovery"], math.inf, rule=Implied.RECOVERS)
        # A stated bound applies only to the fault's last interval.
        ends_s = [end_s for _, end_s in fault.intervals][: -1 if fault.name in bounded else None]
        found = [
            _recovery_after(ledger, expectation, s, s == last_s)
            for s in ends_s
            if s == last_s or worst[s].ended_healthy or worst[s].at_least_s >= patience_s
        ]
        if found:
            yield max(found, key=lambda j: (_WORST_LAST.index(j.verdict), j.observed))


def _recovery_after(
    ledger: Ledger, expectation: Expectation, end_s: float, is_last: bool
) -> Judged:
    best, worst = recoveries_by_end(ledger, best_case=True)[end_s], recoveries_by_end(ledger)[end_s]
    took_s = worst.at_least_s
    if worst.ended_healthy:
        return Judged.of(expectation, Verdict.PASS, Measure.exact(took_s), None)
    verdict = Verdict.INCONCLUSIVE
    why = Why.HARNESS if best.ended_healthy else Why.RECOVERY_TOO_SOON
    if best.never():
        verdict, why = (Verdict.FAIL, Why.NOT_RECOVERED) if is_last else (verdict, Why.NEXT_CAME)
    measure = Measure(took_s, best.at_least_s, math.inf, at_least=True)
    note = Note(why, watched_s=worst.watched_s)
    if best.excuse and best.watched_s >= DEFAULT_PATIENCE_S:
        note = best.excuse
    watched = ledger.select(Scope(end_s, end_s + worst.watched_s))
    return unless_overrun(Judged.of(expectation, verdict, measure, note), watched)


def _up_at_end(quiet: Selection) -> Iterator[Judged]:
    """The target is up at the end. A late outage is too few requests to show in `error_rate`.

    It is down if most of the last requests fail. A bound may allow that, but never all of them.

    If a fault lasts to the end, no recovery can be seen. Then errors in the second half of its last
    phase must be rare, or bounded by the plan.
    """
    ledger, outline = quiet.ledger, quiet.ledger.outline
    counted = ~ledger.harness_failed & ~ledger.ended_in([Outcome.BLOCKED])
    due_s = np.sort(ledger.due_s[counted], kind="stable")
    if not len(due_s) or math.isfinite(ledger.load_stopped_s):
        return
    failed, own = ledger.failed, _limits(ledger, "error_rate")
    from_s = max(0.0, float(min(due_s[-1] - _LAST_S, due_s[-_LAST_REQUESTS:][0])))
    last = ledger.select(Scope(from_s, math.inf)).where(counted)
    unmet = last.where(~covered_by(ledger, [e for e in own if _holds_in(last, e)]))
    down = last.count(failed) == last.count() or unmet.count(failed) >= _DOWN * last.count()
    note = Note(Why.FAILING_AT_END, from_s=from_s)
    spans = harmful_spans(outline)
    if on_since_s := [start_s for start_s, end_s in spans if start_s <= due_s[-1] < end_s]:
        note = Note(Why.DOWN_AT_END)
        if not down:
            from_s = (max([outline.phases[-1].start_s, *on_since_s]) + due_s[-1]) / 2
            last = ledger.select(Scope(from_s, math.inf)).where(counted & ~covered_by(ledger, own))
            down = last.count(failed) >= max(1, MAX_SHARE * last.count())
    if down:
        verdict = Verdict.INCONCLUSIVE if last.count(~quiet.mask) else Verdict.FAIL
        text = "error_rate at the end of the run"
        yield _error_rate_of(Implied.UP_AT_END, text, verdict, last, note)


def _never_stuck(quiet: Selection) -> Iterator[Judged]:
    """In a closed loop, users that hang send nothing, so a long outage is only a few timeouts."""
    ledger = quiet.ledger
    if not ledger.outline.closed_loop or not quiet.count(ledger.timed_out):
        return
    to_the_end = ledger.ended_s >= ledger.outline.duration_s
    allowed = covered_by(ledger, _limits(ledger, "error_rate")) & ~to_the_end
    excused = ledger.harness_failed | allowed | ledger.once(caught_in_flight)
    hung = quiet.mask & ledger.timed_out & ~excused
    answered_s = np.sort(ledger.due_s[ledger.answered])
    from_s = ledger.due_s[hung]
    to_s = np.minimum(ledger.ended_s[hung], ledger.outline.duration_s)
    alone = answered_s.searchsorted(from_s, "right") == answered_s.searchsorted(to_s)
    if len(stuck := np.flatnonzero(alone & (to_s - from_s >= _LAST_S))):
        scope = Scope(float(from_s[stuck[0]]), float(to_s[stuck[0]]))
        note = Note(Why.USERS_STUCK, from_s=scope.start_s, to_s=scope.end_s)
        text = "error_rate while the users waited"
        yield _error_rate_of(Implied.NEVER_STUCK, text, Verdict.FAIL, ledger.select(scope), note)


def _holds_in(last: Selection, bound: Expectation) -> bool:
    covered = last.where(covered_by(last.ledger, [bound]))
    return bound.clause.holds(covered.share(last.ledger.failed), bound.bound)


def _error_rate_of(
    rule: Implied, text: str, verdict: Verdict, requests: Selection, note: Note
) -> Judged:
    measure = Measure.exact(requests.share(requests.ledger.failed), requests.count())
    return Judged.of(_rare(rule, text, METRICS["error_rate"]), verdict, measure, note)


def _keeps_up(ledger: Ledger) -> Iterator[Judged]:
    """No backlog is still growing at the end of a phase of level load.

    Only a minimum on throughput replaces this. A bound on latency does not, because a longer phase
    would break it.
    """
    if ledger.outline.closed_loop:
        return
    own = [e for e in ledger.once(stated_in) if e.is_throughput and not e.clause.op.startswith("<")]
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
    spans = harmful_spans(ledger.outline)
    inner_s = {at_s for span in spans for at_s in span if phase.start_s < at_s < phase.end_s}
    for to_s, from_s in pairwise([phase.end_s, *sorted(inner_s, reverse=True), phase.start_s]):
        ends_s = [end_s for start_s, end_s in spans if start_s <= from_s < end_s]
        if all(end_s >= ledger.outline.duration_s for end_s in ends_s):
            yield Scope(from_s, to_s)
        if not ends_s:
            return


def _is_level(requests: Selection) -> bool:
    """Whether the load is level. It is judged by the arrivals, so that it works for a trace too."""
    scope, due_s = requests.scope, requests.ledger.due_s[requests.mask]

    def is_even(parts: int, standard_errors: float) -> bool:
        counts, _ = np.histogram(due_s, parts, (scope.start_s, scope.end_s))
        mean = len(due_s) / parts
        return bool(np.abs(counts - mean).max() <= _LEVEL * mean + standard_errors * mean**0.5)

    return is_even(2, 2.5) and is_even(4, 4.0)


def _if_growing(window: Window, phase: Selection, stretch: Selection) -> Judged | None:
    """Each request is timed from when the harness sent it, so that send lag is not a backlog."""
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
    measure = Measure.exact(pace_per_s, stretch.count())
    expectation = Expectation(clause, METRICS["qps"], offered_per_s, rule=Implied.KEEPS_UP)
    return unless_overrun(Judged.of(expectation, verdict, measure, note), stretch)


def _disturbed_s(requests: Selection, offered_per_s: float) -> float:
    """When the next fault or heavier phase starts, which may slow the requests still in flight."""
    ledger, end_s = requests.ledger, requests.scope.end_s
    for phase in ledger.outline.phases:
        if phase.start_s == end_s and (
            ledger.select(during(phase)).count() > (1 + _LEVEL) * offered_per_s * phase.duration_s
        ):
            return end_s
    return min((s for s in ledger.outline.interval_starts_s if s >= end_s), default=math.inf)


def _still_rising(latency_s: Floats, in_stretch: Mask) -> bool:
    """True if latency ends far above its early level, rose into the last third, and is not falling.

    This is tested on the median, and on the maximum, which shows a queue on a rare route.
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
