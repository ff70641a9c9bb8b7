"""Reduces a run to its estimates, so that only one run is in memory at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.breakdown import stage_batches
from stagestorm.judge.calls import by_dependency, call_span_s, hiding_fault
from stagestorm.judge.expectations import Judged
from stagestorm.judge.fault_timing import MAX_LATE_S, overrun
from stagestorm.judge.latency import STAGE_COLUMNS, StageRuns
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.metrics import METRICS, SHARE, Compared, Metric, measure_if_possible
from stagestorm.judge.reasons import harness_causes_of_abort, inconclusive_reasons
from stagestorm.judge.recovery import DEFAULT_PATIENCE_S, recoveries
from stagestorm.judge.replies import token_values, without_lag
from stagestorm.judge.scope import (
    Floats,
    Mask,
    Scope,
    after,
    default_scope,
    during,
    judged_run,
)
from stagestorm.judge.verdict import judge_expectations
from stagestorm.outcomes import GOOD, Outcome
from stagestorm.plan.target import TARGET
from stagestorm.record.manifest import Manifest, Outline
from stagestorm.record.problems import Reason
from stagestorm.record.reader import Labels, Recording
from stagestorm.record.rows import StageStatus
from stagestorm.search.compare.estimates import (
    BLOCKS,
    PERCENTS,
    Estimate,
    TimeSeries,
    of_measure,
    per_request,
    per_second,
    percentiles,
    share,
)

PERCENTILES = ("p50", "p95", "p99")
FIRST_TOKEN = ("ttft_p50", "ttft_p95")
# These metrics and the shares of outcomes have estimators of their own in this module. Any other
# is estimated from its declaration.
_OWN_ESTIMATOR = (
    *PERCENTILES,
    *FIRST_TOKEN,
    "goodput",
    "checked_rate",
    "amplification",
    "recovery",
)
# A recovery has one value a run and no blocks, so its least standard deviation is assumed.
_RECOVERY_SD_S, _RECOVERY_SD = 0.25, 0.15

# How a stage's run ended. `_STOPPED` means that another stage failed, so this one is not to blame.
_FINISHED, _CUT_OFF, _FAILED, _STOPPED = range(4)
_ROW = np.dtype([("request", np.int32), ("duration_ms", np.float64), ("end", np.int8)])
_MAX_ROWS_HELD = 8_000_000

Scopes = dict[str | None, Scope]


class RowKey(NamedTuple):
    metric: str
    window: str | None = None
    """None for the whole run, less its warm-up."""
    stage: str | None = None
    dependency: str | None = None


@dataclass(frozen=True)
class Digest:
    folder: Path
    manifest: Manifest
    inconclusive: list[Reason]
    expectations: list[Judged]
    harness_caused_abort: bool
    overran: bool
    """A fault was on past its planned end."""
    streamed: bool
    """Some answer was streamed. Otherwise the first token came with the whole answer."""
    seen: dict[RowKey, Estimate] = field(default_factory=dict)
    """The figures as a verdict has them."""
    net: dict[RowKey, Estimate] = field(default_factory=dict)
    """The figures without the harness's own delay and errors."""
    offered: dict[str | None, tuple[int, float]] = field(default_factory=dict)
    """Each window's requests and seconds."""
    harness_failed: dict[str | None, float] = field(default_factory=dict)
    """The share of each window's requests that the harness failed."""
    never_recovered: set[str] = field(default_factory=set)

    @property
    def may_hide_a_stream(self) -> bool:
        """Format 1 has no first token for most kinds of stream."""
        return self.manifest.format < 2 and not self.streamed


@dataclass(frozen=True)
class ChartLines:
    """One run's lines on the charts: for each metric, a value in each bin of time, or NaN."""

    edges_s: Floats
    lines: dict[tuple[str, str | None], Floats] = field(default_factory=dict)

    def share(self, metric: str, hits: TimeSeries) -> None:
        found = [part.mean() * 100 if len(part) else np.nan for part in self._by_bin(hits)]
        self.lines[metric, None] = np.array(found)

    def latency(self, stage: str | None, times_ms: TimeSeries, prefix: str = "") -> None:
        gap, bins = [np.nan] * len(PERCENTS), pairwise(times_ms.due_s.searchsorted(self.edges_s))
        found = [times_ms.samples(start, end).shown(PERCENTS) or gap for start, end in bins]
        for percent, line in zip(PERCENTS, np.array(found).T, strict=True):
            self.lines[f"{prefix}p{percent}", stage] = line

    def rate(self, metric: str, dependency: str | None, at_s: Floats) -> None:
        self.lines[metric, dependency] = np.histogram(at_s, self.edges_s)[0] / np.diff(self.edges_s)

    def memory(self, ledger: Ledger) -> None:
        samples = ledger.recording.read("resources", ["at_s", "rss_bytes"], {"role": ["actor"]})
        if len(samples) and not ledger.outline.remote:
            samples = samples.sort_values("at_s")
            sizes = TimeSeries(
                samples["at_s"].to_numpy(), samples["rss_bytes"].to_numpy(np.float64)
            )
            peaks = [part.max() if len(part) else np.nan for part in self._by_bin(sizes)]
            self.lines["peak_memory", None] = np.array(peaks)

    def _by_bin(self, timed: TimeSeries) -> list[Floats]:
        edges = timed.due_s.searchsorted(self.edges_s)
        return [np.asarray(timed.values[start:end], np.float64) for start, end in pairwise(edges)]


