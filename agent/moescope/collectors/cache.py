"""The expert cache of each engine, and the miss ratio that one of any size would have."""

from __future__ import annotations

from collections.abc import Iterator

from moescope.collectors.metric import ENGINE, Metric, Sample
from moescope.control.advice import cache_choice
from moescope.monitor.engine import Engine
from moescope.monitor.monitor import Monitor
from moescope.routing.measures import ratio
from moescope.settings.agent import Settings

CURVE_POINTS = 32

HIT_RATIO = Metric("moe_cache_hit_ratio", "gauge", "Share of routes whose expert was resident.", ENGINE)
LOOKUPS = Metric("moe_cache_lookups_total", "counter", "Routes served through the expert cache.", ENGINE)
MISSES = Metric("moe_cache_misses_total", "counter", "Routes whose expert was not resident.", ENGINE)
LOADED = Metric("moe_cache_loaded_bytes_total", "counter", "Bytes of experts that steps loaded.", ENGINE)
STALL = Metric("moe_cache_stall_seconds_total", "counter", "Time that steps spent loading experts.", ENGINE)
SIZE = Metric("moe_cache_size_experts", "gauge", "Resident experts in each layer.", ENGINE)
MAXIMUM = Metric("moe_cache_max_size_experts", "gauge", "The size that the cache may grow to.", ENGINE)
RESIDENT = Metric("moe_cache_resident_bytes", "gauge", "Memory that the resident experts take.", ENGINE)
FREE = Metric("moe_cache_free_bytes", "gauge", "Free memory where the cache would grow.", ENGINE)
NEEDED = Metric(
    "moe_cache_needed_size_experts",
    "gauge",
    "The smallest size that is predicted to meet the target for misses.",
    ENGINE,
)
PREDICTED = Metric(
    "moe_cache_predicted_miss_ratio",
    "gauge",
    f"Share of routes that would miss with `size` experts resident in each layer, at up to {CURVE_POINTS} sizes.",
    (*ENGINE, "size"),
)


class CacheCollector:
    name = "cache"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Sample]:
        for engine in self._monitor.engines:
            yield from _samples(engine, self._monitor.settings())


def _samples(engine: Engine, settings: Settings) -> Iterator[Sample]:
    labels, window, experts = engine.labels, engine.window, engine.model.experts
    if window.counts.any():
        ratios = engine.miss_ratios
        for size in sorted({-(-point * experts // CURVE_POINTS) for point in range(1, CURVE_POINTS + 1)}):
            yield PREDICTED(ratios[size], *labels, str(size))
    if (status := engine.latest.reports.cache) is None:
        return
    totals = engine.counters()[1]
    yield LOOKUPS(totals.cache_lookups.sum(), *labels)
    yield MISSES(totals.cache_misses.sum(), *labels)
    yield LOADED(totals.cache_bytes.sum(), *labels)
    if not status.flag:
        yield STALL(totals.cache_stall.sum(), *labels)
    yield HIT_RATIO(1 - float(ratio(window.cache_misses.sum(), window.cache_lookups.sum())), *labels)
    if engine.ranks and not engine.stale:
        yield SIZE(status.size, *labels)
        yield MAXIMUM(status.maximum, *labels)
        yield RESIDENT(status.size * status.slot_bytes, *labels)
        yield FREE(status.free_bytes, *labels)
        if window.counts.any() and (choice := cache_choice(engine, settings)):
            yield NEEDED(choice.needed, *labels)
