"""The series of /metrics/experts. There are too many to build one object for each, so this writes the text itself."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from moescope.collectors.metric import LAYER, Metric
from moescope.monitor.monitor import Monitor
from moescope.routing.steps import Array

ROUTES = Metric("moe_expert_routes_total", "counter", "Routes to each logical expert.", (*LAYER, "expert"))
DEVICE_ROUTES = Metric(
    "moe_layer_device_routes_total",
    "counter",
    "A layer's routes by the GPU that holds their expert.",
    (*LAYER, "device"),
)
SECONDS = Metric(
    "moe_expert_step_seconds",
    "gauge",
    "Estimated time of each expert in a mean step of the window. Absent where `moe_route_seconds` is.",
    (*LAYER, "expert"),
)
OMITTED = Metric("moe_expert_series_omitted", "gauge", "Series left out for being beyond `expert_series_limit`.")


@dataclass(frozen=True)
class _Table:
    labels: tuple[str, str]
    layers: tuple[int, ...]
    values: Array  # [L, columns]


def expert_series(monitor: Monitor) -> bytes:
    """Prometheus' text format. An engine is served whole or not at all, since half a heatmap would mislead."""
    tables: dict[Metric, list[_Table]] = {ROUTES: [], DEVICE_ROUTES: [], SECONDS: []}
    omitted = 0
    with monitor.lock:
        room = monitor.settings().expert_series_limit
        for engine in monitor.engines:
            totals = engine.totals()
            size = totals.counts.size + totals.device_routes.size
            if size > room:
                omitted += size
                continue
            room -= size
            tables[ROUTES].append(_Table(engine.labels, engine.model.layers, totals.counts))
            if totals.device_routes.size:
                tables[DEVICE_ROUTES].append(_Table(engine.labels, engine.model.layers, totals.device_routes))
        for engine in monitor.engines:  # Estimates take only the room that counts leave.
            if (cost := engine.imbalance) and cost.is_good and (counts := engine.window.counts).any():
                if counts.size > room:
                    omitted += counts.size
                    continue
                room -= counts.size
                tables[SECONDS].append(_Table(engine.labels, engine.model.layers, cost.expert_seconds(counts)))
        monitor.ledger.save()
    parts = [_heading(OMITTED), b"%s %d\n" % (OMITTED.name.encode(), omitted)]
    for metric, filled in tables.items():
        if filled:
            parts.append(_heading(metric))
        for table in filled:
            template = _template(metric, table.labels, table.layers, table.values.shape[1])
            parts.append(template % tuple(table.values.ravel().tolist()))
    return b"".join(parts)


def _heading(metric: Metric) -> bytes:
    return f"# HELP {metric.name} {metric.help}\n# TYPE {metric.name} {metric.kind}\n".encode()


@lru_cache(maxsize=8)
def _template(metric: Metric, labels: tuple[str, str], layers: tuple[int, ...], columns: int) -> bytes:
    """Every line of a table, with a placeholder for each value."""
    model, engine = (_escaped(label).replace("%", "%%") for label in labels)
    start = f'{metric.name}{{model="{model}",engine="{engine}",layer="'
    value = {ROUTES: "%d", DEVICE_ROUTES: "%.1f", SECONDS: "%.3g"}[metric]
    ends = ["", *(f'",{metric.labels[-1]}="{column}"}} {value}\n' for column in range(columns))]
    return b"".join(f"{start}{layer}".join(ends).encode(errors="replace") for layer in layers)


def _escaped(label: str) -> str:
    return label.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