def thresholds(metric: str) -> Compared:
    compared = METRICS[metric].compared
    assert compared
    return compared


def digest(
    recording: Recording,
    charts: ChartLines | None = None,
    check_stop: Callable[[], None] = lambda: None,
) -> Digest:
    """Calls `check_stop` often, which may raise to end the work."""
    # Use a copy of the recording, so that its caches are freed with the ledger.
    ledger = Ledger(Recording(recording.folder, recording.manifest, recording.held))
    scopes = scopes_of(ledger.outline)
    found = Digest(
        recording.folder,
        recording.manifest,
        [*inconclusive_reasons(ledger)],
        judge_expectations(ledger),
        bool(harness_causes_of_abort(ledger)),
        bool(ledger.once(overrun).any()),
        not np.isnan(ledger.column("first_token_ms")).all(),
    )
    for step in (_outcomes, _latencies, _first_tokens, _calls, _stages, _declared):
        for _ in step(found, ledger, scopes, charts):
            check_stop()
    _recovery(found, ledger)
    if charts:
        charts.memory(ledger)
    return found


def _order(ledger: Ledger) -> NDArray[np.intp]:
    return np.argsort(ledger.due_s, kind="stable")


def _timed(
    ledger: Ledger, values: Floats | Mask, among: Mask | None = None, failed: Mask | None = None
) -> TimeSeries:
    order = ledger.once(_order)
    order = order if among is None else order[among[order]]
    return TimeSeries(ledger.due_s[order], values[order], None if failed is None else failed[order])


def _put(estimates: dict[RowKey, Estimate], key: RowKey, estimate: Estimate | None) -> None:
    if estimate:
        estimates[key] = estimate


def _is_share(metric: Metric) -> bool:
    return bool(metric.compared and metric.outcomes and metric.unit is SHARE)


def _outcomes(
    found: Digest, ledger: Ledger, scopes: Scopes, charts: ChartLines | None
) -> Iterator[None]:
    fair, harness_failed = ~ledger.harness_failed, _timed(ledger, ledger.harness_failed)
    checked = ledger.recording.column("checked").astype(bool)
    measures = [
        (m.name, ledger.ended_in(m.outcomes), None) for m in METRICS.values() if _is_share(m)
    ]
    for metric, hits, among in [*measures, ("checked_rate", checked, ledger.answered)]:
        seen = _timed(ledger, hits, among)
        net = _timed(ledger, hits, fair if among is None else fair & among)
        for window, scope in (scopes | {None: default_scope(metric, ledger.outline)}).items():
            _put(found.seen, RowKey(metric, window), share(seen, scope))
            _put(found.net, RowKey(metric, window), share(net, scope))
        if charts:
            charts.share(metric, seen)
        yield
    good, closed = ledger.ended_in(GOOD), ledger.outline.closed_loop
    seen, net = _timed(ledger, good), _timed(ledger, good, fair)
    for window, scope in scopes.items():
        serving_s, failed = ledger.select(scope).serving_s, share(harness_failed, scope)
        _put(found.seen, RowKey("goodput", window), per_second(seen, scope, serving_s, closed))
        _put(found.net, RowKey("goodput", window), per_second(net, scope, serving_s, closed))
        found.offered[window] = (failed.count if failed else 0, scope.duration_s)
        found.harness_failed[window] = failed.value if failed else 0.0
        yield
    if charts:
        charts.rate("goodput", None, ledger.ended_s[good])


