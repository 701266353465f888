"""Who each engine is, whether its hook is alive, and how fast it steps."""

from __future__ import annotations

from collections.abc import Iterator

from moescope.collectors.metric import ENGINE, Histogram, Metric, Sample
from moescope.monitor.monitor import Monitor
from moescope.routing.steps import PHASES
from moescope.routing.tally import STEP_BUCKETS

_PHASE = (*ENGINE, "phase")

INFO = Metric(
    "moe_model_info",
    "gauge",
    "Always 1. `checkpoint` is the fingerprint of the weights, and `kind` the engine's name or `replay`.",
    (*ENGINE, "checkpoint", "kind", "version", "layers", "experts", "top_k"),
)
UP = Metric("moe_hook_up", "gauge", "1 while every rank of this pod is heard from and recording, idle or not.", ENGINE)
AGE = Metric("moe_heartbeat_age_seconds", "gauge", "Since the most silent rank was heard from.", ENGINE)
RANKS = Metric("moe_ranks", "gauge", "Running ranks that publish to this agent.", ENGINE)
ENGINE_RANKS = Metric("moe_engine_ranks", "gauge", "Ranks of the whole engine, in all of its pods.", ENGINE)
PARTIAL = Metric("moe_partial_view", "gauge", "1 if other ranks of the engine publish to other agents.", ENGINE)
UNAVAILABLE = Metric(
    "moe_hook_part_unavailable", "gauge", "1 for each optional part of the hook that is off.", (*ENGINE, "part")
)
STEP_TIME = Metric("moe_step_duration_seconds", "histogram", "Time of a forward pass.", _PHASE)
TOKENS = Metric("moe_phase_tokens_total", "counter", "Tokens by the phase of their step.", _PHASE)
RATE = Metric("moe_tokens_per_second", "gauge", "Tokens a second over the window, by the phase of their step.", _PHASE)


class EngineCollector:
    name = "engine"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Sample]:
        for engine in self._monitor.engines:
            labels, model, identity, totals = engine.labels, engine.model, engine.latest.identity, engine.counters()[1]
            shape = map(str, (len(model.layers), model.experts, model.top_k))
            yield INFO(1, *labels, model.fingerprint, identity.kind, identity.version, *shape)
            yield UP(engine.up, *labels)
            yield AGE(engine.age, *labels)
            yield RANKS(len(engine.ranks), *labels)
            yield ENGINE_RANKS(identity.ranks, *labels)
            yield PARTIAL(engine.partial, *labels)
            yield from (UNAVAILABLE(1, *labels, part) for rank in engine.ranks for part in rank.reports.unavailable)
            for index, (phase, rate) in enumerate(zip(PHASES, engine.tokens_per_second, strict=True)):
                yield TOKENS(totals.phase_tokens[:, index].max(), *labels, phase)
                yield RATE(rate, *labels, phase)
                if (buckets := totals.step_buckets[index]).any():
                    yield STEP_TIME(
                        Histogram(STEP_BUCKETS, buckets.tolist(), totals.step_seconds[index]), *labels, phase
                    )
