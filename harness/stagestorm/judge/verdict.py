"""From a recording to its summary and verdict."""

from collections import Counter
from dataclasses import replace

import numpy as np

from stagestorm.errors import SetupError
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
    Expectation,
    Judged,
    judge_expectation,
    stated,
    unless_overrun,
)
from stagestorm.judge.findings import findings
from stagestorm.judge.implied import judge_implied
from stagestorm.judge.latency import Samples
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Unmeasured
from stagestorm.judge.metrics import BYTES, COUNT, METRICS, measure_if_possible, per_second
from stagestorm.judge.reasons import verdict_of
from stagestorm.judge.recovery import DEFAULT_PATIENCE_S, recoveries
from stagestorm.judge.replies import summarise_replies
from stagestorm.judge.scope import after, during, judged_run, scope_of, whole_run
from stagestorm.judge.summary import Figures, Summary, WindowSummary
from stagestorm.outcomes import ANSWERED, FAILED, Outcome, exit_code
from stagestorm.record.manifest import Window
from stagestorm.record.reader import Recording


def judge(recording: Recording) -> Summary:
    manifest, ledger = recording.manifest, Ledger(recording)
    outline = manifest.plan
    expectations = _stated(recording)
    # These two take the most memory, so they come before the ledger has filled its caches.
    stages = by_stage(ledger)
    latency_ms = latency_of(ledger, ledger.select(judged_run(outline)).mask)
    judged = judge_expectations(ledger)
    verdict, reasons = verdict_of(ledger, judged)
    # Counts are of the whole run. Other figures omit the warm-up, as a bound on them does.
    everything, after_warmup = ledger.select(whole_run(outline)), ledger.select(judged_run(outline))
    own_delay_ms = ledger.own_delay_ms
    patience_s: dict[str | None, float] = {}
    for e in sorted((e for e in expectations if e.metric.after_fault), key=lambda e: e.bound):
        patience_s[e.clause.window] = e.bound
    return Summary(
        format=manifest.format,
        name=outline.name,
        verdict=verdict,
        exit_code=exit_code(verdict, manifest.signal),
        reasons=reasons,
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
        windows={
            window.name: _window(ledger, window, patience_s.get(window.name, DEFAULT_PATIENCE_S))
            for window in outline.windows
        },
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
    outline, expectations = ledger.outline, _stated(ledger.recording)
    judged = []
    for expectation in expectations:
        requests = ledger.select(scope_of(expectation.clause, outline))
        judged.append(unless_overrun(judge_expectation(expectation, requests), requests))
    return [*judged, *judge_implied(ledger, expectations)]


def _stated(recording: Recording) -> list[Expectation]:
    """A later release may add a metric without changing the format."""
    try:
        return stated(recording.manifest.plan)
    except ValueError as error:
        raise SetupError(
            f"{recording.folder} has an expectation that this Stagestorm cannot judge: {error}\n"
            f"Upgrade Stagestorm to {recording.manifest.version or 'the release that ran it'}."
        ) from None


def _window(ledger: Ledger, window: Window, patience_s: float) -> WindowSummary:
    requests = ledger.select(during(window))
    recovery, state = recoveries(ledger).get(window.name), None
    if recovery and (state := recovery.state(patience_s)) == "never":
        # Requests that the harness failed do not show that the target stayed down.
        is_sure = recoveries(ledger, best_case=True)[window.name].never(patience_s)
        state = "never" if is_sure else "unknown"
    summary = WindowSummary(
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
        recovery=state,
        recovery_s=recovery.at_least_s if recovery and recovery.recovered else None,
    )
    if window.kind != "fault" or not ledger.once(open_intervals):
        return summary
    closing = close_time(ledger.select(after(window, ledger.outline)), window)
    if isinstance(closing, Unmeasured):
        return summary
    return replace(
        summary,
        breaker="open" if closing.at_least else "closed",
        breaker_open_time_s=_exact(open_time(requests, window)),
        breaker_close_time_s=_exact(closing),
    )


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


def _exact(measure: Measure | Unmeasured | None) -> float | None:
    return measure.observed if isinstance(measure, Measure) and not measure.at_least else None
