"""The agent's verdicts on routing. It has already applied the thresholds, hysteresis and a minimum of tokens."""

from __future__ import annotations

from alerts.promql import ENGINE_IN_POD
from alerts.rule import Alert, Rule, active
from alerts.thresholds import PAGE_MINUTES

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
}
OTHERS = {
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
        "MoeRoutingDrift", "Routing drift", "The traffic has changed. That alone needs no action.", severity="info"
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
        *(alert.once_lasting(condition) for condition, alert in OTHERS.items()),
    ]


def _page(condition: str, alert: Alert) -> Rule:
    """A page depends on no recording rule."""
    return alert.across_pods(lambda more: f'moe_condition{{condition="{condition}"{more}}} == 1', minutes=PAGE_MINUTES)
