"""The agent's verdicts on routing. It has already applied the thresholds, hysteresis and a minimum of tokens."""

from __future__ import annotations

from alerts.promql import ENGINE_IN_POD
from alerts.rule import Alert, Rule, active, lookup, run
from alerts.thresholds import PAGE_MINUTES
from moescope.health.verdict import FROM_STEERING
from moescope.routing.actions import ROUTER_ACTIONS

_CHANGES = run("rebalance --status")

CRITICAL = {
    "router_collapse": Alert(
        "MoeRouterCollapse",
        "Router collapse",
        "Different tokens all go to the same experts. Move traffic away and roll back the latest change.",
        severity="critical",
    ),
    "nonfinite_logits": Alert(
        "MoeNonfiniteLogits",
        "NaN router logits",
        "Router logits are NaN or infinite. Move traffic away and roll back the latest change.",
        severity="critical",
    ),
    "engine_stalled": Alert(
        "MoeEngineStalled",
        "Engine stalled",
        "A step has been in progress for far longer than usual. Move traffic away and restart the engine.",
        severity="critical",
    ),
}
OTHERS = {
    "invalid_routes": Alert(
        "MoeInvalidRoutes", "Invalid routes", "Tokens take experts that the router may not choose. Suspect its kernel."
    ),
    "invalid_positions": Alert(
        "MoeInvalidPositions", "Invalid positions", "The positions of a request's tokens are not consecutive."
    ),
    "slow_rank": Alert("MoeSlowRank", "Slow rank", "A rank is slower than its load explains. Check its GPU and links."),
    "entropy_shift": Alert(
        "MoeEntropyShift", "Entropy shift", "The router is sharper or flatter than it should be. Check its weights."
    ),
    "dead_experts": Alert("MoeDeadExperts", "Dead experts", "Experts that had routes get none."),
    "hot_expert": Alert("MoeHotExpert", "Hot expert", "An expert takes far more than its share of tokens."),
    "expert_imbalance": Alert("MoeExpertImbalance", "Expert imbalance", "A layer's load has narrowed to few experts."),
    "device_imbalance": Alert(
        "MoeDeviceImbalance", "Device imbalance", "Steps wait for the busiest GPU. Plan a new placement."
    ),
    "cross_device_share": Alert(
        "MoeCrossDeviceShare", "Cross-device routes", "Too many routes leave their token's GPU."
    ),
    "overflow": Alert("MoeOverflow", "Expert overflow", "Routes exceed the experts' capacity."),
    "cache_misses": Alert("MoeCacheMisses", "Expert cache misses", "Steps wait for experts to load."),
    "drift": Alert(
        "MoeRoutingDrift",
        "Routing drift",
        "The load has moved from the baseline, as it does with other traffic.",
        severity="info",
    ),
}


def rules() -> list[Rule]:
    return [
        *(_page(condition, alert) for condition, alert in CRITICAL.items()),
        # The devices of an engine that spans pods are judged on the sum of its pods, in fleet.py.
        active(
            'moe_condition{severity!="critical"} == 1\n'
            f'unless (moe_condition{{condition="device_imbalance"}} and on ({ENGINE_IN_POD}) moe_partial_view == 1)'
        ),
        *(_naming_steering(condition, alert.once_lasting(condition)) for condition, alert in OTHERS.items()),
        active("moe_hook_paused == 1", "hook_paused"),
        Alert(
            "MoeHookPaused", "Hook paused", "No token is counted or judged, so a fault would go unnoticed.", _CHANGES
        ).once_lasting("hook_paused"),
    ]


def _page(condition: str, alert: Alert) -> Rule:
    """A page depends on no recording rule."""
    rule = alert.across_pods(lambda more: f'moe_condition{{condition="{condition}"{more}}} == 1', minutes=PAGE_MINUTES)
    return _naming_steering(condition, rule)


def _naming_steering(condition: str, rule: Rule) -> Rule:
    """Says so if a person or the config steers the routers of the affected pods, since that may be the cause."""
    if condition in FROM_STEERING:
        actions = "|".join(ROUTER_ACTIONS)
        steered = lookup(
            f'count by (action) (moe_action_in_force{{action=~"{actions}", source!="automatic"}} and on '
            f'({ENGINE_IN_POD}) moe_condition{{condition="{condition}", namespace=%q, model=%q}} == 1)'
        )
        rule["annotations"]["description"] += (
            "{{ range " + steered + ' | sortByLabel "action" }}'
            "\nThe router is steered with {{ .Labels.action }}, which may be the cause. `rebalance --reset` ends that."
            "{{ end }}"
        )
    return rule
