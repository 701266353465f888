"""Compares a model's newest revision with the one before it. Prometheus remembers that one after its pods have gone."""

from __future__ import annotations

from alerts.promql import ENGINE_IN_POD, POD
from alerts.rule import ACTIVE, MODEL, SERVING, Alert, Rule, active, record, run
from alerts.thresholds import GAP_MINUTES
from moescope.api.fleet import ABOUT_SPEED
from moescope.health.harm import SUSPECT_NATS

NEW_HOURS = 6  # for which a revision is compared; one that is still there after that has been accepted
MEMORY_HOURS = 24  # for which a revision that has gone still counts as the one before
# In the mean of layers, kinds of traffic differ by 0.06 nats, and doubled logits lower the entropy by 0.5 or more.
ENTROPY_NATS = 0.2

VALUE = "instance:moe_rollout_measure:value"
BEFORE = "model:moe_rollout_measure:before"
FAILING = "instance:moe_rollout:failing"
_CHANGE = "instance:moe_rollout_measure:change"
_SOUND = "revision:moe_rollout_measure:median"
_STARTED = "revision:moe_rollout:started"
_NEW = "revision:moe_rollout:new"

_MODEL = ", ".join(MODEL)
_REVISION = f"{_MODEL}, revision"
_POD = f"{POD}, model"
_YOUNG = f"{_STARTED} > time() - {NEW_HOURS * 3600}"
_DIFFERS = f'{ACTIVE}{{condition=~"revision_loss|revision_routing"}}'


def rules() -> list[Rule]:
    """Each reads those before it, so a pod that differs is left out before it can count as sound."""
    return [*_revisions(), *_measures(), *_comparison(), _gate(), _sound(), *_alerts()]


def _revisions() -> list[Rule]:
    running = f"group by ({_REVISION}) ({SERVING})"
    return [
        # It reads its own last value, and so keeps the time at which the revision began.
        record(_STARTED, f"(last_over_time({_STARTED}[{GAP_MINUTES}m]) and {running})\nor {running} * time()"),
        record(
            _NEW,
            f"{_STARTED} == on ({_MODEL}) group_left () max by ({_MODEL}) ({_STARTED})\nand {_YOUNG}",
        ),
    ]


def _measures() -> list[Rule]:
    """A pod under a temperature is left out, as it is from the entropy that siblings are compared by."""
    loss = f"max by ({_POD}) (moe_check_loss unless on ({ENGINE_IN_POD}) moe_router_temperature != 1)"
    entropy = f"avg by ({_POD}) (instance:moe_router_entropy_nats:mean10m)"
    return [
        record(VALUE, expr) | {"labels": {"measure": name}} for name, expr in (("loss", loss), ("entropy", entropy))
    ]


def _comparison() -> list[Rule]:
    sound, started = (f"last_over_time({series}[{MEMORY_HOURS}h])" for series in (_SOUND, _STARTED))
    earlier = f"({started} < on ({_MODEL}) group_left () max by ({_MODEL}) ({_NEW}))"
    routing = _harmed(', condition!="model_suspect"')
    return [
        record(
            BEFORE,
            f"{sound}\nand topk by ({_MODEL}, measure) (1,\n"
            f"  group by ({_REVISION}, measure) ({sound}) * on ({_REVISION}) group_left () {earlier}\n)",
        ),
        record(
            _CHANGE,
            f"({VALUE} and on ({_REVISION}) {_NEW})\n"
            f"- on ({_MODEL}, measure) group_left () max by ({_MODEL}, measure) ({BEFORE})",
        ),
        active(f'{_CHANGE}{{measure="loss"}} >= {SUSPECT_NATS}', "revision_loss"),
        active(
            f'abs({_CHANGE}{{measure="entropy"}}) > {ENTROPY_NATS}\n'
            f"or (group by ({_POD}) {routing} and on ({_REVISION}) {_NEW} and on ({_MODEL}) {BEFORE})",
            "revision_routing",
        ),
    ]


def _harmed(matchers: str = "") -> str:
    """A warning that other revisions have too, as all do in the `fixed` profile, is not this one's doing."""
    holding = f'moe_condition{{severity="warning", condition!~"{"|".join(ABOUT_SPEED)}"{matchers}}} == 1'
    revisions = f"count by ({_MODEL}, condition) (group by ({_REVISION}, condition) ({holding}))"
    return f"({holding} unless on ({_MODEL}, condition) {revisions} > 1)"


def _gate() -> Rule:
    """1 for a pod that should stop a rollout, and 0 for another. A pod that has not been judged has no value."""
    failing = f'{_DIFFERS}\nor {_harmed()}\nor moe_condition{{severity="critical"}} == 1'
    judged = 'moe_condition{condition="router_collapse"} or moe_check_verdict{verdict=~"same|changed"} == 1'
    return record(FAILING, f"group by ({_POD}) (\n{failing}\n)\nor 0 * group by ({_POD}) ({judged} or {_CHANGE})")


def _sound() -> Rule:
    """A young revision is no longer compared once a later one begins, and must not turn sound by that."""
    failed = f"max_over_time({FAILING}[{NEW_HOURS}h]) == 1 and on ({_REVISION}) {_YOUNG}"
    pods = f"{VALUE} and on ({_POD}) {SERVING}\n  unless on ({_POD}) ({FAILING} == 1 or {failed})"
    return record(_SOUND, f"quantile by ({_REVISION}, measure) (0.5,\n  {pods}\n)")


def _alerts() -> list[Rule]:
    """Both fire at once. A suspect model's own alert does too, and so is enough where the agent has raised it."""
    suspect = 'moe_condition{condition=~"model_suspect|model_broken"} == 1'
    return [
        Alert(
            "MoeRevisionLoss",
            "New revision is worse",
            "On a known input the loss is higher than in the revision before. Roll back, unless that was meant.",
            run("moescope check"),
        ).across_pods(lambda more: f'({ACTIVE}{{condition="revision_loss"{more}}} unless on ({_POD}) {suspect})'),
        Alert(
            "MoeRevisionRouting",
            "New revision routes otherwise",
            "The routing departs from that of the revision before. Roll back, unless that was meant.",
        ).across_pods(lambda more: f'{ACTIVE}{{condition="revision_routing"{more}}}'),
    ]
