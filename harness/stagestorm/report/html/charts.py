"""What each chart and bar on the time axis shows. `plots.js` only draws it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from stagestorm.outcomes import Outcome
from stagestorm.plan.target import TARGET
from stagestorm.record.manifest import Outline
from stagestorm.record.tables import Floats
from stagestorm.report.html.bins import OTHERS, PERCENTS, Grid
from stagestorm.report.html.page import MAX_NAME, shown
from stagestorm.report.html.totals import ON, SERVER_TARGET, BinnedTotals, StateSpan, thin_to_fit

_MAX_CHANGES = 50_000
_MAX_FAULT_ROWS = 4
_MAX_BREAKER_ROWS = 16
_MERGED = " Changes too close together to draw are merged."

HARNESS_ROLES = ("coordinator", "generator", "proxy")

_MAX_SERIES = 6


@dataclass(frozen=True)
class Lane:
    name: str
    about: str
    row: int
    spans: list[StateSpan]


def phase_lanes(outline: Outline, end_s: float) -> list[Lane]:
    return [
        _lane(phase.name, phase.description, 0, [(phase.start_s, min(phase.end_s, end_s), ON)])
        for phase in outline.phases
        if phase.start_s < end_s
    ]


def fault_lanes(totals: BinnedTotals, outline: Outline, end_s: float) -> tuple[list[Lane], str]:
    """A lane for each fault's real intervals, and a remark. Overlapping ones get separate rows."""
    thin_to_fit(totals.faults.values(), _MAX_CHANGES)
    about = {fault.name: fault.description for fault in outline.faults}
    spans = {name: found for name, h in totals.faults.items() if (found := h.spans(end_s))}
    lanes, free_at_s = [], [0.0] * _MAX_FAULT_ROWS
    for name, own in sorted(spans.items(), key=lambda entry: entry[1][0]):
        free = (row for row, at_s in enumerate(free_at_s) if at_s <= own[0][0])
        row = next(free, free_at_s.index(min(free_at_s)))
        free_at_s[row] = max(free_at_s[row], own[-1][1])
        lanes.append(_lane(name, about.get(name, ""), row, own))
    return lanes, _MERGED * any(history.merged for history in totals.faults.values())


def breaker_lanes(totals: BinnedTotals, end_s: float) -> tuple[list[Lane], str]:
    """A lane for each actor's breaker, and a remark. If too many, it keeps those open longest."""
    breakers = totals.breakers
    open_s = {key: sum(b - a for a, b, _ in h.spans(end_s)) for key, h in breakers.items()}
    seen, places = Counter[str](), {}
    for key in sorted(breakers, key=lambda key: -open_s[key]):
        places[key] = seen[key[0]]
        seen[key[0]] += 1
    kept = sorted(places, key=places.__getitem__)[:_MAX_BREAKER_ROWS]
    kept.sort(key=lambda key: (key[0], key[1] or 0))
    thin_to_fit((breakers[key] for key in kept), _MAX_CHANGES)
    lanes = [
        _lane(_breaker_name(*key), "", row, breakers[key].spans(end_s))
        for row, key in enumerate(kept)
    ]
    remark = _MERGED * any(breakers[key].merged for key in kept)
    if len(kept) < len(breakers):
        of = f"{'over ' * totals.breakers_left_out}{len(breakers)}"
        remark += f" Of {of}, these {len(kept)} were open longest, taking each name in turn."
    return lanes, remark


def _breaker_name(breaker: str, actor: int | None) -> str:
    return breaker if actor is None else f"{breaker} in actor-{actor}"


def _lane(name: str, about: str, row: int, spans: list[StateSpan]) -> Lane:
    return Lane(shown(name, MAX_NAME), shown(about, MAX_NAME), row, spans)


@dataclass(frozen=True)
class Series:
    name: str
    values: list[float | None]
    look: str = ""
    """A style from `looks.js`. If it is empty, the series gets the next default style."""


@dataclass(frozen=True)
class Chart:
    """If there is nothing to draw, `about` says why."""

    key: str
    title: str
    about: str
    unit: Literal["per_s", "ms", "bytes", "percent", "count", ""] = ""
    kind: Literal["lines", "log", "shares", "lanes", "against_load"] = "lines"
    series: list[Series] = field(default_factory=list)
    lanes: list[Lane] = field(default_factory=list)
    x: list[float | None] = field(default_factory=list)
    """The x values of a chart that is not on the time axis."""


