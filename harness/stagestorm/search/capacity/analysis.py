"""Reads a trial's recording: whether the rate held and, if not, whose limit it met."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from stagestorm.judge.backlog import ceiling_per_s
from stagestorm.judge.expectations import Expectation, Implied, Judged, judge_expectation, stated
from stagestorm.judge.grammar import parse_clause
from stagestorm.judge.implied import MAX_SHARE
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Why
from stagestorm.judge.reasons import broken_by_probes, inconclusive_reasons, parts_down
from stagestorm.judge.routing import fell_back
from stagestorm.judge.scope import Scope, during, scope_of
from stagestorm.judge.summary import Percentiles, Summary
from stagestorm.outcomes import GOOD, Outcome, Verdict
from stagestorm.record.fault_problems import CertificateRejected
from stagestorm.record.problems import Aborted
from stagestorm.record.reader import Recording
from stagestorm.record.tables import Mask
from stagestorm.search.capacity.bottleneck import BUSY_PERCENT, TrialProfile, profile_of
from stagestorm.search.capacity.holds import PARTS, is_narrow, sustained_per_s
from stagestorm.search.capacity.planning import SETTLE, TRIAL
from stagestorm.search.capacity.steps import (
    MINUTE_S,
    Measurement,
    TrialResult,
    TrialSpec,
    unloaded_latency_s,
)
from stagestorm.units import count_of, format_ms, format_number

_MAX_FOR_A_RARE_CASE = 1000
_LATE_MS = 100
# An actor's own work on a request takes tens of microseconds.
_LIGHT_MS = 0.15
_QUEUED_SHARE = 0.4
_FIRST_CUT_OFF_S = 5.0
_GOODPUT = Expectation.of(parse_clause("goodput > 0/s"))


@dataclass(frozen=True)
class TrialAnalysis:
    measurement: Measurement
    reasons: list[str]
    goodput_per_s: float
    full_per_s: float
    latency_ms: Percentiles
    profile: TrialProfile
    folder: str = ""
    """Relative to the search's folder."""


def cut_off(spec: TrialSpec, history: Sequence[Measurement]) -> str | None:
    """An `abort` condition that ends an overloaded trial before its queue grows long."""
    if spec.rate_per_s < 1 or spec.rate_per_s * spec.duration_s < 20:
        return None  # Too few requests for it to be measured, or to take long.
    usual_s = unloaded_latency_s(history)
    slow_s = max((m.latency_s for m in history if m.result is TrialResult.TOO_SHORT), default=0)
    limit_s = max(_FIRST_CUT_OFF_S if usual_s is None else 2 * usual_s, 2 * slow_s)
    return f"p50 > {round((limit_s + spec.duration_s / 3) * 1000)}ms"


def analyse(
    spec: TrialSpec, summary: Summary, recording: Recording, cut: str | None
) -> TrialAnalysis:
    ledger = Ledger(recording)
    trial = ledger.select(during(ledger.outline.window(TRIAL)))
    profile, ceiling = profile_of(trial), _ceiling(ledger, spec.rate_per_s)
    judged = [one for one in summary.expectations if _applies(one, ledger, ceiling)]
    result, reasons = _result(spec, trial, summary, judged, profile, ceiling, cut)
    ceiling = ceiling if result is TrialResult.BROKE else None
    if spec.hold and result is TrialResult.BROKE and (ceiling or _lacks_answers(trial)):
        ceiling = _sustained_in(ledger, ceiling)
        reasons = [*reasons, f"in the end it gave {format_number(ceiling)} full answers a second"]
    measurement = Measurement(
        spec,
        result,
        ceiling,
        _was_wrong(judged, ledger),
        _latency_s(ledger),
        requests_needed=max((_requests_needed(one, trial.count()) for one in judged), default=0),
        full_share=_full_share(_last_minute(trial)),
        narrow=spec.hold and result is TrialResult.HELD and is_narrow([*_parts_met(trial)]),
    )
    latency_ms = summary.windows[TRIAL].latency_ms
    return TrialAnalysis(measurement, reasons, *_answers_per_s(trial), latency_ms, profile)


def _applies(judged: Judged, ledger: Ledger, ceiling: float | None) -> bool:
    """Leaves out bounds on recovery, because a trial's fault lasts to its end."""
    if judged.rule is Implied.KEEPS_UP:
        # Under a fault that flaps, only whole cycles tell whether a backlog grows.
        return ceiling is None and len(ledger.outline.interval_starts_s) < 2
    if judged.rule is Implied.UP_AT_END:
        return judged.verdict is Verdict.FAIL
    return judged.rule is not Implied.RECOVERS


