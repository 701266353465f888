"""The series of /metrics/experts. There are too many to build one object for each, so this writes the text itself."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from moescope.collectors.metric import LAYER, Metric
from moescope.collectors.text import escaped, exposition, heading, series_template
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

_TIME_DIGITS = 3  # of the shortest time in a table
_LAYER_MARK = b"\n\n"  # in a template; no escaped label holds a line break


@dataclass(frozen=True)
class _Table:
    labels: tuple[str, str]
    layers: tuple[int, ...]
    values: Array  # [L, columns]


def expert_series(monitor: Monitor) -> Iterator[bytes]:
    """Prometheus' text format, in pieces. An engine is served whole or not at all: half a heatmap would mislead."""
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
    yield exposition([OMITTED(omitted)])
    for metric, filled in tables.items():
        if filled:
            yield heading(metric).encode()
        for table in filled:
            yield from _layers(metric, table)


def _layers(metric: Metric, table: _Table) -> Iterator[bytes]:
    """The lines of each layer, from one template with a placeholder for each value."""
    values, placeholder = table.values, "%.1f" if metric is DEVICE_ROUTES else "%d"
    if metric is SECONDS:  # As whole numbers of one power of ten, which take a quarter of the time to write.
        exponent = math.floor(math.log10(values.min(where=values > 0, initial=1))) + 1 - _TIME_DIGITS
        values, placeholder = np.rint(values / 10.0**exponent).astype(np.int64), f"%de{exponent}"
    start = series_template(metric.name, metric.labels)
    labels = *(escaped(label).replace("%", "%%") for label in table.labels), _LAYER_MARK.decode()
    lines = (f"{start % (*labels, column)}{placeholder}\n" for column in range(values.shape[1]))
    pieces = "".join(lines).encode(errors="replace").split(_LAYER_MARK)
    for layer, row in zip(table.layers, values, strict=True):
        yield (b"%d" % layer).join(pieces) % tuple(row.tolist())
