"""What every dashboard has: variables, links to the others, and the controller's actions as annotations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as kinds

from dashboards.panels import DATASOURCE
from dashboards.queries import named, of

TAG = "moescope"
Rows = Mapping[str, Sequence[Builder[kinds.Panel]]]


def variable(label: str, series: str, everything: bool) -> dashboard.QueryVariable:
    """With `everything` it starts at All, and otherwise at its first value."""
    query = f"label_values({series}, {label})"
    built = (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(DATASOURCE)
        .query(query)
        .definition(query)
        .refresh(kinds.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(kinds.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
    )
    return built.include_all(True).all_value(".*") if everything else built


def page(
    name: str, description: str, rows: Rows, *more: dashboard.QueryVariable, fleet: bool = False
) -> kinds.Dashboard:
    """Only the `fleet` page starts on every model and pod: elsewhere that could be millions of series."""
    others = dashboard.DashboardLink("moescope").type(kinds.DashboardLinkType.DASHBOARDS).tags([TAG])
    board = (
        dashboard.Dashboard(f"moescope / {name}")
        .uid(f"moescope-{name.lower()}")
        .description(description)
        .tags([TAG])
        .time("now-1h", "now")
        .refresh("1m")
        .tooltip(kinds.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .annotation(_actions())
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    chosen: list[str] = []
    for label, everything in (("namespace", True), ("model", fleet), ("pod", fleet), ("instance", True)):
        board.with_variable(variable(label, "moe_model_info{" + ", ".join(chosen) + "}", everything))
        chosen.append(f'{label}=~"${label}"')
    for extra in more:
        board.with_variable(extra)
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    for number, placed in enumerate(built.panels or (), start=1):
        placed.id_val = number
    # The SDK's default tucks these away in a menu.
    built.links[0].placement = built.annotations.list_val[0].placement = None  # type: ignore[index]
    return built


def _actions() -> dashboard.AnnotationQuery:
    # increase() would miss an action that falls between two steps, and a bare selector one after a missed scrape.
    counter = of("moe_actions_total") + "[5m]"
    return (
        dashboard.AnnotationQuery()
        .name("Controller actions")
        .datasource(DATASOURCE)
        .enable(True)
        .icon_color("purple")
        .expr(named(f"last_over_time({counter}) - last_over_time({counter} offset $__interval) > 0"))
        .step("30s")
        .title_format("{{action}} {{outcome}}")
        .text_format("{{model}} on {{instance}}")
        .tag_keys("action,outcome")
    )