@dataclass(frozen=True)
class TimelineCharts:
    edges_s: list[float]
    end_s: float
    warmup_s: float
    phases: list[Lane]
    faults: list[Lane]
    remark: str
    charts: list[Chart]
    health: list[Chart]


def series(name: str, values: Floats, look: str = "") -> Series:
    return Series(shown(name, MAX_NAME), rounded(values), look)


def rounded(values: Floats) -> list[float | None]:
    """Rounds the values to keep the JSON short. A gap is None, and counts stay exact."""
    return [
        None if not math.isfinite(v) else round(v) if v >= 1000 else float(f"{v:.4g}")
        for v in values.tolist()
    ]


def timeline(totals: BinnedTotals, outline: Outline, now_s: float | None = None) -> TimelineCharts:
    """Give `now_s` for a run in progress. Only the bins that have ended are then drawn."""
    bins = totals.bins
    count = bins.count if now_s is None else min(bins.count, int(now_s / bins.width_s))
    seen_s = end_s = bins.end_s
    if now_s is not None:
        seen_s, end_s = now_s, max(now_s, min(outline.duration_s, max(120.0, 2 * now_s)))
    view = _ChartBuilder(totals, outline, count)
    faults, remark = fault_lanes(totals, outline, seen_s)
    charts = [view.load(), view.latency(), view.outcomes(), view.breakers(seen_s)]
    charts += [view.fallbacks(), view.refusals(), view.memory(), *view.stages()]
    edges_s = [round(edge_s, 6) for edge_s in bins.edges_s[: count + 1].tolist()]
    phases = phase_lanes(outline, end_s)
    return TimelineCharts(
        edges_s, end_s, outline.warmup_s, phases, faults, remark, charts, view.health()
    )


