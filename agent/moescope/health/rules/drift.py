"""The rule that notes a change of traffic: load has moved from the baseline, in a layer and in the mean of layers."""

from __future__ import annotations

from moescope.health.rules.view import above
from moescope.health.verdict import Finding
from moescope.routing.measures import layer_mean
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings


def traffic_drift(bits: Array, settings: ConditionSettings, held: Array) -> Finding:
    limit = settings.drift_bits
    layers = above(bits, limit, settings, held) & above(layer_mean(bits), limit, settings, held)
    return Finding(layers, bits, limit, "load has moved {value:.3f} bits from the baseline")
