"""A comparison as one offline page, with both sides on each chart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from stagestorm.record.manifest import Outline
from stagestorm.report.html.charts import Chart, Lane, TimelineCharts, phase_lanes, series
from stagestorm.report.html.page import MAX_NAME, render_page, shown
from stagestorm.report.html.totals import ON
from stagestorm.search.compare import views
from stagestorm.search.compare.comparison import Comparison
from stagestorm.search.compare.digest import ChartLines, RowKey

_Unit = Literal["per_s", "ms", "bytes", "percent"]
_CHARTS: dict[str, tuple[str, str, _Unit]] = {
    "p50": ("P50 latency", "By when requests were due. Log scale.", "ms"),
    "p95": ("P95 latency", "Log scale.", "ms"),
    "p99": ("P99 latency", "Log scale.", "ms"),
    "goodput": ("Goodput", "Good answers, by when they came.", "per_s"),
    "error_rate": ("Error rate", "Errors, timeouts and lost requests.", "percent"),
    "wrong_rate": ("Wrong answers", "", "percent"),
    "degraded_rate": ("Answers by fallback", "", "percent"),
    "peak_memory": ("Memory", "The largest actor.", "bytes"),
}
_FIRST_TOKEN = {"ttft_p50": "P50 time to first token", "ttft_p95": "P95 time to first token"}
_MAX_RUNS_DRAWN = 5
_MAX_STAGES_DRAWN = 8
_MAX_FAULT_ROWS = 4


def page(found: Comparison, charts: Mapping[Path, ChartLines]) -> str:
    (rows, more), every = views.main_rows(found), views.in_order(found)
    return render_page(
        "compare.html.jinja",
        "compare.js",
        found=found,
        answer=views.ANSWERS[found.verdict],
        overview=views.overview(found),
        foremost=views.table(rows),
        more=more,
        windows=views.table([row for row in every if not row.key.stage]),
        stages=views.table([row for row in every if row.key.stage]),
        timeline=_timeline(found, charts) if found.rows else None,
        most_runs=_MAX_RUNS_DRAWN,
    )


def _timeline(found: Comparison, charts: Mapping[Path, ChartLines]) -> TimelineCharts:
    outline, edges_s = found.a[0].manifest.plan, charts[found.a[0].folder].edges_s
    drawn = {
        f"{side}{number if len(runs) > 1 else ''}": charts[run.folder]
        for side, runs in (("A", found.a), ("B", found.b))
        for number, run in enumerate(runs[:_MAX_RUNS_DRAWN], 1)
    }
    # The rows are worst first, so the stages that changed are among those drawn.
    keys = [row.key for row in found.rows]
    stages = list(dict.fromkeys(key.stage for key in keys if key.stage))
    of_requests = [_chart(drawn, metric, None, *about) for metric, about in _CHARTS.items()]
    of_stages = [
        _chart(drawn, "p95", stage, f"P95 of stage {stage}", "Log scale.", "ms")
        for stage in stages[:_MAX_STAGES_DRAWN]
    ]
    of_tokens = [
        _chart(drawn, metric, None, title, "Log scale.", "ms")
        for metric, title in _FIRST_TOKEN.items()
        if RowKey(metric) in keys
    ]
    dependencies = list(dict.fromkeys(key.dependency for key in keys if key.dependency))
    of_calls = [
        _chart(drawn, "calls", name, f"Calls to {name}", "By when they arrived.", "per_s")
        for name in dependencies[:_MAX_STAGES_DRAWN]
    ]
    end_s = float(edges_s[-1])
    return TimelineCharts(
        edges_s=edges_s.round(6).tolist(),
        end_s=end_s,
        warmup_s=outline.warmup_s,
        phases=phase_lanes(outline, end_s),
        faults=_planned_faults(outline),
        remark="",
        charts=[chart for chart in (*of_requests, *of_tokens, *of_calls, *of_stages) if chart],
        health=[],
    )


def _chart(
    drawn: Mapping[str, ChartLines],
    metric: str,
    subject: str | None,
    title: str,
    about: str,
    unit: _Unit,
) -> Chart | None:
    """`subject` is a stage or a dependency. Returns None if the chart would show only zeros."""
    key = metric, subject
    lines = {name: run.lines[key] for name, run in drawn.items() if key in run.lines}
    if not any(np.nan_to_num(values).any() for values in lines.values()):
        return None
    return Chart(
        key=shown(f"{metric} {subject}" if subject else metric),
        title=shown(title, MAX_NAME),
        about=about,
        unit=unit,
        kind="log" if unit == "ms" else "lines",
        series=[series(name, values, look=name[0]) for name, values in lines.items()],
    )


def _planned_faults(outline: Outline) -> list[Lane]:
    lanes = []
    for index, fault in enumerate(outline.faults):
        spans = [(start_s, end_s, ON) for start_s, end_s in fault.intervals]
        lanes.append(Lane(shown(fault.name, MAX_NAME), "", index % _MAX_FAULT_ROWS, spans))
    return lanes
