"""The chart of latency against load. It shows the knee, and marks times with faults separately."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from stagestorm.judge.summary import Summary
from stagestorm.record.manifest import Outline
from stagestorm.record.tables import Floats, Mask
from stagestorm.report.html.bins import PERCENTS, ExactLatencies
from stagestorm.report.html.charts import Chart, Lane, rounded, series
from stagestorm.report.html.totals import BinnedTotals

# With fewer requests, a stretch's rate would mostly be random variation.
_MIN_FOR_A_RATE = 80
_ONE_LEVEL = 1.4
_TITLE = "Latency against load"


def against_load(
    totals: BinnedTotals,
    latencies: ExactLatencies,
    outline: Outline,
    summary: Summary,
    faults: Sequence[Lane],
) -> Chart:
    edges_s = totals.bins.edges_s
    widths_s = np.diff(edges_s)
    due = sum(totals.outcomes.series().values(), np.zeros(len(widths_s)))

    def rate(bins: Sequence[int]) -> float:
        return float(due[list(bins)].sum() / widths_s[list(bins)].sum())

    disturbed = _disturbed(edges_s, faults, summary)
    fault_free: list[list[int]] = []
    in_faults: list[list[int]] = []
    for stretch in _stretches(edges_s, due, disturbed, outline):
        (in_faults if disturbed[stretch[0]] else fault_free).append(stretch)
    levels: list[list[int]] = []
    lowest = 0.0
    for stretch in sorted(fault_free, key=rate):
        if rate(stretch) > lowest * _ONE_LEVEL:
            lowest = rate(stretch)
            levels.append([])
        levels[-1] += stretch

    gap = np.nan
    points = [(rate(bins), *latencies.pooled(bins), gap) for bins in levels]
    points += [(rate(bins), gap, gap, gap, latencies.pooled(bins)[1]) for bins in in_faults]
    points = sorted((p for p in points if not np.isnan(p[1:]).all()), key=lambda p: p[0])
    if not points:
        about = "No request ended under load."
        return Chart("against-load", _TITLE, about, kind="against_load")
    rates, *columns = np.array(points).T
    names = [*((f"P{p}", f"p{p}") for p in PERCENTS), ("P95 in or after a fault", "marks")]
    lines = [
        series(name, values, look)
        for (name, look), values in zip(names, columns, strict=True)
        if not np.isnan(values).all()
    ]
    about = "Lines pool times of similar load with no fault. Slow errors count. Log scales."
    return Chart("against-load", _TITLE, about, "ms", "against_load", lines, x=rounded(rates))


def _disturbed(edges_s: Floats, faults: Sequence[Lane], summary: Summary) -> Mask:
    """The bins from each fault's start until the target was seen to recover from it."""
    marked = np.zeros(len(edges_s) - 1, dtype=bool)
    starts_s = [fault.spans[0][0] for fault in faults]
    for fault in faults:
        start_s, end_s = fault.spans[0][0], fault.spans[-1][1]
        window = summary.windows.get(fault.name)
        if window and window.recovery_s is not None:
            end_s += window.recovery_s
        else:
            end_s = min((at_s for at_s in starts_s if at_s > end_s), default=np.inf)
        # Requests that were in flight when it began were due in the bin before.
        marked |= (edges_s[1:] + np.diff(edges_s) / 2 > start_s) & (edges_s[:-1] < end_s)
    return marked


def _stretches(
    edges_s: Floats, due: Floats, disturbed: Mask, outline: Outline
) -> Iterator[list[int]]:
    """Yields consecutive bins that share a phase and a fault state, with enough for a rate."""
    middles_s = (edges_s[1:] + edges_s[:-1]) / 2
    phases = np.searchsorted([phase.end_s for phase in outline.phases], middles_s)
    loaded = np.flatnonzero((middles_s >= outline.warmup_s) & (middles_s < outline.duration_s))
    for _, alike in groupby(loaded.tolist(), lambda index: (phases[index], disturbed[index])):
        bins = list(alike)
        left, held, stretch = due[bins].sum(), 0.0, []
        for index in bins:
            stretch.append(index)
            held, left = held + due[index], left - due[index]
            if min(held, left) >= _MIN_FOR_A_RATE:
                yield stretch
                held, stretch = 0.0, []
        if held:
            yield stretch
