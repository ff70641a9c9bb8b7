"""The kinds of panel. Each takes what it `shows` and what `bad` looks like, for its description."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    heatmap,
    prometheus,
    stat,
    statetimeline,
    timeseries,
)
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode, HeatmapColorScale
from grafana_foundation_sdk.models.prometheus import PromQueryFormat, QueryEditorMode

DATASOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = stat.Panel | timeseries.Panel | statetimeline.Panel | heatmap.Panel
P = TypeVar("P", stat.Panel, timeseries.Panel, statetimeline.Panel, heatmap.Panel)

# A series of one of these names has the same colour on every board.
_COLOURS = {
    "ok": "green",
    "degraded": "yellow",
    "blocked": "blue",
    "wrong": "purple",
    "error": "red",
    "timeout": "orange",
    "lost": "dark-red",
    "unsent": "#8e8e8e",
    "offered": "text",
    "goodput": "green",
    "achieved": "blue",
    "limit": "red",
    "P50": "green",
    "P95": "orange",
    "P99": "red",
}
_OUTCOMES = tuple(_COLOURS)[:8]


def number(
    title: str,
    shows: str,
    bad: str,
    query: str,
    unit: str = "short",
    *,
    steps: Mapping[float | None, str] | None = None,
    legend: str = "",
    empty: str = "-",
    width: int = 4,
) -> stat.Panel:
    """One figure for the whole run or, with a `legend`, a tile for each series."""
    panel = (
        _described(stat.Panel(), title, shows, bad)
        .with_target(_query(query, legend or title).instant())
        .unit(unit)
        .no_value(empty)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .text_mode(
            kinds.BigValueTextMode.VALUE_AND_NAME if legend else kinds.BigValueTextMode.VALUE
        )
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.THRESHOLDS))
        .thresholds(
            dashboard.ThresholdsConfig()
            .mode(models.ThresholdsMode.ABSOLUTE)
            .steps([models.Threshold(*step) for step in (steps or {None: "text"}).items()])
        )
        .span(width)
        .height(8 if legend else 4)
    )
    # Rounded to whole percents, 99.6% would pass for all.
    return panel.decimals(2) if unit == "percentunit" else panel


def chart(
    title: str,
    shows: str,
    bad: str,
    queries: Mapping[str, str],
    unit: str,
    *,
    stacked: bool = False,
    signed: bool = False,
    empty: str = "No data",
    width: int = 12,
) -> timeseries.Panel:
    """`queries` are by legend."""
    stacking = kinds.StackingMode.NORMAL if stacked else kinds.StackingMode.NONE
    panel = (
        _described(timeseries.Panel(), title, shows, bad)
        .targets(_ranges(queries))
        .unit(unit)
        .no_value(empty)
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC))
        .line_width(1 if stacked else 2)
        .fill_opacity(60 if stacked else 0)
        .stacking(common.StackingConfig().mode(stacking))
        .legend(
            _legend(kinds.LegendDisplayMode.TABLE, kinds.LegendPlacement.RIGHT).calcs(["max"])
            if width == 24
            else _legend(kinds.LegendDisplayMode.LIST, kinds.LegendPlacement.BOTTOM)
        )
        .tooltip(
            common.VizTooltipOptions()
            .mode(kinds.TooltipDisplayMode.MULTI)
            .sort(kinds.SortOrder.DESCENDING)
        )
        .span(width)
        .height(8)
    )
    for name in _OUTCOMES if "{{outcome}}" in queries else queries:
        if name in _COLOURS:
            colour = {"mode": "fixed", "fixedColor": _COLOURS[name]}
            # Not `byName`, whose options are a string where Grafana's schema wants an object.
            matcher = models.MatcherConfig("byNames", {"mode": "include", "names": [name]})
            panel.with_override(matcher, [models.DynamicConfigValue("color", colour)])
    return panel if signed else panel.min(0)


def timeline(
    title: str,
    shows: str,
    bad: str,
    queries: Mapping[str, str],
    states: Mapping[int, tuple[str, str]],
    *,
    empty: str = "No data",
) -> statetimeline.Panel:
    """`states` gives each value its name and colour."""
    results = {
        str(value): models.ValueMappingResult(text, colour, index=index)
        for index, (value, (text, colour)) in enumerate(states.items())
    }
    return (
        _described(statetimeline.Panel(), title, shows, bad)
        .targets(_ranges(queries))
        .unit("none")
        .no_value(empty)
        .mappings([models.ValueMap(results)])
        # Coloured by thresholds, as is the default, the states would be named by them too.
        .color_scheme(
            dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("text")
        )
        .merge_values(True)
        .show_value(kinds.VisibilityMode.NEVER)
        .legend(_legend(kinds.LegendDisplayMode.LIST, kinds.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.SINGLE))
        .span(24)
        .height(7)
    )


def spread(title: str, shows: str, bad: str, buckets: str) -> heatmap.Panel:
    """A histogram of seconds over time."""
    return (
        _described(heatmap.Panel(), title, shows, bad)
        .with_target(_query(buckets, "{{le}}").range().format(PromQueryFormat.HEATMAP))
        .calculate(False)
        .y_axis(heatmap.YAxisConfig().unit("s"))
        .cell_values(heatmap.CellValues().unit("reqps"))
        .cell_gap(0)
        .color(
            heatmap.HeatmapColorOptions()
            .mode(HeatmapColorMode.SCHEME)
            .scale(HeatmapColorScale.EXPONENTIAL)
            .scheme("Oranges")
            .fill("dark-orange")
            .exponent(0.5)
            .steps(64)
        )
        .tooltip(heatmap.HeatmapTooltip().mode(kinds.TooltipDisplayMode.SINGLE))
        .show_legend()
        .span(12)
        .height(8)
    )


def _described(panel: P, title: str, shows: str, bad: str) -> P:
    return panel.title(title).description(f"{shows}\n\n**Bad:** {bad}").datasource(DATASOURCE)


def _query(expr: str, legend: str, ref: str = "A") -> prometheus.Dataquery:
    query = prometheus.Dataquery().datasource(DATASOURCE).editor_mode(QueryEditorMode.CODE)
    return query.expr(expr).legend_format(legend).ref_id(ref)


def _ranges(queries: Mapping[str, str]) -> list[Builder[Dataquery]]:
    return [
        _query(expr, legend, ref).range()
        for ref, (legend, expr) in zip(ascii_uppercase, queries.items(), strict=False)
    ]


def _legend(mode: kinds.LegendDisplayMode, at: kinds.LegendPlacement) -> common.VizLegendOptions:
    return common.VizLegendOptions().show_legend(True).display_mode(mode).placement(at)
