"""From a trial's recording to what the search needs to know of it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stagestorm.judge.breakers import open_intervals
from stagestorm.judge.expectations import Implied
from stagestorm.judge.grammar import OF_FALLBACKS, parse_clause
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.measure import Why
from stagestorm.judge.reasons import NoAnswers, inconclusive_reasons
from stagestorm.judge.recovery import recoveries
from stagestorm.judge.scope import Floats, Mask, Scope, during, judged_run
from stagestorm.judge.summary import Summary
from stagestorm.outcomes import FAILED, Outcome, Verdict
from stagestorm.plan.model import Plan
from stagestorm.record.fault_problems import Untested
from stagestorm.record.manifest import Window
from stagestorm.record.reader import Recording
from stagestorm.search.explore.model import RECOVERY, WRONG, Fault, Lingering, Observation
from stagestorm.search.explore.places import survey
from stagestorm.search.explore.symptoms import (
    broken,
    headroom_s,
    symptoms_before_load,
    symptoms_of,
    wrong_answers,
)
from stagestorm.units import format_share

_MAX_TROUBLE = 0.05
_SLOWER, _SLOWER_SLACK_MS = 1.5, 25.0
_COLD, _COLD_SLACK_MS = 3.0, 50.0
_MORE_FALLBACKS = 0.2
_REPLACED_BY = {
    **dict.fromkeys(OF_FALLBACKS, Implied.FEW_FALLBACKS),
    "error_rate": Implied.FEW_ERRORS_AFTER_FAULTS,
}


def observe(
    recording: Recording,
    summary: Summary,
    faults: Sequence[Fault],
    plan: Plan,
    healthy: Observation | None = None,
    recovery_s: float | None = None,
) -> Observation:
    """`faults` are in the order of the trial's plan, and `plan` is the user's own."""
    ledger = Ledger(recording)
    outline = ledger.outline
    windows = [window for window in outline.windows if window.kind == "fault"]
    everything = ledger.select(judged_run(outline))
    requests = ledger.select(during(windows[0])) if windows else everything
    surveyed = survey(requests, plan)
    headroom = healthy.headroom_s if healthy else None
    summary = _less_what_the_plan_allows(summary, plan)
    symptoms, aside = symptoms_of(ledger, summary, faults, surveyed, headroom)
    before_load = symptoms_before_load(ledger)
    if not windows:
        symptoms += [early for early in before_load if all(s.name != early.name for s in symptoms)]
    doubted = list(inconclusive_reasons(ledger))
    if not windows and symptoms:
        # A target that answers nothing has failed. That is not the harness's trouble.
        doubted = [doubt for doubt in doubted if not isinstance(doubt, NoAnswers)]
    untested = {doubt.fault for doubt in doubted if isinstance(doubt, Untested)}
    unmet = [f for f, window in zip(faults, windows, strict=True) if window.name in untested]
    troubles = [str(doubt) for doubt in doubted if not isinstance(doubt, Untested)]
    if (share := everything.count(ledger.trouble) / max(1, everything.count())) > _MAX_TROUBLE:
        troubles.append(f"The harness itself failed {format_share(share)} of the requests.")
    failed = list(broken(ledger, summary))
    rules = {judged.rule for _, judged in failed}
    allows_none = any(j.is_of_wrong_answers and not (own and own.bound) for own, j in failed)
    early = ledger.ended_s < (windows[0].start_s if windows else 0.0)
    wrong_early = allows_none and bool((early & wrong_answers(ledger)).any())
    wrong_early |= bool(windows) and any(symptom.name == WRONG for symptom in before_load)
    if windows and (wrong_early or before_load or Implied.FEW_ERRORS in rules):
        troubles.append("It was failing before any fault started.")
    lingering = _lingering(ledger, windows[0], recovery_s) if windows else _straining(ledger)
    if not windows and Implied.KEEPS_UP in rules:
        lingering = lingering or "slow"
    if lingering is None:
        troubles.append("Too few requests were answered before the faults to judge recovery.")
    unsure = [j for j in summary.expectations if j.verdict is Verdict.INCONCLUSIVE and not j.rule]
    late_ms = _answers_ms(ledger, ledger.due_s >= outline.duration_s / 2)
    return Observation(
        places=surveyed.places,
        symptoms=tuple(symptoms),
        set_aside=tuple(aside),
        undecided=tuple(judged.text for judged in unsure),
        recovery_undecided=any(judged.metric == RECOVERY for judged in unsure),
        trouble=" ".join(troubles),
        unmet=tuple(unmet),
        failed=round(requests.count(ledger.ended_in(FAILED)) / max(1, requests.count()), 3),
        cut_short=bool(ledger.timed_out.any()) and outline.timeout_s < plan.target.timeout_s,
        lingering=lingering or "",
        open_breakers=tuple(
            sorted({s.breaker for s in open_intervals(ledger) if s.ended_s == math.inf})
        ),
        wrong_unprovoked=wrong_early,
        unchecked=not summary.checked,
        cold_s=_cold_s(ledger, late_ms),
        p95_s=round(float(np.percentile(late_ms, 95)) / 1000, 4) if len(late_ms) else 0.0,
        per_s=round(outline.scheduled / outline.duration_s, 3),
        headroom_s=headroom_s(ledger, summary),
    )


def _less_what_the_plan_allows(summary: Summary, plan: Plan) -> Summary:
    """Trials leave some of the plan's bounds out, and that must not forbid what those allow."""
    metrics = {parse_clause(text).metric.lower() for text in plan.expect}
    replaced = {rule for metric, rule in _REPLACED_BY.items() if metric in metrics}
    kept = [judged for judged in summary.expectations if judged.rule not in replaced]
    return replace(summary, expectations=kept)


