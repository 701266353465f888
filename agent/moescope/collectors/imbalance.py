"""What uneven GPUs cost in time, where a fit of the steps' times can tell."""

from __future__ import annotations

import math
from collections.abc import Iterator

from moescope.collectors.metric import ENGINE, Metric, Sample
from moescope.monitor.monitor import Monitor
from moescope.routing.imbalance import MAX_ERROR

LOST = Metric(
    "moe_imbalance_lost_ratio",
    "gauge",
    "Estimated share of step time that is lost to uneven GPUs, in the window.",
    ENGINE,
)
ROUTE = Metric(
    "moe_route_seconds", "gauge", "Estimated time that one more route on a layer's busiest GPU adds to a step.", ENGINE
)
ERROR = Metric(
    "moe_imbalance_fit_error_ratio",
    "gauge",
    f"Relative standard error of those two estimates. Above {MAX_ERROR} they are absent.",
    ENGINE,
)
EXPLAINED = Metric(
    "moe_imbalance_fit_explained_ratio",
    "gauge",
    "Share of the variance in time, between steps of one size, that their busiest GPUs explain.",
    ENGINE,
)


class ImbalanceCollector:
    name = "imbalance"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Sample]:
        for engine in self._monitor.engines:
            if (cost := engine.imbalance) is None:
                continue
            yield EXPLAINED(cost.explained, *engine.labels)
            if math.isfinite(cost.error):
                yield ERROR(cost.error, *engine.labels)
            if cost.is_good:
                yield LOST(cost.lost, *engine.labels)
                yield ROUTE(cost.route_seconds, *engine.labels)