def _was_wrong(judged: Sequence[Judged], ledger: Ledger) -> bool:
    if any(early.probe.outcome is Outcome.WRONG for early in broken_by_probes(ledger, ())):
        return True
    return any(j.is_of_wrong_answers and j.observed for j in judged if j.verdict is Verdict.FAIL)


def _result(
    spec: TrialSpec,
    trial: Selection,
    summary: Summary,
    judged: Sequence[Judged],
    profile: TrialProfile,
    ceiling: float | None,
    cut: str | None,
) -> tuple[TrialResult, list[str]]:
    ledger, manifest = trial.ledger, trial.ledger.recording.manifest
    aborted, wrong = manifest.aborted, _was_wrong(judged, ledger)
    was_cut = isinstance(aborted, Aborted) and aborted.condition == cut
    failed = [one for one in judged if one.verdict is Verdict.FAIL]
    undecided = [one for one in judged if one.verdict is Verdict.INCONCLUSIVE]
    broken = [f"{one.text}: observed {one.shown}" for one in failed]
    broken += map(str, broken_by_probes(ledger, ()))
    broken += [str(aborted)] if aborted and not was_cut else []
    if ceiling is not None:
        broken.append(f"a backlog grew: it keeps pace with {format_number(ceiling)}/s at most")
    behind = any(j.unit == "ms" or j.rule is Implied.KEEPS_UP for j in failed)
    slow = behind or ceiling is not None or was_cut or bool(ledger.timed_out.any())
    harness_limits = list(_harness_limits(ledger, summary, profile, slow))
    if not broken and not aborted:
        harness_limits += [f"{j.text}: {j.note}" for j in undecided if j.why is Why.HARNESS]
    unclear = [str(why) for why in (manifest.cut_short, *inconclusive_reasons(ledger)) if why]
    unclear += [f"{j.text}: {j.note}" for j in undecided if not _requests_needed(j, trial.count())]

    is_rejected = any(isinstance(problem, CertificateRejected) for problem in manifest.problems)
    if manifest.cut_short or is_rejected or (parts_down(ledger) and not wrong):
        return TrialResult.INCONCLUSIVE, unclear
    if harness_limits and not wrong:
        return TrialResult.HARNESS, harness_limits
    if broken:
        return TrialResult.BROKE, broken
    if (latency_s := _latency_s(ledger)) > spec.duration_s / 2 or was_cut:
        return TrialResult.TOO_SHORT, [f"answers took {format_ms(latency_s * 1000)}"]
    if unclear:
        return TrialResult.INCONCLUSIVE, unclear
    if spec.scout or undecided:
        return TrialResult.UNBROKEN, [f"{j.text}: {j.note}" for j in undecided if not spec.scout]
    return TrialResult.HELD, []


def _ceiling(ledger: Ledger, offered_per_s: float) -> float | None:
    """A request counts from when it left the harness, so that send lag is not a backlog."""
    outline = ledger.outline
    sent = (ledger.due_s >= outline.window(SETTLE).start_s) & ~ledger.ended_in([Outcome.UNSENT])
    sent_s = ledger.due_s + np.nan_to_num(ledger.own_delay_ms) / 1000
    # A fault is lifted when the load ends, and the queue then drains faster than it would have.
    until_s = outline.duration_s if outline.faults else math.inf
    starts_s = outline.interval_starts_s
    cycle_s = starts_s[1] - starts_s[0] if len(starts_s) > 1 else 0.0
    ended_s, finished = ledger.ended_s[sent], ~ledger.timed_out[sent]
    return ceiling_per_s(sent_s[sent], ended_s, finished, offered_per_s, until_s, cycle_s)


def _latency_s(ledger: Ledger) -> float:
    """Under a fault the slowest counts: it may have been answered only as the fault was lifted."""
    since_s = ledger.outline.window(SETTLE if ledger.outline.faults else TRIAL).start_s
    answers_ms = ledger.latency_ms[ledger.answered & (ledger.due_s >= since_s)]
    percent = 100 if ledger.outline.faults else 95
    return float(np.percentile(answers_ms, percent)) / 1000 if len(answers_ms) else 0.0


def _requests_needed(judged: Judged, requests: int) -> int:
    """How many requests a trial needs to judge this bound. Zero if more would not help."""
    if judged.why is Why.TOO_FEW:
        spare = 1.0 if judged.samples == requests else 1.2
        return math.ceil(spare * judged.samples_needed * requests / max(1, judged.samples)) + 1
    rare = judged.why in (Why.NO_REQUESTS, Why.STAGE_NEVER_RAN) and requests < _MAX_FOR_A_RARE_CASE
    return 4 * requests if rare else 0


