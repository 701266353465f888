"""The rule that notes a move of the load from the baseline, in a layer and in the mean of layers."""

from __future__ import annotations

from moescope.health.rules.damage import routed_as_before
from moescope.health.rules.view import View, above
from moescope.health.verdict import Finding
from moescope.routing.measures import layer_mean
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings

FIRST_LAYER_SHARE = 0.5  # of the limit. No expert can move the first router, so other tokens must have.
_OTHER_TRAFFIC = (
    "Nothing, as a rule: known tokens keep their experts, so the traffic has changed. "
    "A placement made for the old traffic may be stale."
)


def load_drift(now: View, bits: Array, settings: ConditionSettings, held: Array) -> Finding:
    limit = settings.drift_bits
    layers = above(bits, limit, settings, held) & above(layer_mean(bits), limit, settings, held)
    by_traffic = layers.any() and bits[0] > FIRST_LAYER_SHARE * limit and routed_as_before(now)
    text = "load has moved {value:.3f} bits from the baseline"
    return Finding(layers, bits, limit, text, advice=_OTHER_TRAFFIC if by_traffic else "")