def _latencies(
    found: Digest, ledger: Ledger, scopes: Scopes, charts: ChartLines | None
) -> Iterator[None]:
    failed = ledger.ended_in([Outcome.ERROR]) & ~np.isnan(ledger.latency_ms)
    covered = ledger.answered | ledger.timed_out | failed
    own_ms = np.where(ledger.timed_out, 0.0, np.nan_to_num(ledger.own_delay_ms))
    seen = _timed(ledger, ledger.latency_ms, covered, failed)
    net = _timed(ledger, ledger.latency_ms - own_ms, covered & ~ledger.harness_failed, failed)
    yield from _times(found, scopes, seen, net)
    if charts:
        charts.latency(None, seen)


def _first_tokens(
    found: Digest, ledger: Ledger, scopes: Scopes, charts: ChartLines | None
) -> Iterator[None]:
    """A run that did not stream gets estimates too, since the other side may have streamed."""
    ttft = token_values(ledger, "ttft")
    covered = ttft.finished | ttft.failed | ttft.last
    # Errors have a row of their own. Ranked last, a few would throw a percentile to the deadline.
    errors = ttft.last & ledger.ended_in([Outcome.ERROR]) & ~np.isnan(ledger.latency_ms)
    net_ms = np.where(errors, ledger.latency_ms, ttft.values)
    net_ms = np.where(ttft.last & ~errors, net_ms, without_lag(ledger, "ttft", net_ms))
    seen = _timed(ledger, ttft.values, covered, ttft.failed)
    net = _timed(ledger, net_ms, covered & ~ledger.harness_failed, ttft.failed | errors)
    yield from _times(found, scopes, seen, net, "ttft_")
    if charts:
        charts.latency(None, seen, "ttft_")


def _times(
    found: Digest, scopes: Scopes, seen: TimeSeries, net: TimeSeries, prefix: str = ""
) -> Iterator[None]:
    deadline_ms = found.manifest.plan.timeout_s * 1000
    for window, scope in scopes.items():
        for estimates, times in ((found.seen, seen), (found.net, net)):
            for name, estimate in percentiles(times, scope, deadline_ms).items():
                if prefix + name in (*PERCENTILES, *FIRST_TOKEN):
                    estimates[RowKey(prefix + name, window)] = estimate
        yield


def _calls(
    found: Digest, ledger: Ledger, scopes: Scopes, charts: ChartLines | None
) -> Iterator[None]:
    outline, arrivals = ledger.outline, ledger.once(by_dependency)
    # The proxy in front of a server target counts the requests themselves.
    if not (dependencies := [name for name in outline.counted if name != TARGET]):
        return
    every = _timed(ledger, ledger.answered)
    sent = _timed(ledger, ledger.answered, ~ledger.ended_in([Outcome.UNSENT]))
    for dependency in dependencies:
        at_s = arrivals[dependency][0] if dependency in arrivals else np.zeros(0)
        for window, scope in scopes.items():
            edges_s = np.linspace(scope.start_s, scope.end_s, BLOCKS + 1)
            edges_s[[0, -1]] = call_span_s(ledger, scope)
            calls = np.diff(at_s.searchsorted(edges_s))
            hidden = hiding_fault(outline, scope, dependency) is not None
            key = RowKey("amplification", window, dependency=dependency)
            for estimates, requests in ((found.seen, every), (found.net, sent)):
                if (counts := np.diff(requests.within(scope)[1])).any():
                    estimates[key] = per_request(calls, counts, hidden)
        if charts:
            charts.rate("calls", dependency, at_s)
        yield


def _stages(
    found: Digest, ledger: Ledger, scopes: Scopes, charts: ChartLines | None
) -> Iterator[None]:
    deadline_ms = ledger.outline.timeout_s * 1000
    for runs in _stage_runs(ledger):
        yield
        if runs is None:
            continue
        for window, scope in scopes.items():
            seen = percentiles(runs.seen_ms, scope, deadline_ms)
            net = (
                seen
                if runs.net_ms is runs.seen_ms
                else percentiles(runs.net_ms, scope, deadline_ms)
            )
            failed = share(runs.failed, scope)
            for estimates, own in ((found.seen, seen), (found.net, net)):
                estimates.update({RowKey(m, window, runs.stage): r for m, r in own.items()})
                _put(estimates, RowKey("error_rate", window, runs.stage), failed)
        if charts:
            charts.latency(runs.stage, runs.seen_ms)


def _declared(
    found: Digest, ledger: Ledger, scopes: Scopes, charts: ChartLines | None
) -> Iterator[None]:
    metrics = [m for m in METRICS.values() if m.name not in _OWN_ESTIMATOR and not _is_share(m)]
    for window, scope in scopes.items():
        requests = ledger.select(scope)
        edges_s = np.linspace(scope.start_s, scope.end_s, BLOCKS + 1)
        for metric in metrics:
            if metric.compared and (measure := measure_if_possible(metric, requests)):
                spans = pairwise(edges_s) if metric.compared.assumed_sd is None else ()
                blocks = [measure_if_possible(metric, ledger.select(Scope(*s))) for s in spans]
                key = RowKey(metric.name, window)
                found.seen[key] = found.net[key] = of_measure(measure, blocks, metric.compared)
        yield