class _ChartBuilder:
    def __init__(self, totals: BinnedTotals, outline: Outline, count: int) -> None:
        self._totals, self._outline, self._count = totals, outline, count
        self._widths_s = np.diff(totals.bins.edges_s)[:count]

    def load(self) -> Chart:
        none = np.zeros(self._count)
        offered = sum(self._per_s(self._totals.outcomes).values(), none)
        goodput = self._per_s(self._totals.goodput).get("goodput", none)
        about = "Requests by when they were due, and good answers by when they came."
        if planned := self._of(self._totals.planned_per_s):
            offered = planned["planned"]
            about = "The rate that the schedule asks for, and good answers by when they came."
        if self._outline.closed_loop:
            about += " The loop is closed, so a slow target is offered less."
        lines = [series("offered", offered, "offered"), series("goodput", goodput, "goodput")]
        return Chart("load", "Offered load and goodput", about, "per_s", series=lines)

    def latency(self) -> Chart:
        found = self._totals.latencies.percentiles()[:, : self._count]
        if np.isnan(found).all():
            return Chart("latency", "Latency", "No request was answered or timed out.")
        lines = [series(f"P{p}", row, f"p{p}") for p, row in zip(PERCENTS, found, strict=True)]
        about = "Answers, timeouts and slow errors, by when they were due. Log scale."
        return Chart("latency", "Latency", about, "ms", "log", lines)

    def outcomes(self) -> Chart:
        counts = self._of(self._totals.outcomes)
        bars = [series(str(o), counts[o], str(o)) for o in Outcome if o in counts]
        about = "Shares of the requests due. A rare outcome is drawn tall enough to see."
        about = about if bars else "No request has ended."
        return Chart("outcomes", "Outcomes", about, "count", "shares", bars)

    def breakers(self, end_s: float) -> Chart:
        lanes, remark = breaker_lanes(self._totals, end_s)
        about = f"Each actor has its own.{remark}" if lanes else "No breaker reported a change."
        return Chart("breakers", "Breaker states", about, kind="lanes", lanes=lanes)

    def fallbacks(self) -> Chart:
        about = "By stage, and the tier that answered."
        if not (rates := self._per_s(self._totals.fallbacks)):
            about = "No fallback was reported."
            if (degraded := self._per_s(self._totals.outcomes).get(Outcome.DEGRADED)) is not None:
                about, rates = "No event names their tier.", {"degraded answers": degraded}
        lines = _largest({name or "unnamed": rate for name, rate in rates.items()}, np.add)
        return Chart("fallbacks", "Fallbacks", about, "per_s", series=lines)

    def refusals(self) -> Chart:
        rates = self._per_s(self._totals.refusals)
        if self._outline.remote and TARGET in rates:
            rates.pop(SERVER_TARGET, None)  # The proxy in front of it counted the same replies.
        lines = _largest({f"429 from {name}": rate for name, rate in rates.items()}, np.add)
        about = "Replies with status 429." if lines else "No reply had status 429."
        if not (lines or self._outline.counted or self._outline.remote):
            about = "429s were not measured: the plan declares no HTTP dependency."
        if retries := self._per_s(self._totals.retries):
            about += " Retries are those that the pipeline reported, for any cause."
            lines.append(series("retries", retries["retries"], "aside"))
        return Chart("refusals", "429s and retries", about, "per_s", series=lines)

    def memory(self) -> Chart:
        rss_bytes = self._of(self._totals.rss_bytes)
        remote = self._outline.remote
        actors = {} if remote else self._with_role(rss_bytes, "actor")
        if len(actors) > _MAX_SERIES // 2:
            stacked = np.array(list(actors.values()))
            actors = {
                f"largest of {len(actors)} actors": np.fmax.reduce(stacked),
                "smallest actor": np.fmin.reduce(stacked),
            }
        services = self._with_role(rss_bytes, "service")
        lines = [series(name, values) for name, values in actors.items()]
        lines += _largest(services, np.fmax, _MAX_SERIES - len(lines))
        about = "The resident size of each process." if lines else "It was not sampled."
        if remote:
            about += " A server's memory is seen only if the plan starts it as a service."
        return Chart("memory", "Memory", about, "bytes", series=lines)

    def stages(self) -> list[Chart]:
        means_ms = self._means(self._totals.stage_ms, self._totals.stage_runs)
        about = "The mean of the runs that began then, failed ones too. Log scale."
        lines = _largest(means_ms, np.fmax)
        return [Chart("stages", "Time in each stage", about, "ms", "log", lines)] if lines else []

    def health(self) -> list[Chart]:
        lags = [series(name, values) for name, values in self._of(self._totals.lag_ms).items()]
        cpu = self._means(self._totals.cpu_percent, self._totals.cpu_samples)
        busiest = [
            series(role, np.fmax.reduce(np.array(list(own.values()))))
            for role in (*HARNESS_ROLES, "actor", "service")
            if (own := self._with_role(cpu, role))
        ]
        about_lag = "The worst of each moment. Log scale."
        about_cpu = "The busiest process of each kind. 100% is one core."
        charts = [
            Chart("lag", "Lag", about_lag, "ms", "log", lags),
            Chart("cpu", "CPU", about_cpu, "percent", series=busiest),
        ]
        return [chart for chart in charts if chart.series]

    def _of(self, grid: Grid) -> dict[str, Floats]:
        return {name: values[: self._count] for name, values in grid.series().items()}

    def _per_s(self, grid: Grid) -> dict[str, Floats]:
        return {name: counts / self._widths_s for name, counts in self._of(grid).items()}

    def _means(self, sums: Grid, counts: Grid) -> dict[str, Floats]:
        totals = self._of(sums)
        return {k: totals[k] / np.where(n, n, np.nan) for k, n in self._of(counts).items()}

    def _with_role(self, values: Mapping[str, Floats], role: str) -> dict[str, Floats]:
        return {name: v for name, v in values.items() if self._totals.roles.get(name) == role}


def _largest(named: Mapping[str, Floats], fold: np.ufunc, limit: int = _MAX_SERIES) -> list[Series]:
    """Keeps the series with the highest peaks, and folds any beyond `limit` into one."""
    if len(named) <= limit:
        return [series(name, values) for name, values in named.items()]
    peaks = {name: np.fmax.reduce(values, initial=0) for name, values in named.items()}
    kept = sorted(named.keys() - {OTHERS}, key=lambda name: (-peaks[name], name))[: limit - 1]
    rest = np.array([values for name, values in named.items() if name not in kept])
    label = "all others" if fold is np.add else "highest of the others"
    return [*(series(n, named[n]) for n in sorted(kept)), series(label, fold.reduce(rest), "aside")]
