"""Shows a capacity search as terminal lines, a table and an HTML page."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from stagestorm.record.tables import Floats
from stagestorm.report.html import REPORT
from stagestorm.report.html.charts import Chart, rounded, series
from stagestorm.report.html.page import render_page
from stagestorm.report.tables import TextTable, percentile_cells
from stagestorm.search.capacity.conclusion import CapacityReport, CapacityTrial, per_s
from stagestorm.search.capacity.planning import Criteria
from stagestorm.search.capacity.steps import TrialResult, TrialSpec
from stagestorm.units import format_ms, format_s

_BAR_WIDTH = 20
_MIN_ANNOUNCED_S = 5


def opening_lines(criteria: Criteria) -> Iterator[str]:
    yield "A rate holds if:"
    yield from (f"  {text}" for text in criteria.applied)
    if criteria.left_out:
        yield "Left out:"
        yield from (f"  {left.text}: {left.why}" for left in criteria.left_out)


def waiting_lines(spec: TrialSpec) -> Iterator[str]:
    """Announces a wait or a hold, which is long enough to look like a hang."""
    if spec.rest_s >= _MIN_ANNOUNCED_S:
        yield f"Waiting {format_s(spec.rest_s)}, in case earlier trials have spent a quota."
    if spec.hold:
        yield f"Holding {per_s(spec.rate_per_s)} for {format_s(spec.duration_s)}."


def progress_line(number: int, trial: CapacityTrial, left_s: float) -> str:
    why = f" ({trial.reasons[0].rstrip('.')})" if trial.reasons else ""
    return (
        f"Trial {number}: {per_s(trial.rate_per_s)} for {format_s(trial.duration_s)}: "
        f"{_result_text(trial)}{why}. {left_s:.0f}s of the budget left."
    )


def closing_lines(capacity: CapacityReport) -> Iterator[str]:
    yield from capacity.notes
    if capacity.gave_way:
        yield f"First to give way was {capacity.gave_way.text}."
    if capacity.left_out:
        yield f"Left out: {'; '.join(left.text for left in capacity.left_out)}."


def trials_table(capacity: CapacityReport) -> TextTable:
    rows = [
        [
            per_s(trial.rate_per_s),
            str(number),
            format_s(trial.duration_s),
            per_s(trial.full_per_s),
            *percentile_cells(trial.latency_ms),
            _result_text(trial),
        ]
        for number, trial in _by_rate(capacity)
    ]
    return TextTable(
        ["offered", "trial", "length", "full answers", "P50", "P95", "P99", "what"], rows
    )


def chart_lines(capacity: CapacityReport) -> Iterator[str]:
    """Bars of full answers and of P95, for each rate."""
    rates, fulls, _, p95s_ms, _ = _curves(capacity)
    yield f"{'offered':>9}  {'full answers':<{_BAR_WIDTH + 10}}  P95"
    for rate, full, p95_ms in zip(rates, fulls, np.nan_to_num(p95s_ms), strict=True):
        good = f"{_bar(full, fulls.max())} {per_s(full)}"
        slow = f"{_bar(p95_ms, np.nanmax(p95s_ms))} {format_ms(p95_ms)}" if p95_ms else "-"
        yield f"{per_s(rate):>9}  {good:<{_BAR_WIDTH + 10}}  {slow}"


def page(capacity: CapacityReport) -> str:
    rates, fulls, *latencies = _curves(capacity)
    x = rounded(rates)
    lines = [series(f"P{p}", ms, f"p{p}") for p, ms in zip((50, 95, 99), latencies, strict=True)]
    flows = [series("offered", rates, "offered"), series("full answers", fulls, "goodput")]
    about = "The median of a rate's holds, or of its trials. The limit is shaded. Log scales."
    charts = [
        Chart("latency", "Latency", about, "ms", "against_load", lines if x else [], x=x),
        Chart("goodput", "Full answers", about, "per_s", "against_load", flows if x else [], x=x),
    ]
    return render_page(
        "capacity.html.jinja",
        "capacity.js",
        capacity=capacity,
        data={"charts": charts, "edge": [capacity.rate_per_s, capacity.broke_at_per_s]},
        table=trials_table(capacity),
        trials=[trial for _, trial in _by_rate(capacity)],
        per_s=per_s,
        report=REPORT,
    )


def _result_text(trial: CapacityTrial) -> str:
    words = {TrialResult.HARNESS: "harness saturated", TrialResult.TOO_SHORT: "too short"}
    how = " as a scout" * trial.scout + " narrowly" * trial.narrow
    return words.get(trial.result, str(trial.result)) + how


def _by_rate(capacity: CapacityReport) -> list[tuple[int, CapacityTrial]]:
    return sorted(enumerate(capacity.trials, 1), key=lambda entry: entry[1].rate_per_s)


def _curves(capacity: CapacityReport) -> Floats:
    """Rows of rates, full answers, P50, P95 and P99, with NaN where nothing was answered."""
    held = {trial.rate_per_s for trial in capacity.trials if trial.hold}
    rows = [
        (t.rate_per_s, t.full_per_s, t.latency_ms.p50, t.latency_ms.p95, t.latency_ms.p99)
        for t in capacity.trials
        if t.hold or t.rate_per_s not in held
    ]
    frame = pd.DataFrame(rows, columns=range(5), dtype=float)
    return frame.groupby(0).median().reset_index().to_numpy(float).T


def _bar(value: float, most: float) -> str:
    return "█" * max(1, round(_BAR_WIDTH * value / most)) if value else ""
