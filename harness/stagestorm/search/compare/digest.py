"""Boils a run down to its readings, so that only one run is ever in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.calls import by_dependency, call_span_s, hiding_fault
from stagestorm.judge.doubts import doubts, excuses_for_abort
from stagestorm.judge.exchanges import token_values, without_lag
from stagestorm.judge.expectations import Judged
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.measure import Measure
from stagestorm.judge.memory import memory_growth, peak_memory
from stagestorm.judge.recovery import DEFAULT_PATIENCE_S, recoveries
from stagestorm.judge.scope import OF_WRONG_ANSWERS, Floats, Mask, whole_run
from stagestorm.judge.slips import overrun
from stagestorm.judge.verdict import judge_expectations
from stagestorm.outcomes import FAILED, GOOD, Outcome
from stagestorm.plan.target import TARGET
from stagestorm.record.manifest import Manifest
from stagestorm.record.problems import Reason
from stagestorm.record.reader import Recording
from stagestorm.search.compare.metrics import METRICS
from stagestorm.search.compare.readings import (
    BLOCKS,
    Reading,
    Timed,
    per_request,
    per_second,
    percentiles,
    share,
)
from stagestorm.search.compare.stage_runs import stage_runs
from stagestorm.search.compare.traces import Traces
from stagestorm.search.compare.windows import Scopes, scopes_of

_SHARES = {
    "error_rate": FAILED,
    "timeout_rate": [Outcome.TIMEOUT],
    "wrong_rate": [Outcome.WRONG],
    "degraded_rate": [Outcome.DEGRADED],
    "blocked_rate": [Outcome.BLOCKED],
}
# These have one value a run and no blocks, so their least standard deviation is assumed.
_PEAK_SD, _GROWTH_SD_BYTES, _RECOVERY_SD_S, _RECOVERY_SD = 0.01, 2e6, 0.25, 0.15


class Key(NamedTuple):
    metric: str
    window: str | None = None
    """None for the whole run, less its warm-up."""
    stage: str | None = None
    dependency: str | None = None


@dataclass(frozen=True)
class Digest:
    folder: Path
    manifest: Manifest
    doubts: list[Reason]
    expectations: list[Judged]
    abort_is_excused: bool
    overran: bool
    """A fault was on past its planned end."""
    streamed: bool
    """If not, its first token came with the whole answer."""
    seen: dict[Key, Reading] = field(default_factory=dict)
    """As a verdict has them."""
    net: dict[Key, Reading] = field(default_factory=dict)
    """With the harness's own delay and trouble taken out."""
    offered: dict[str | None, tuple[int, float]] = field(default_factory=dict)
    """Each window's requests and seconds."""
    trouble: dict[str | None, float] = field(default_factory=dict)
    """The share of each window's requests that the harness failed."""
    never_recovered: set[str] = field(default_factory=set)

    @property
    def may_hide_a_stream(self) -> bool:
        """Format 1 has no first token for most kinds of stream."""
        return self.manifest.format < 2 and not self.streamed


def digest(
    recording: Recording, traces: Traces | None = None, pause: Callable[[], None] = lambda: None
) -> Digest:
    """It calls `pause` often, which may raise to end the work."""
    # A copy, so that what it caches goes with it.
    ledger = Ledger(Recording(recording.folder, recording.manifest, recording.held))
    scopes = scopes_of(ledger.outline)
    found = Digest(
        recording.folder,
        recording.manifest,
        [*doubts(ledger)],
        judge_expectations(ledger),
        bool(excuses_for_abort(ledger)),
        bool(ledger.once(overrun).any()),
        not np.isnan(ledger.column("first_token_ms")).all(),
    )
    for step in (_outcomes, _latencies, _first_tokens, _calls, _stages):
        for _ in step(found, ledger, scopes, traces):
            pause()
    _memory(found, ledger, scopes)
    _recovery(found, ledger)
    if traces:
        traces.memory(ledger)
    return found


def _order(ledger: Ledger) -> NDArray[np.intp]:
    return np.argsort(ledger.due_s, kind="stable")


def _timed(
    ledger: Ledger, values: Floats | Mask, among: Mask | None = None, failed: Mask | None = None
) -> Timed:
    order = ledger.once(_order)
    order = order if among is None else order[among[order]]
    return Timed(ledger.due_s[order], values[order], None if failed is None else failed[order])


def _put(readings: dict[Key, Reading], key: Key, reading: Reading | None) -> None:
    if reading:
        readings[key] = reading


