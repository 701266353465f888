"""The controller's actions, and the tuning in force."""

from __future__ import annotations

from collections.abc import Iterator

from moescope.collectors.metric import ENGINE, Metric, Sample
from moescope.control.advice import needed_actions
from moescope.control.journal import OUTCOMES
from moescope.control.loop import ControlLoop
from moescope.control.status import biases_in_force, extremes, in_force
from moescope.monitor.engine import Engine
from moescope.routing.actions import ACTIONS
from moescope_rebalance import REMEDIES

_ACTION = (*ENGINE, "action")

TAKEN = Metric(
    "moe_actions_total",
    "counter",
    "Changes that were applied, failed in the engine, were rolled back as not working, or lapsed.",
    (*_ACTION, "outcome"),
)
LAST = Metric("moe_action_last_timestamp_seconds", "gauge", "When the action was last applied.", _ACTION)
IN_FORCE = Metric(
    "moe_action_in_force", "gauge", "1 for each change that some rank applies, by its source.", (*_ACTION, "source")
)
RECOMMENDED = Metric("moe_action_recommended", "gauge", "Whether a condition calls for the action.", _ACTION)
PENDING = Metric("moe_action_pending", "gauge", "Whether a rank has yet to take up a change.", ENGINE)
TEMPERATURE = Metric(
    "moe_router_temperature", "gauge", "The lowest and highest tau of any layer and rank.", (*ENGINE, "stat")
)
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
            needed, channel = needed_actions(engine), self._control.of(engine).reconciler.channel
            for action in dict.fromkeys(REMEDIES.values()):
                yield RECOMMENDED(action in needed, *engine.labels, action)
            if engine.ranks:
                yield PAUSED(any("paused" in report.actions for report in channel.reports.values()), *engine.labels)
            if not channel.unreachable:
                yield from self._tuning(engine)

    def _history(self, labels: tuple[str, ...]) -> Iterator[Sample]:
        journal = self._control.journal
        for action in (*ACTIONS, "placement", "reset"):
            for outcome in OUTCOMES:
                yield TAKEN(journal.counts[*labels, action, outcome], *labels, action, outcome)
        last = {entry.action: entry.time for entry in reversed(journal.of(labels)) if entry.outcome == "applied"}
        for action, time in last.items():
            yield LAST(time, *labels, action)

    def _tuning(self, engine: Engine) -> Iterator[Sample]:
        labels, loop = engine.labels, self._control.of(engine)
        reconciler = loop.reconciler
        for entry in (*in_force(reconciler), *loop.placer.in_force()):
            yield IN_FORCE(1, *labels, entry.action, entry.source)
        for stat, tau in zip(("min", "max"), extremes(reconciler, "tau"), strict=True):
            yield TEMPERATURE(tau, *labels, stat)
        yield BIAS(max(map(abs, extremes(reconciler, "bias"))), *labels)
        for change in biases_in_force(reconciler)[-1:]:
            yield MOVED(change.moved, *labels)
        yield PENDING(reconciler.pending or bool(reconciler.guarded), *labels)
        yield BUDGET(reconciler.settings().controller.budget, *labels)
        yield AT_BUDGET(bool(loop.controller.at_budget), *labels)
        yield FROZEN(self._control.frozen, *labels)
