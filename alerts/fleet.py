"""What no single agent can know: how a pod compares with its siblings, and the load of an engine that spans pods."""

from __future__ import annotations

from alerts import thresholds as limit
from alerts.promql import ENGINE, ENGINE_IN_POD, POD, with_checkpoint
from alerts.rule import ACTIVE, SERVING, SINCE, Alert, Rule, active, record, threshold

_CHECKPOINT = "namespace, model, checkpoint"
_ENTROPY = "instance:moe_router_entropy_nats:mean10m"
_MEDIAN = "checkpoint:moe_router_entropy_nats:median"
_ROUTES = "engine_layer_device:moe_routes:rate5m"
_DEVICE_ELBI = "engine_layer:moe_device_elbi:rate5m"


def rules() -> list[Rule]:
    return [
        # It reads its own last value, and so keeps the time at which the condition began.
        record(SINCE, f"(last_over_time({SINCE}[{limit.GAP_MINUTES}m]) and {ACTIVE})\nor {ACTIVE} * time()"),
        *_checkpoints(),
        *_siblings(),
        *_spanning_engines(),
    ]


def _checkpoints() -> list[Rule]:
    def over(operator: str, series: str, *labels: str) -> str:
        return f"{operator} by ({', '.join((_CHECKPOINT, *labels))}) (\n{with_checkpoint(series)}\n)"

    return [
        record("checkpoint:moe_pods:count", over("count", f"({SERVING})")),
        record("checkpoint:moe_tokens:rate5m", over("sum", "rate(moe_phase_tokens_total[5m])")),
        record("checkpoint:moe_elbi:mean", over("avg", "moe_elbi")),
        record("checkpoint:moe_condition:mean", over("avg", "moe_condition", "condition", "severity")),
    ]


def _siblings() -> list[Rule]:
    """Siblings share a checkpoint, so a new one may differ from the old. A pod under a temperature is left out."""
    entropy = f"avg by ({ENGINE_IN_POD}) (avg_over_time(moe_router_entropy_nats[10m]))"
    tokens = f"sum by ({ENGINE_IN_POD}) (increase(moe_phase_tokens_total[10m]))"
    return [
        record(
            _ENTROPY,
            f"{with_checkpoint(entropy)}\n"
            f"and on ({ENGINE_IN_POD}) moe_hook_up == 1\n"
            f"and on ({ENGINE_IN_POD}) {tokens} >= {limit.SIBLING_TOKENS}\n"
            f"unless on ({ENGINE_IN_POD}) avg_over_time(moe_router_temperature[10m]) != 1",
        ),
        record(
            _MEDIAN,
            f"quantile by ({_CHECKPOINT}) (0.5, {_ENTROPY})\n"
            f"and count by ({_CHECKPOINT}) ({_ENTROPY}) >= {limit.SIBLINGS}",
        ),
        active(
            f"abs({_ENTROPY} - on ({_CHECKPOINT}) group_left () {_MEDIAN}) > {limit.SIBLING_NATS}", "entropy_outlier"
        ),
        Alert(
            "MoeEntropyOutlier", "Entropy outlier", "Router entropy differs from that of pods with the same checkpoint."
        ).once_lasting("entropy_outlier"),
    ]


def _spanning_engines() -> list[Rule]:
    """Each pod counts its own tokens' routes to every GPU. A sum that lacks a pod is not recorded."""
    rate = "rate(moe_layer_device_routes_total[5m])"
    partial = "moe_partial_view == 1"
    mean, std, most = (f"{operator} without (device) ({_ROUTES})" for operator in ("avg", "stddev", "max"))
    remote, located = (
        f"sum by ({ENGINE}) (rate(moe_{routes}_routes_total[5m]) and {partial})" for routes in ("remote", "located")
    )
    return [
        record(
            _ROUTES,
            f"sum by ({ENGINE}, layer, device) ({rate} and on ({ENGINE_IN_POD}) {partial})\n"
            f"and on ({ENGINE}) (\n"
            f"  sum by ({ENGINE}) (moe_ranks and {partial} and on ({POD}) moe_expert_series_omitted == 0)\n"
            f"  >= max by ({ENGINE}) (moe_engine_ranks and {partial})\n)",
        ),
        record(_DEVICE_ELBI, f"1 - {std} / ({mean} > {limit.DEVICE_ROUTES} / 300)"),
        record("engine:moe_balancedness:rate5m", f"sum without (layer) ({mean})\n/ (sum without (layer) ({most}) > 0)"),
        record("engine:moe_cross_device_ratio:rate5m", f"{remote}\n/ ({located} > 0)"),
        active(
            f"({partial}) * on ({ENGINE}) group_left () min without (layer) ({_DEVICE_ELBI})\n"
            f"< {threshold('device_elbi')}",
            "device_imbalance",
        ),
    ]
