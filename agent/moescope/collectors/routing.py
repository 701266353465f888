"""The routing signals of each engine."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moescope.collectors.metric import ENGINE, LAYER, Metric, Sample
from moescope.monitor.engine import Engine
from moescope.monitor.monitor import Monitor
from moescope.routing.measures import balancedness, ratio
from moescope.routing.steps import Array

ELBI = Metric("moe_elbi", "gauge", "Expert load balance index, 1 - std / mean of the experts' routes.", LAYER)
ROUTER_ENTROPY = Metric("moe_router_entropy_nats", "gauge", "Mean entropy of a token's router scores.", LAYER)
LOAD_ENTROPY = Metric("moe_load_entropy_nats", "gauge", "Entropy of the experts' shares of the routes.", LAYER)
SPREAD = Metric("moe_spread", "gauge", "1 for even load, 0 for every token on the same experts.", LAYER)
PEAK = Metric("moe_peak_to_mean_ratio", "gauge", "Routes of the hottest expert over the mean.", LAYER)
OVERFLOW = Metric(
    "moe_overflow_ratio", "gauge", "Share of routes beyond capacity: really dropped, or modelled.", (*LAYER, "kind")
)
UNIQUE = Metric("moe_unique_experts", "gauge", "Experts with a route in a step, as a mean of steps.", LAYER)
WINDOW_UNIQUE = Metric("moe_window_unique_experts", "gauge", "Experts with a route in the window.", LAYER)
MODEL_UNIQUE = Metric(
    "moe_model_unique_experts", "gauge", "Unique experts summed over layers, per step or window.", (*ENGINE, "per")
)
TOKENS = Metric("moe_tokens_total", "counter", "Tokens routed, without padding and warm-up.", LAYER)
NONFINITE = Metric(
    "moe_nonfinite_ratio", "gauge", "Share of sampled tokens with NaN or infinite logits, in the worst layer.", ENGINE
)
COVERAGE = Metric("moe_coverage_ratio", "gauge", "Tokens that the hook saw over tokens scheduled.", LAYER)
COUNTING = Metric(
    "moe_layer_counting",
    "gauge",
    "1 for how a layer's routes are known: `counted`, `recomputed` from its logits, `sampled` likewise, or `unseen`.",
    (*LAYER, "method"),
)
ACTIVATION = Metric(
    "moe_activation_ratio",
    "gauge",
    "Share of the model that a token uses: its routed experts, all its active parameters, or by FLOPs.",
    (*ENGINE, "kind"),
)
DEVICE_ELBI = Metric("moe_device_elbi", "gauge", "ELBI of the routes per GPU. Absent in a partial view.", LAYER)
BALANCEDNESS = Metric(
    "moe_balancedness",
    "gauge",
    "Mean over maximum GPU load, each summed over layers. Absent in a partial view.",
    ENGINE,
)
DEVICE_SHARE = Metric("moe_device_share_ratio", "gauge", "A GPU's share of all routes.", (*ENGINE, "device"))
CROSS_DEVICE = Metric("moe_cross_device_ratio", "gauge", "Share of routes that leave their token's GPU.", ENGINE)
DEVICE_ROUTES = Metric(
    "moe_device_routes_total", "counter", "Routes by the GPU that holds their expert.", (*ENGINE, "device")
)
REMOTE = Metric("moe_remote_routes_total", "counter", "Routes that left their token's GPU.", ENGINE)
LOCATED = Metric("moe_located_routes_total", "counter", "Routes whose token's GPU is known.", ENGINE)


class RoutingCollector:
    name = "routing"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Sample]:
        for engine in self._monitor.engines:
            yield from _samples(engine)
        if self._monitor.problems:
            raise RuntimeError(self._monitor.problems[0])


def _samples(engine: Engine) -> Iterator[Sample]:
    labels, measures, window, (layers, totals) = engine.labels, engine.measures, engine.window, engine.counters()

    def by_layer(metric: Metric, values: Array, *more: str) -> Iterator[Sample]:
        for layer, value in zip(engine.model.layers, values.tolist(), strict=True):
            yield metric(value, *labels, str(layer), *more)

    for layer, tokens in zip(layers, totals.tokens.tolist(), strict=True):
        yield TOKENS(tokens, *labels, str(layer))
    yield from by_layer(ELBI, measures.elbi)
    yield from by_layer(ROUTER_ENTROPY, measures.router_entropy)
    yield from by_layer(LOAD_ENTROPY, measures.load_entropy)
    yield from by_layer(SPREAD, measures.spread)
    yield from by_layer(PEAK, measures.peak_to_mean)
    yield from by_layer(OVERFLOW, measures.overflow_modelled, "modelled")
    yield from by_layer(OVERFLOW, measures.overflow_dropped, "dropped")
    yield from by_layer(UNIQUE, measures.unique_per_step)
    yield from by_layer(WINDOW_UNIQUE, measures.unique_per_window)
    yield from by_layer(COVERAGE, measures.coverage)
    for method, own in engine.counting.items():
        yield from (COUNTING(1, *labels, str(layer), method) for layer in own)
    for per, unique in (("step", measures.unique_per_step), ("window", measures.unique_per_window)):
        yield MODEL_UNIQUE(float(np.nansum(unique)) or np.nan, *labels, per)
    yield NONFINITE(np.fmax.reduce(measures.nonfinite), *labels)
    for kind, value in engine.model.activation_ratios().items():
        yield ACTIVATION(value, *labels, kind)
    for device, routes in enumerate(totals.device_routes.sum(axis=0)):
        yield DEVICE_ROUTES(routes, *labels, str(device))
    if totals.located.any():
        yield REMOTE(totals.remote.sum(), *labels)
        yield LOCATED(totals.located.sum(), *labels)
    yield CROSS_DEVICE(float(ratio(window.remote.sum(), window.located.sum())), *labels)
    if not engine.partial:
        yield from by_layer(DEVICE_ELBI, measures.device_elbi)
        yield BALANCEDNESS(balancedness(window.device_routes), *labels)
        for device, share in enumerate(ratio(window.device_routes.sum(axis=0), window.device_routes.sum())):
            yield DEVICE_SHARE(share, *labels, str(device))
