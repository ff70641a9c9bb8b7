"""From a trial's recording to what it showed: whether the rate held, and if not, whose limit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stagestorm.judge.backlog import ceiling_per_s
from stagestorm.judge.expectations import Implied, Judged
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Why
from stagestorm.judge.reasons import broken_by_probes, inconclusive_reasons, parts_down
from stagestorm.judge.scope import during
from stagestorm.judge.summary import Percentiles, Summary
from stagestorm.outcomes import Outcome, Verdict
from stagestorm.record.fault_problems import CertificateRejected
from stagestorm.record.problems import Aborted
from stagestorm.record.reader import Recording
from stagestorm.search.capacity.answers import (
    answers_per_s,
    full_share,
    lacks_answers,
    last_minute,
    parts_met,
    sustained_in,
)
from stagestorm.search.capacity.holds import is_narrow
from stagestorm.search.capacity.steps import Reading, Result, Step, unloaded_latency_s
from stagestorm.search.capacity.strain import Strain, strain_of
from stagestorm.search.capacity.terms import SETTLE, TRIAL
from stagestorm.units import count_of, format_ms, format_number

_MAX_FOR_A_RARE_CASE = 1000
_LATE_MS = 100
_BUSY_PERCENT = 85
# An actor's own work on a request takes tens of microseconds.
_LIGHT_MS = 0.15
_QUEUED_SHARE = 0.4
_FIRST_CUT_OFF_S = 5.0


@dataclass(frozen=True)
class Observed:
    reading: Reading
    reasons: list[str]
    goodput_per_s: float
    full_per_s: float
    latency_ms: Percentiles
    strain: Strain


def cut_off(step: Step, readings: Sequence[Reading]) -> str | None:
    """An `abort` condition that spares an overloaded trial the wait for its queue to drain."""
    if step.rate_per_s < 1 or step.rate_per_s * step.duration_s < 20:
        return None  # Too few requests for it to be measured, or to take long.
    usual_s = unloaded_latency_s(readings)
    slow_s = max((r.latency_s for r in readings if r.result is Result.TOO_SHORT), default=0)
    limit_s = max(_FIRST_CUT_OFF_S if usual_s is None else 2 * usual_s, 2 * slow_s)
    return f"p50 > {round((limit_s + step.duration_s / 3) * 1000)}ms"


def observe(step: Step, summary: Summary, recording: Recording, cut: str | None) -> Observed:
    ledger = Ledger(recording)
    trial = ledger.select(during(ledger.outline.window(TRIAL)))
    strain, ceiling = strain_of(trial), _ceiling(ledger, step.rate_per_s)
    judged = [one for one in summary.expectations if _applies(one, ledger, ceiling)]
    result, reasons = _result(step, trial, summary, judged, strain, ceiling, cut)
    ceiling = ceiling if result is Result.BROKE else None
    if step.hold and result is Result.BROKE and (ceiling or lacks_answers(trial)):
        ceiling = sustained_in(ledger, ceiling)
        reasons = [*reasons, f"in the end it gave {format_number(ceiling)} full answers a second"]
    reading = Reading(
        step,
        result,
        ceiling,
        _was_wrong(judged, ledger),
        _latency_s(ledger),
        requests_needed=max((_requests_needed(one, trial.count()) for one in judged), default=0),
        full_share=full_share(last_minute(trial)),
        narrow=step.hold and result is Result.HELD and is_narrow([*parts_met(trial)]),
    )
    latency_ms = summary.windows[TRIAL].latency_ms
    return Observed(reading, reasons, *answers_per_s(trial), latency_ms, strain)


def _applies(judged: Judged, ledger: Ledger, ceiling: float | None) -> bool:
    """A trial's fault lasts to its end, so there is nothing to recover from."""
    if judged.rule is Implied.KEEPS_UP:
        # Under a fault that flaps, only whole cycles tell whether a backlog grows.
        return ceiling is None and len(ledger.outline.spell_starts_s) < 2
    if judged.rule is Implied.UP_AT_END:
        return judged.verdict is Verdict.FAIL
    return judged.rule is not Implied.RECOVERS


def _was_wrong(judged: Sequence[Judged], ledger: Ledger) -> bool:
    if any(early.probe.outcome is Outcome.WRONG for early in broken_by_probes(ledger, ())):
        return True
    return any(j.is_of_wrong_answers and j.observed for j in judged if j.verdict is Verdict.FAIL)


