"""The kinds of panel, each with the options that the SDK leaves at unusable defaults."""

from __future__ import annotations

from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import barchart, common, dashboard, heatmap, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    FieldColorModeId,
    Threshold,
    ThresholdsMode,
)
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode, HeatmapColorScale
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATASOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
EXPERT_SCRAPE = "1m"  # Grafana derives $__rate_interval from a query's interval, which must cover this scrape.

_Panel = TypeVar("_Panel", timeseries.Panel, stat.Panel, table.Panel, heatmap.Panel, barchart.Panel)


def over_time(expr: str, legend: str) -> prometheus.Dataquery:
    return _query(expr).range().format(PromQueryFormat.TIME_SERIES).legend_format(legend)


def rows(expr: str) -> prometheus.Dataquery:
    return _query(expr).instant().format(PromQueryFormat.TABLE)


def transformation(name: str, **options: Any) -> DataTransformerConfig:
    return DataTransformerConfig(id_val=name, options=options)


def as_numbers(*labels: str) -> DataTransformerConfig:
    conversions = [{"targetField": label, "destinationType": "number"} for label in labels]
    return transformation("convertFieldType", conversions=conversions)


def sorted_by(field: str) -> DataTransformerConfig:
    return transformation("sortBy", sort=[{"field": field}])


def graph(title: str, description: str, unit: str, lines: Mapping[str, str], width: int = 8) -> timeseries.Panel:
    """`lines` has a query for each legend."""
    return (
        _panel(timeseries.Panel(), title, description, *(over_time(expr, legend) for legend, expr in lines.items()))
        .unit(unit)
        .span(width)
        .legend(_legend(show=True))
        .tooltip(_tooltip())
        .line_width(1)
        .show_points(kinds.VisibilityMode.NEVER)
    )


def number(
    title: str, description: str, unit: str, expr: str, legend: str = "", alarm: str | None = None, width: int = 6
) -> stat.Panel:
    """It takes the colour `alarm` from 1 upwards."""
    steps = [Threshold(None, "green"), Threshold(1, alarm)] if alarm else [Threshold(None, "text")]
    return (
        _panel(stat.Panel(), title, description, _query(expr).instant().legend_format(legend or title))
        .unit(unit)
        .span(width)
        .height(4)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .orientation(kinds.VizOrientation.AUTO)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.THRESHOLDS))
    )


def listing(title: str, description: str, labels: Mapping[str, str], columns: Mapping[str, str]) -> table.Panel:
    """`labels` has a heading for each label that tells rows apart, and `columns` a query for each further heading."""
    values = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]] if len(columns) > 1 else ["Value"]
    headings = {**labels, **dict(zip(values, columns, strict=True))}
    arranged = transformation(
        "organize",
        excludeByName={"Time": True},
        indexByName={field: index for index, field in enumerate(headings)},
        renameByName=headings,
    )
    panel = _panel(table.Panel(), title, description, *map(rows, columns.values()))
    return panel.unit("short").span(24).filterable(True).transformations([transformation("merge"), arranged])


def bars(title: str, description: str, unit: str, expr: str, label: str) -> barchart.Panel:
    """The present values, in the numeric order of a label."""
    fields = transformation("organize", excludeByName={"Time": True}, renameByName={"Value": title})
    return (
        _panel(barchart.Panel(), title, description, rows(expr))
        .span(8)
        .unit(unit)
        .override_by_name(label, [DynamicConfigValue("unit", "none")])
        .transformations([as_numbers(label), sorted_by(label), fields])
        .x_field(label)
        .show_value(kinds.VisibilityMode.NEVER)
        .legend(_legend(show=False))
        .tooltip(_tooltip())
    )


def load_map(title: str, description: str, query: prometheus.Dataquery, axis: str) -> heatmap.Panel:
    """Each series, or each column after the first, is one row of cells."""
    colours = (
        heatmap.HeatmapColorOptions()
        .mode(HeatmapColorMode.SCHEME)
        .scheme("Viridis")
        .fill("dark-orange")
        .scale(HeatmapColorScale.EXPONENTIAL)
        .exponent(0.5)
        .steps(64)
        .min(0)
    )
    return (
        _panel(heatmap.Panel(), title, description, query.interval(EXPERT_SCRAPE))
        .unit("none")
        .span(24)
        .height(14)
        .calculate(False)
        .color(colours)
        .cell_gap(0)
        .cell_values(heatmap.CellValues().unit("suffix: x mean").decimals(2))
        .filter_values(heatmap.FilterValueRange().le(-1))  # The default hides zeros, which are the dead experts.
        .rows_frame(heatmap.RowsHeatmapOptions().layout(kinds.HeatmapCellLayout.UNKNOWN).value("Load"))
        .y_axis(heatmap.YAxisConfig().axis_placement(kinds.AxisPlacement.LEFT).axis_label(axis))
        .tooltip(heatmap.HeatmapTooltip().mode(kinds.TooltipDisplayMode.SINGLE))
        .show_legend()
    )


def _query(expr: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).expr(expr)


def _panel(panel: _Panel, title: str, description: str, *queries: prometheus.Dataquery) -> _Panel:
    targets: list[Builder[Dataquery]] = [query.ref_id(ascii_uppercase[at]) for at, query in enumerate(queries)]
    return panel.title(title).description(description).datasource(DATASOURCE).targets(targets).height(8)


def _legend(show: bool) -> common.VizLegendOptions:
    legend = common.VizLegendOptions().display_mode(kinds.LegendDisplayMode.LIST)
    return legend.placement(kinds.LegendPlacement.BOTTOM).show_legend(show).calcs([])


def _tooltip() -> common.VizTooltipOptions:
    return common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING)