def _harness_limits(
    ledger: Ledger, summary: Summary, profile: TrialProfile, slow: bool
) -> Iterator[str]:
    """Signs that the harness met its own limit. A busy process matters only in a slow trial."""
    unsent = summary.outcomes[Outcome.UNSENT]
    if unsent and not ledger.recording.manifest.aborted:
        yield f"the harness did not send {count_of(unsent, 'request')}"
    late_ms = summary.own_delay_ms.p95 or 0
    if late_ms > max(_LATE_MS, 0.1 * (summary.latency_ms.p95 or 0)):
        yield f"the harness's own delay was {format_ms(late_ms)} at P95"
    if not slow:
        return
    little_work = _does_little_work(ledger, profile)
    own_roles = ("generator", "proxy", *(["actor"] if ledger.outline.remote or little_work else []))
    for cpu in profile.cpu:
        if cpu.role in own_roles and cpu.percent >= BUSY_PERCENT:
            yield f"the harness's work kept {cpu.process} at {cpu.percent:.0f}% of a core"
    # On a machine that is full, no one process gets enough of a core to look busy.
    if little_work and profile.queue_ms > _QUEUED_SHARE * profile.latency_ms:
        yield (
            f"requests waited {format_ms(profile.queue_ms)} for actors, "
            "in which the target does hardly more work than the harness"
        )


def _does_little_work(ledger: Ledger, profile: TrialProfile) -> bool:
    """Whether a request holds an actor so briefly that much of that time is the harness's."""
    actors = max(1, sum(cpu.role == "actor" for cpu in profile.cpu))
    duration_s = ledger.outline.duration_s
    each_per_s = np.count_nonzero(ledger.ended_s <= duration_s) / duration_s / actors
    service_ms = ledger.column("service_ms")[ledger.answered]
    instant = len(service_ms) > 0 and float(np.median(service_ms)) < _LIGHT_MS
    return instant or bool(each_per_s > 1000 / _LIGHT_MS)


def _is_full(ledger: Ledger) -> Mask:
    """A full answer is a good one that did not come from a fallback."""
    return ledger.ended_in(GOOD) & ~ledger.once(fell_back)


def _full_share(requests: Selection) -> float:
    counted = requests.where(~requests.ledger.harness_failed)
    return counted.share(counted.ledger.once(_is_full)) if counted.count() else 1.0


def _lacks_answers(requests: Selection) -> bool:
    return _full_share(requests) <= 1 - MAX_SHARE


def _answers_per_s(trial: Selection) -> tuple[float, float]:
    """The trial's goodput, and its rate of full answers."""
    ledger, goodput_per_s = trial.ledger, judge_expectation(_GOODPUT, trial).observed or 0.0
    share = trial.count(ledger.once(_is_full)) / max(1, trial.count(ledger.ended_in(GOOD)))
    return goodput_per_s, goodput_per_s * share


def _last_minute(trial: Selection) -> Selection:
    return trial.where(trial.ledger.due_s >= _load_ended_s(trial.ledger) - MINUTE_S)


def _sustained_in(ledger: Ledger, ceiling_per_s: float | None) -> float:
    sent = (ledger.due_s >= ledger.outline.window(SETTLE).start_s) & ~ledger.harness_failed
    due_s, ended_s, full = (ledger.due_s[sent], ledger.ended_s[sent], ledger.once(_is_full)[sent])
    return sustained_per_s(due_s, ended_s, full, _load_ended_s(ledger), ceiling_per_s)


def _parts_met(trial: Selection) -> Iterator[bool]:
    """For each part of a trial that held, whether it met every bound on a tail or a share."""
    ledger, outline = trial.ledger, trial.ledger.outline
    tails = [expectation for expectation in stated(outline) if expectation.samples_needed]
    may_lack = _lacks_answers(trial)
    for start_s, end_s in pairwise(np.linspace(trial.scope.start_s, trial.scope.end_s, PARTS + 1)):
        scopes = (replace(scope_of(e.clause, outline), start_s=start_s, end_s=end_s) for e in tails)
        judged = map(judge_expectation, tails, map(ledger.select, scopes))
        answered = may_lack or not _lacks_answers(ledger.select(Scope(start_s, end_s)))
        yield answered and all(one.verdict is not Verdict.FAIL for one in judged)


def _load_ended_s(ledger: Ledger) -> float:
    return min(ledger.outline.duration_s, ledger.load_stopped_s)