def _recovery(found: Digest, ledger: Ledger) -> None:
    net = recoveries(ledger, best_case=True)
    for estimates, by_fault in ((found.seen, recoveries(ledger)), (found.net, net)):
        for fault, recovery in by_fault.items():
            if not recovery.obstacle:
                took_s = recovery.at_least_s
                estimates[RowKey("recovery", fault)] = Estimate(
                    took_s,
                    min_variance=_RECOVERY_SD_S**2 + (_RECOVERY_SD * took_s) ** 2,
                    at_least=not recovery.recovered,
                )
    found.never_recovered.update(
        f for f, r in net.items() if r.state(DEFAULT_PATIENCE_S) == "never"
    )


@dataclass(frozen=True)
class _StageTimes:
    stage: str
    seen_ms: TimeSeries
    net_ms: TimeSeries
    """The same, with the runs that timed out ranked above the rest, however short they were."""
    failed: TimeSeries


def _stage_runs(ledger: Ledger) -> Iterator[_StageTimes | None]:
    """Yields None between parts of the table, so that the caller may stop."""
    for batch in stage_batches(ledger.recording.counts("stages", "stage"), _MAX_ROWS_HELD):
        rows = {stage: np.empty(count, _ROW) for stage, count in batch.items()}
        filled = dict.fromkeys(batch, 0)
        for part in ledger.recording.parts("stages", STAGE_COLUMNS):
            stages, status = Labels.of(part["stage"]), Labels.of(part["status"])
            runs = StageRuns.of(ledger, part)
            failed = status.among([StageStatus.FAIL, StageStatus.RETRY, StageStatus.BYPASSED])
            ends = [runs.finished, runs.cut_off, failed]
            end = np.select(ends, [_FINISHED, _CUT_OFF, _FAILED], _STOPPED)
            for code, stage in enumerate(stages.names):
                if stage in rows:
                    own = np.flatnonzero(stages.codes == code)
                    into = rows[stage][filled[stage] :][: len(own)]
                    into["request"], into["end"] = runs.request[own], end[own]
                    into["duration_ms"] = runs.duration_ms[own]
                    filled[stage] += len(own)
            yield None
        for stage in batch:
            yield _in_order(ledger, stage, rows.pop(stage))


def _in_order(ledger: Ledger, stage: str, rows: NDArray[Any]) -> _StageTimes:
    due_s = ledger.due_s[rows["request"]]
    order = np.argsort(due_s, kind="stable")
    due_s, duration_ms, end = due_s[order], rows["duration_ms"][order], rows["end"][order]
    covered = ~np.isnan(duration_ms)
    seen = net = TimeSeries(due_s[covered], duration_ms[covered], end[covered] > _CUT_OFF)
    if (cut_off := end[covered] == _CUT_OFF).any():
        top_ms = max(ledger.outline.timeout_s * 1000, float(seen.values.max()))
        net = TimeSeries(seen.due_s, np.where(cut_off, top_ms, seen.values), seen.failed)
    ended = end != _STOPPED
    return _StageTimes(stage, seen, net, TimeSeries(due_s[ended], end[ended] != _FINISHED))


def window_names(outline: Outline) -> list[str]:
    """The names of the plan's windows that end after the warm-up."""
    return [window.name for window in outline.windows if window.end_s > outline.warmup_s]


def scopes_of(outline: Outline) -> Scopes:
    """The whole run, each window, and the time around the faults, all less the warm-up.

    In a phase that holds a fault, the fault's errors and delays would drown any new ones.
    """

    def judged(scope: Scope) -> Scope:
        return replace(scope, start_s=max(scope.start_s, outline.warmup_s))

    scopes: Scopes = {None: judged_run(outline)}
    scopes |= {name: judged(during(outline.window(name))) for name in window_names(outline)}
    faults = sorted(outline.faults, key=lambda fault: fault.start_s)
    around = {f"before {first.name}": Scope(0.0, first.start_s) for first in faults[:1]}
    for fault in faults:
        # The harness may lift a fault a little late, which must not count against the target.
        around[f"after {fault.name}"] = replace(
            after(fault, outline), start_s=fault.end_s + MAX_LATE_S
        )
    for name, scope in around.items():
        if judged(scope).duration_s and judged(scope) not in scopes.values():
            scopes.setdefault(name, judged(scope))
    return scopes
