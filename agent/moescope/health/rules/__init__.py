"""The rules behind the conditions, one file for each family.

Tokens of one request route alike, so counting statistics say little about how far healthy load can move. A rule that
compares with a reference therefore measures that in the same tokens, on something that its fault leaves alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol

from moescope.health.rules import (
    capacity,
    collapse,
    damage,
    dead_experts,
    devices,
    entropy,
    fixed,
    hot_expert,
    imbalance,
    impossible,
    late_drift,
)
from moescope.health.rules.spans import Spans
from moescope.health.rules.view import View
from moescope.health.verdict import Finding
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings, Profile


class SequentialRule(Protocol):
    """It looks at the latest tokens in spans of several lengths, and reports a fault once any of them proves it."""

    def find(self, spans: Spans) -> Iterable[Finding | None]: ...

    def level(self, tokens: View, experts: Array) -> Array:
        """The measure by which a fault is dated and followed; see latch.Level."""


# It compares the whole window with a limit. The last argument marks the layers where its condition already holds. [L]
LimitRule = Callable[[View, ConditionSettings, Array], Finding | None]

BY_THEMSELVES: dict[str, SequentialRule] = {
    "router_collapse": collapse,
    "nonfinite_logits": impossible.NONFINITE,
    "invalid_routes": impossible.INVALID_ROUTES,
    "invalid_positions": impossible.INVALID_POSITIONS,
}
BY_REFERENCE: dict[str, SequentialRule] = {
    "model_suspect": damage,
    "late_drift": late_drift,
    "entropy_shift": entropy,
    "dead_experts": dead_experts,
    "hot_expert": hot_expert,
    "expert_imbalance": imbalance,
}
REPORTED_AS = {"late_drift": "model_suspect"}  # Every other rule has the name of its condition.
_ADAPTIVE: dict[str, LimitRule] = {
    "device_imbalance": devices.mean_device_imbalance,
    "cross_device_share": devices.cross_device_beyond_random,
    "overflow": capacity.dropped_routes,
    "cache_misses": capacity.cache_misses,
}
_FIXED: dict[str, LimitRule] = {
    "entropy_shift": fixed.low_entropy,
    "hot_expert": fixed.high_peak_to_mean,
    "expert_imbalance": fixed.low_elbi,
    "device_imbalance": devices.device_imbalance,
    "cross_device_share": fixed.high_cross_device,
    "overflow": fixed.dropped_or_modelled_overflow,
}
LIMITS: dict[Profile, dict[str, LimitRule]] = {"adaptive": _ADAPTIVE, "fixed": _ADAPTIVE | _FIXED}