def _lingering(ledger: Ledger, fault: Window, recovery_s: float | None) -> Lingering | None:
    """None if that cannot be told."""
    recovery = recoveries(ledger, trouble_is="well")[fault.name]
    if recovery.obstacle:
        # Users who are all stuck send nothing.
        is_stuck = ledger.outline.closed_loop and recovery.obstacle.why is Why.NOTHING_AFTER
        return "failing" if is_stuck else None
    if recovery.at_least_s < min(recovery.watched_s / 2, recovery_s or math.inf):
        return ""
    last_s = fault.end_s + recovery.at_least_s
    lately = ledger.select(Scope((fault.end_s + last_s) / 2, last_s + 1e-3))
    if lately.count(ledger.ended_in([*FAILED, Outcome.WRONG]) & ~ledger.trouble):
        return "failing"
    return "fallback" if lately.count(ledger.ended_in([Outcome.DEGRADED])) else "slow"


def _straining(ledger: Ledger) -> Lingering:
    """With no fault: whether the last third was worse than the first, as when a queue grows."""
    judged = judged_run(ledger.outline)
    first = ledger.select(Scope(judged.start_s, judged.start_s + judged.duration_s / 3))
    last = ledger.select(Scope(judged.end_s - judged.duration_s / 3, judged.end_s))
    was_ms, now_ms = _answers_ms(ledger, first.mask), _answers_ms(ledger, last.mask)
    if not (len(was_ms) and len(now_ms)):
        return "failing" if len(was_ms) and last.count() else ""
    if np.median(now_ms) > _SLOWER * np.median(was_ms) + _SLOWER_SLACK_MS:
        return "slow"
    degraded = ledger.ended_in([Outcome.DEGRADED])
    grown = last.count(degraded) / last.count() - first.count(degraded) / first.count()
    return "fallback" if grown > _MORE_FALLBACKS else ""


def _answers_ms(ledger: Ledger, among: Mask) -> Floats:
    return (ledger.latency_ms - ledger.own_delay_ms)[among & ledger.answered]


def _cold_s(ledger: Ledger, late_ms: Floats) -> float:
    """When the last of the slow requests that open the run ended."""
    if not len(late_ms):
        return 0.0
    order = np.argsort(ledger.due_s, kind="stable")
    slow = ledger.latency_ms[order] > _COLD * np.median(late_ms) + _COLD_SLACK_MS
    opening = order[: int(np.argmin(slow))]
    return round(float(ledger.ended_s[opening].max()), 2) if len(opening) else 0.0
