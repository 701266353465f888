"""What the agent concludes, and the words that it says it in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from moescope.api.health import Severity
from moescope.routing.steps import Array

# Each condition's severity and what to do about it, worst first. These come from checks, and the rest from the routing.
CHECK_CONDITIONS: dict[str, tuple[Severity, str]] = {
    "model_broken": (
        "critical",
        "Send traffic to another model and roll back the latest checkpoint or engine change. "
        "If nothing was changed, restart the engine and test the GPU.",
    ),
    "model_suspect": (
        "warning",
        "Roll back the latest checkpoint or engine change, or restart the engine to load its weights again. "
        "If the change is intended, run `moescope baseline reset`.",
    ),
    "model_changed": ("info", "Nothing, if the weights, the precision or the engine were meant to change."),
}
CONDITIONS: dict[str, tuple[Severity, str]] = {
    "router_collapse": (
        "critical",
        "Send traffic to another model and roll back the latest checkpoint or engine change. "
        "Known causes are a quantised router and broken position ids.",
    ),
    "nonfinite_logits": (
        "critical",
        "Send traffic to another model. Look just before the first of these layers for damaged weights, "
        "an overflow in float16 or FP8, or a failing GPU.",
    ),
    "model_suspect": CHECK_CONDITIONS["model_suspect"],
    "invalid_routes": (
        "warning",
        "The routing kernel is at fault. Roll back the latest engine change or choose another MoE backend, "
        "and run `moescope check` to see the harm.",
    ),
    "invalid_positions": (
        "warning",
        "Roll back the latest change to the engine or to the program that gives it position ids, "
        "and run `moescope check` to see the harm.",
    ),
    "entropy_shift": (
        "warning",
        "Check the scale of the router weights and their quantisation. "
        "`rebalance --tau X --dry-run` shows what a temperature would restore.",
    ),
    "dead_experts": (
        "warning",
        "Check these experts' router rows, correction bias and placement. "
        "If the change is intended, run `moescope baseline reset`.",
    ),
    "hot_expert": (
        "warning",
        "Check this expert's router row and correction bias, and give it a replica with `rebalance plan`. "
        "If the change is intended, run `moescope baseline reset`.",
    ),
    "expert_imbalance": (
        "warning",
        "Check these layers' router weights and correction bias. "
        "`rebalance --bias BOUND --dry-run` shows what a selection bias would even out.",
    ),
    "device_imbalance": ("warning", "Run `rebalance plan` for a placement that evens out the GPUs."),
    "cross_device_share": ("warning", "Run `rebalance plan` with more `--slots`, so that busy experts get replicas."),
    "overflow": ("warning", "If the engine drops routes, raise its limit with `rebalance --capacity-factor X`."),
    "cache_misses": ("warning", "Enlarge the expert cache with `rebalance --cache-size N`."),
    "drift": (
        "info",
        "Other traffic or a change in the model may be the cause. `moescope check` tells which.",
    ),
}
# What steering can cause by itself.
FROM_STEERING = ("router_collapse", "entropy_shift", "dead_experts", "hot_expert", "expert_imbalance", "drift")


@dataclass(frozen=True)
class Verdict:
    """A condition that holds. `experts`, `value` and `threshold` describe the worst of its layers."""

    condition: str
    severity: Severity
    layers: tuple[int, ...]  # the model's own numbers, ascending
    experts: tuple[int, ...]
    value: float
    threshold: float
    summary: str
    advice: str
    actionable: bool = False  # crossed the level that calls the controller
    tokens: tuple[int, int] | None = None  # gone by when it began, by estimate, and when it was last present
    detected: int | None = None  # tokens gone by when it was noticed


@dataclass(frozen=True)
class Finding:
    """What a rule sees in one span of tokens."""

    layers: Array  # [L] bool
    value: Array  # [L]
    threshold: Array | float  # [L]
    text: str  # formatted with the worst layer's value, threshold, usual and experts
    experts: Array | None = None  # [L, E] bool
    usual: Array | float = np.nan  # [L] the value in the reference
    actionable: Array | bool = False  # [L]
    strength: Array | None = None  # [L] ranks the layers and the spans, where a higher value is not simply worse
    advice: str = ""  # in place of the condition's own
    # Of a sequential rule. The fault is present in the tokens whose level lies beyond `edge`, on the side of `sign`.
    edge: Array | float = np.nan  # [L]
    sign: Array | float = 1  # [L]
    patience: Array | float = 0  # [L] tokens without it that do not yet show that it is over, if above `confirm_tokens`


def numbers(noun: str, values: Sequence[int], most: int = 8) -> str:
    """For example "layers 0-3, 7", or "layer 7"."""
    runs = [[value for _, value in run] for _, run in groupby(enumerate(values), lambda pair: pair[1] - pair[0])]
    named = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    others = sum(len(run) for run in runs[most:])
    return f"{noun}{'s' * (len(values) != 1)} {named}{f' and {others} more' if others else ''}"