def _result(
    step: Step,
    trial: Selection,
    summary: Summary,
    judged: Sequence[Judged],
    strain: Strain,
    ceiling: float | None,
    cut: str | None,
) -> tuple[Result, list[str]]:
    ledger, manifest = trial.ledger, trial.ledger.recording.manifest
    aborted, wrong = manifest.aborted, _was_wrong(judged, ledger)
    was_cut = isinstance(aborted, Aborted) and aborted.condition == cut
    failed = [one for one in judged if one.verdict is Verdict.FAIL]
    unsure = [one for one in judged if one.verdict is Verdict.INCONCLUSIVE]
    broken = [f"{one.text}: observed {one.shown}" for one in failed]
    broken += map(str, broken_by_probes(ledger, ()))
    broken += [str(aborted)] if aborted and not was_cut else []
    if ceiling is not None:
        broken.append(f"a backlog grew: it keeps pace with {format_number(ceiling)}/s at most")
    behind = ceiling is not None or any(
        j.unit == "ms" or j.rule is Implied.KEEPS_UP for j in failed
    )
    ours = [
        *_overwhelmed(ledger, summary, strain, behind or was_cut or bool(ledger.timed_out.any()))
    ]
    if not broken and not aborted:
        ours += [f"{j.text}: {j.note}" for j in unsure if j.why is Why.HARNESS]
    doubted = [
        str(reason) for reason in (manifest.cut_short, *inconclusive_reasons(ledger)) if reason
    ]
    doubted += [f"{j.text}: {j.note}" for j in unsure if not _requests_needed(j, trial.count())]

    is_rejected = any(isinstance(problem, CertificateRejected) for problem in manifest.problems)
    if manifest.cut_short or is_rejected or (parts_down(ledger) and not wrong):
        return Result.INCONCLUSIVE, doubted
    if ours and not wrong:
        return Result.HARNESS, ours
    if broken:
        return Result.BROKE, broken
    if (latency_s := _latency_s(ledger)) > step.duration_s / 2 or was_cut:
        return Result.TOO_SHORT, [f"answers took {format_ms(latency_s * 1000)}"]
    if doubted:
        return Result.INCONCLUSIVE, doubted
    if step.scout or unsure:
        return Result.UNBROKEN, [f"{j.text}: {j.note}" for j in unsure if not step.scout]
    return Result.HELD, []


def _ceiling(ledger: Ledger, offered_per_s: float) -> float | None:
    """A request counts from when the harness had done with it, so its lag is no backlog."""
    outline = ledger.outline
    sent = (ledger.due_s >= outline.window(SETTLE).start_s) & ~ledger.ended_in([Outcome.UNSENT])
    sent_s = ledger.due_s + np.nan_to_num(ledger.own_delay_ms) / 1000
    # A fault is lifted when the load ends, and the queue then drains faster than it would have.
    until_s = outline.duration_s if outline.faults else math.inf
    starts_s = outline.spell_starts_s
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
    """How many a trial takes to judge it. Zero if more would not help."""
    if judged.why is Why.TOO_FEW:
        spare = 1.0 if judged.samples == requests else 1.2
        return math.ceil(spare * judged.samples_needed * requests / max(1, judged.samples)) + 1
    rare = judged.why in (Why.NO_REQUESTS, Why.STAGE_NEVER_RAN) and requests < _MAX_FOR_A_RARE_CASE
    return 4 * requests if rare else 0


def _overwhelmed(ledger: Ledger, summary: Summary, strain: Strain, slow: bool) -> Iterator[str]:
    """Signs that the harness met its own limit. A busy process matters only in a slow trial."""
    unsent = summary.outcomes[Outcome.UNSENT]
    if unsent and not ledger.recording.manifest.aborted:
        yield f"the harness did not send {count_of(unsent, 'request')}"
    late_ms = summary.own_delay_ms.p95 or 0
    if late_ms > max(_LATE_MS, 0.1 * (summary.latency_ms.p95 or 0)):
        yield f"the harness's own delay was {format_ms(late_ms)} at P95"
    if not slow:
        return
    light = _is_light(ledger, strain)
    own_roles = ("generator", "proxy", *(["actor"] if ledger.outline.remote or light else []))
    for cpu in strain.cpu:
        if cpu.role in own_roles and cpu.percent >= _BUSY_PERCENT:
            yield f"the harness's work kept {cpu.process} at {cpu.percent:.0f}% of a core"
    # On a machine that is full, no one process gets enough of a core to look busy.
    if light and strain.queue_ms > _QUEUED_SHARE * strain.latency_ms:
        yield (
            f"requests waited {format_ms(strain.queue_ms)} for actors, "
            "in which the target does hardly more work than the harness"
        )


def _is_light(ledger: Ledger, strain: Strain) -> bool:
    """Whether a request holds an actor so briefly that much of that time is the harness's."""
    actors = max(1, sum(cpu.role == "actor" for cpu in strain.cpu))
    duration_s = ledger.outline.duration_s
    each_per_s = np.count_nonzero(ledger.ended_s <= duration_s) / duration_s / actors
    service_ms = ledger.column("service_ms")[ledger.answered]
    instant = len(service_ms) > 0 and float(np.median(service_ms)) < _LIGHT_MS
    return instant or bool(each_per_s > 1000 / _LIGHT_MS)