def _outcomes(
    found: Digest, ledger: Ledger, scopes: Scopes, traces: Traces | None
) -> Iterator[None]:
    fair, troubled = ~ledger.harness_failed, _timed(ledger, ledger.harness_failed)
    checked = ledger.recording.column("checked").astype(bool)
    measures = [(name, ledger.ended_in(outcomes), None) for name, outcomes in _SHARES.items()]
    for metric, hits, among in [*measures, ("checked_rate", checked, ledger.answered)]:
        seen = _timed(ledger, hits, among)
        net = _timed(ledger, hits, fair if among is None else fair & among)
        # As in a verdict, a wrong answer counts in the warm-up too.
        own = {None: whole_run(ledger.outline)} if metric in OF_WRONG_ANSWERS else {}
        for window, scope in (scopes | own).items():
            _put(found.seen, Key(metric, window), share(seen, scope))
            _put(found.net, Key(metric, window), share(net, scope))
        if traces:
            traces.share(metric, seen)
        yield
    good, closed = ledger.ended_in(GOOD), ledger.outline.closed_loop
    seen, net = _timed(ledger, good), _timed(ledger, good, fair)
    for window, scope in scopes.items():
        serving_s, trouble = ledger.select(scope).serving_s, share(troubled, scope)
        _put(found.seen, Key("goodput", window), per_second(seen, scope, serving_s, closed))
        _put(found.net, Key("goodput", window), per_second(net, scope, serving_s, closed))
        found.offered[window] = (trouble.count if trouble else 0, scope.duration_s)
        found.trouble[window] = trouble.value if trouble else 0.0
        yield
    if traces:
        traces.goodput(ledger.ended_s[good])


def _latencies(
    found: Digest, ledger: Ledger, scopes: Scopes, traces: Traces | None
) -> Iterator[None]:
    failed = ledger.ended_in([Outcome.ERROR]) & ~np.isnan(ledger.latency_ms)
    covered = ledger.answered | ledger.timed_out | failed
    own_ms = np.where(ledger.timed_out, 0.0, np.nan_to_num(ledger.own_delay_ms))
    seen = _timed(ledger, ledger.latency_ms, covered, failed)
    net = _timed(ledger, ledger.latency_ms - own_ms, covered & ~ledger.harness_failed, failed)
    yield from _times(found, scopes, seen, net)
    if traces:
        traces.latency(None, seen)


def _first_tokens(
    found: Digest, ledger: Ledger, scopes: Scopes, traces: Traces | None
) -> Iterator[None]:
    """Also of a run that did not stream, since the other side may have."""
    ttft = token_values(ledger, "ttft")
    covered = ttft.finished | ttft.failed | ttft.last
    # Errors have a row of their own. Ranked last, a few would throw a percentile to the deadline.
    errors = ttft.last & ledger.ended_in([Outcome.ERROR]) & ~np.isnan(ledger.latency_ms)
    net_ms = np.where(errors, ledger.latency_ms, ttft.values)
    net_ms = np.where(ttft.last & ~errors, net_ms, without_lag(ledger, "ttft", net_ms))
    seen = _timed(ledger, ttft.values, covered, ttft.failed)
    net = _timed(ledger, net_ms, covered & ~ledger.harness_failed, ttft.failed | errors)
    yield from _times(found, scopes, seen, net, "ttft_")
    if traces:
        traces.latency(None, seen, "ttft_")


def _times(
    found: Digest, scopes: Scopes, seen: Timed, net: Timed, prefix: str = ""
) -> Iterator[None]:
    deadline_ms = found.manifest.plan.timeout_s * 1000
    for window, scope in scopes.items():
        for readings, times in ((found.seen, seen), (found.net, net)):
            for name, reading in percentiles(times, scope, deadline_ms).items():
                if prefix + name in METRICS:
                    readings[Key(prefix + name, window)] = reading
        yield


def _calls(found: Digest, ledger: Ledger, scopes: Scopes, traces: Traces | None) -> Iterator[None]:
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
            key = Key("amplification", window, dependency=dependency)
            for readings, requests in ((found.seen, every), (found.net, sent)):
                if (counts := np.diff(requests.within(scope)[1])).any():
                    readings[key] = per_request(calls, counts, hidden)
        if traces:
            traces.calls(dependency, at_s)
        yield


def _stages(found: Digest, ledger: Ledger, scopes: Scopes, traces: Traces | None) -> Iterator[None]:
    deadline_ms = ledger.outline.timeout_s * 1000
    for runs in stage_runs(ledger):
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
            for readings, own in ((found.seen, seen), (found.net, net)):
                readings.update({Key(m, window, runs.stage): r for m, r in own.items()})
                _put(readings, Key("error_rate", window, runs.stage), failed)
        if traces:
            traces.latency(runs.stage, runs.seen_ms)


def _memory(found: Digest, ledger: Ledger, scopes: Scopes) -> None:
    for window, scope in scopes.items():
        requests = ledger.select(scope)
        for metric, measure, sd in (
            ("peak_memory", peak_memory(requests), _PEAK_SD),
            ("memory_growth", memory_growth(requests), _GROWTH_SD_BYTES),
        ):
            if isinstance(measure, Measure):
                key = Key(metric, window)
                found.seen[key] = found.net[key] = Reading(measure.observed, least_variance=sd**2)


def _recovery(found: Digest, ledger: Ledger) -> None:
    net = recoveries(ledger, trouble_is="well")
    for readings, by_fault in ((found.seen, recoveries(ledger)), (found.net, net)):
        for fault, recovery in by_fault.items():
            if not recovery.obstacle:
                took_s = recovery.at_least_s
                readings[Key("recovery", fault)] = Reading(
                    took_s,
                    least_variance=_RECOVERY_SD_S**2 + (_RECOVERY_SD * took_s) ** 2,
                    at_least=not recovery.recovered,
                )
    found.never_recovered.update(
        f for f, r in net.items() if r.state(DEFAULT_PATIENCE_S) == "never"
    )
