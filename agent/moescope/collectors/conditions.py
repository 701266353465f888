"""Each engine's verdicts and baseline, and the thresholds that the alert rules share with them."""

from __future__ import annotations

from collections.abc import Iterator

from moescope.collectors.metric import ENGINE, LAYER, Metric, Sample
from moescope.health.rules.ranks import RANK_CONDITIONS
from moescope.health.verdict import CHECK_CONDITIONS, CONDITIONS
from moescope.monitor.engine import Engine
from moescope.monitor.monitor import Monitor
from moescope.monitor.status import agent_status, blindness, engine_status
from moescope.settings.conditions import FIXED_ONLY

CONDITION = Metric(
    "moe_condition",
    "gauge",
    "1 while the condition holds, else 0. Absent where nothing can judge it: too few tokens, no check, a paused hook.",
    (*ENGINE, "condition", "severity"),
)
STARTED = Metric(
    "moe_condition_start_time_seconds",
    "gauge",
    "When a condition that holds began, by estimate.",
    (*ENGINE, "condition"),
)
STATUS = Metric("moe_engine_status", "gauge", "Always 1, with the engine's status.", (*ENGINE, "status"))
AGENT_STATUS = Metric(
    "moe_agent_status", "gauge", "Always 1, with the worst status of the agent's engines.", ("status",)
)
DRIFT = Metric("moe_drift", "gauge", "Jensen-Shannon divergence of the load from the baseline, in bits.", LAYER)
DEAD = Metric("moe_dead_experts", "gauge", "Experts whose silence is implausible, over all layers.", ENGINE)
BASELINE_TOKENS = Metric("moe_baseline_tokens", "gauge", "Tokens behind the baseline.", ENGINE)
BASELINE_READY = Metric("moe_baseline_ready", "gauge", "1 once the baseline has enough tokens to be used.", ENGINE)
BASELINE_PINNED = Metric("moe_baseline_pinned", "gauge", "1 if the baseline is pinned, and learns nothing.", ENGINE)
THRESHOLD = Metric("moe_threshold", "gauge", "A setting under `conditions` that this profile uses.", ("name",))


class ConditionsCollector:
    name = "conditions"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Sample]:
        settings = self._monitor.settings()
        for name, value in settings.conditions:
            if settings.profile == "fixed" or name not in FIXED_ONLY:
                yield THRESHOLD(value, name)
        yield AGENT_STATUS(1, agent_status(self._monitor.engines))
        for engine in self._monitor.engines:
            yield STATUS(1, *engine.labels, engine_status(engine))
            if not engine.stale:
                yield from _samples(engine)


def _samples(engine: Engine) -> Iterator[Sample]:
    labels, judge = engine.labels, engine.health.judge
    yield BASELINE_TOKENS(round(judge.baseline.tally.tokens.max()), *labels)
    yield BASELINE_READY(int(judge.ready), *labels)
    yield BASELINE_PINNED(int(judge.baseline.pinned), *labels)
    holding = {held.condition: held for held in engine.health.describe().verdicts}
    watched, stepping = not blindness(engine), any(rank.reports.progress for rank in engine.ranks)
    sources = (CHECK_CONDITIONS, engine.health.check), (CONDITIONS, judge.judged), (RANK_CONDITIONS, stepping)
    known = {name: severity for names, judged in sources if judged and watched for name, (severity, _) in names.items()}
    for condition, severity in (known | {name: held.severity for name, held in holding.items()}).items():
        yield CONDITION(int(condition in holding), *labels, condition, severity)
    yield from (STARTED(held.since, *labels, name) for name, held in holding.items() if held.since)
    if not judge.judged:
        return
    for layer, bits in zip(engine.model.layers, judge.drift.tolist(), strict=True):
        yield DRIFT(bits, *labels, str(layer))
    if judge.ready:
        yield DEAD(judge.dead, *labels)
