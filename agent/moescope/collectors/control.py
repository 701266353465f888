"""The controller's actions, and the settings in force."""

from __future__ import annotations

from collections.abc import Iterator

from moescope.collectors.metric import ENGINE, Metric, Sample
from moescope.control.advice import calls
from moescope.control.changes import combined
from moescope.control.journal import OUTCOMES
from moescope.control.loop import ControlLoop
from moescope.monitor.engine import Engine
from moescope.routing.tuning import ACTIONS
from moescope_rebalance.controller import REMEDIES

_ACTION = (*ENGINE, "action")

TAKEN = Metric(
    "moe_actions_total",
    "counter",
    "Changes that were applied, failed in the engine, were rolled back after their check, or lapsed.",
    (*_ACTION, "outcome"),
)
LAST = Metric("moe_action_last_timestamp_seconds", "gauge", "When the action was last applied.", _ACTION)
IN_FORCE = Metric("moe_action_in_force", "gauge", "1 for each change in force, by its source.", (*_ACTION, "source"))
RECOMMENDED = Metric("moe_action_recommended", "gauge", "Whether a condition calls for the action.", _ACTION)
PENDING = Metric("moe_action_pending", "gauge", "Whether a rank has yet to take up new settings.", ENGINE)
TEMPERATURE = Metric("moe_router_temperature", "gauge", "The lowest and highest tau of any layer.", (*ENGINE, "stat"))
BIAS = Metric("moe_router_bias_bound", "gauge", "The largest selection bias either way, in logits.", ENGINE)
MOVED = Metric("moe_router_weight_moved_ratio", "gauge", "Routing weight that the automatic bias moves.", ENGINE)
BUDGET = Metric("moe_controller_budget_ratio", "gauge", "Routing weight that an automatic bias may move.", ENGINE)
AT_BUDGET = Metric("moe_controller_at_budget", "gauge", "Whether the budget is what holds the controller back.", ENGINE)
FROZEN = Metric("moe_controller_frozen", "gauge", "Whether all automation is stopped.", ENGINE)
PAUSED = Metric("moe_hook_paused", "gauge", "Whether the hook is paused, so that no token is counted.", ENGINE)


class ControlCollector:
    name = "control"

    def __init__(self, control: ControlLoop) -> None:
        self._control = control

    def collect(self) -> Iterator[Sample]:
        for engine in self._control.monitor.engines:
            yield from self._history(engine.labels)
            called = calls(engine)
            for action in dict.fromkeys(REMEDIES.values()):
                yield RECOMMENDED(action in called, *engine.labels, action)
            link = self._control.of(engine).link
            if engine.ranks:
                yield PAUSED(any(answer and "paused" in answer.actions for answer in link.answers), *engine.labels)
            if not link.refusal(""):
                yield from self._settings(engine)

    def _history(self, labels: tuple[str, ...]) -> Iterator[Sample]:
        journal = self._control.journal
        for action in (*ACTIONS, "reset"):
            for outcome in OUTCOMES:
                yield TAKEN(journal.counts[*labels, action, outcome], *labels, action, outcome)
        last = {entry.action: entry.time for entry in reversed(journal.of(labels)) if entry.outcome == "applied"}
        for action, time in last.items():
            yield LAST(time, *labels, action)

    def _settings(self, engine: Engine) -> Iterator[Sample]:
        labels, control = engine.labels, self._control.of(engine)
        link = control.link
        changes = [change for change in link.changes if change.confirmed]
        for action, source in dict.fromkeys((change.action, change.source) for change in changes):
            yield IN_FORCE(1, *labels, action, source)
        tau, bias, _ = combined(changes, engine.model).dense(engine.model)
        yield TEMPERATURE(round(float(tau.min()), 6), *labels, "min")
        yield TEMPERATURE(round(float(tau.max()), 6), *labels, "max")
        yield BIAS(round(float(abs(bias).max()), 6), *labels)
        for change in [change for change in changes if change.action == "bias"][-1:]:
            yield MOVED(change.moved, *labels)
        yield PENDING(link.pending, *labels)
        yield BUDGET(link.settings().controller.budget, *labels)
        yield AT_BUDGET(bool(control.automatic.at_budget), *labels)
        yield FROZEN(self._control.frozen, *labels)
