"""From a recording to its summary and verdict."""

from collections import Counter

import numpy as np

from stagestorm.judge.breakdown import (
    by_stage,
    by_tag,
    examples,
    latency_of,
    outcomes_of,
    percentiles,
)
from stagestorm.judge.breakers import close_time, open_intervals, open_time
from stagestorm.judge.calls import summarise_calls
from stagestorm.judge.expectations import (
    Judged,
    judge_expectation,
    stated_in,
    unless_overrun,
)
from stagestorm.judge.findings import findings
from stagestorm.judge.implied import judge_implied
from stagestorm.judge.latency import Samples
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, if_measured
from stagestorm.judge.metrics import BYTES, COUNT, METRICS, measure_if_possible, per_second
from stagestorm.judge.reasons import verdict_of
from stagestorm.judge.recovery import DEFAULT_PATIENCE_S, recoveries
from stagestorm.judge.replies import summarise_replies
from stagestorm.judge.scope import after, during, scope_of
from stagestorm.judge.summary import Figures, Summary, WindowSummary
from stagestorm.outcomes import ANSWERED, FAILED, Outcome, exit_code
from stagestorm.record.manifest import Window
from stagestorm.record.reader import Recording


def judge(recording: Recording) -> Summary:
    manifest, ledger = recording.manifest, Ledger(recording)
    outline = manifest.plan
    # These two take the most memory, so they come before the ledger has filled its caches.
    stages = by_stage(ledger)
    latency_ms = latency_of(ledger, ledger.after_warmup.mask)
    judged = judge_expectations(ledger)
    verdict, reasons = verdict_of(ledger, judged)
    # Counts are of the whole run. Other figures omit the warm-up, as a bound on them does.
    everything, after_warmup = ledger.everything, ledger.after_warmup
    own_delay_ms = ledger.own_delay_ms
    return Summary(
        format=manifest.format,
        name=outline.name,
        verdict=verdict,
        exit_code=exit_code(verdict, manifest.signal),
        reasons=list(map(str, reasons)),
        proxy=manifest.proxy,
        nodes=list(manifest.nodes),
        started_at=manifest.started_at,
        duration_s=outline.duration_s,
        warmup_s=outline.warmup_s,
        loop="closed" if outline.closed_loop else "open",
        scheduled=outline.scheduled,
        checked=int(np.count_nonzero(recording.column("checked"))),
        qps=_qps(after_warmup),
        outcomes=outcomes_of(ledger, everything.mask),
        latency_ms=latency_ms,
        own_delay_ms=percentiles(Samples(own_delay_ms[~np.isnan(own_delay_ms)])),
        figures=_figures(after_warmup),
        dependencies=summarise_calls(everything, after_warmup),
        windows={window.name: _window(ledger, window) for window in outline.windows},
        tags=by_tag(ledger),
        http=summarise_replies(everything, after_warmup),
        expectations=judged,
        stages=stages,
        events=dict(Counter(recording.counts("events", "type")).most_common()),
        wrong_examples=examples(ledger, [Outcome.WRONG]),
        error_examples=examples(ledger, [*FAILED, Outcome.UNSENT]),
        findings=findings(ledger),
        outbound=list(manifest.outbound),
    )


def judge_expectations(ledger: Ledger) -> list[Judged]:
    """Judges the stated expectations, and then the implied ones."""
    judged = []
    for expectation in ledger.once(stated_in):
        requests = ledger.select(scope_of(expectation.clause, ledger.outline))
        judged.append(unless_overrun(judge_expectation(expectation, requests), requests))
    return [*judged, *judge_implied(ledger)]


def _window(ledger: Ledger, window: Window) -> WindowSummary:
    requests, recovery = ledger.select(during(window)), recoveries(ledger).get(window.name)
    opening = closing = None
    if window.kind == "fault" and ledger.once(open_intervals):
        closing = if_measured(close_time, ledger.select(after(window, ledger.outline)), window)
        opening = closing and if_measured(open_time, requests, window)
    return WindowSummary(
        kind=window.kind,
        description=window.description,
        start_s=window.start_s,
        duration_s=window.duration_s,
        scheduled=requests.count(),
        qps=_qps(requests),
        outcomes=outcomes_of(ledger, requests.mask),
        latency_ms=latency_of(ledger, requests.mask),
        figures=_figures(requests),
        dependencies=summarise_calls(requests, requests),
        recovery=_recovery_state(ledger, window.name) if recovery else None,
        recovery_s=recovery.at_least_s if recovery and recovery.recovered else None,
        breaker=None if closing is None else "open" if closing.at_least else "closed",
        breaker_open_time_s=_exact(opening),
        breaker_close_time_s=_exact(closing),
    )


def _recovery_state(ledger: Ledger, fault: str) -> str:
    """A target has as long to recover as the plan's loosest bound on that allows."""
    bounds = (e for e in ledger.once(stated_in) if e.metric.after_fault)
    patience_s = max(
        (e.bound for e in bounds if e.clause.window == fault), default=DEFAULT_PATIENCE_S
    )
    state = recoveries(ledger)[fault].state(patience_s)
    # Requests that the harness failed do not show that the target stayed down.
    if state == "never" and not recoveries(ledger, best_case=True)[fault].never(patience_s):
        return "unknown"
    return state


def _figures(requests: Selection) -> Figures:
    figures: Figures = {}
    for metric in METRICS.values():
        if metric.reported:
            value = _exact(measure_if_possible(metric, requests))
            if value is not None and metric.unit in (BYTES, COUNT):
                value = int(value)
            figures[metric.reported.key] = value
    return figures


def _qps(requests: Selection) -> float:
    return per_second(requests, ANSWERED).observed if requests.scope.duration_s else 0.0


def _exact(measure: Measure | None) -> float | None:
    return measure.observed if measure and not measure.at_least else None
