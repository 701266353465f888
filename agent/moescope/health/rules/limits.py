"""The rules that need no baseline. Each gets the layers where it `held`, in which its limit eases."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from moescope.health.rules.view import View
from moescope.health.verdict import Finding
from moescope.routing import measures
from moescope.routing.measures import layer_mean, ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings

Rule = Callable[[View, ConditionSettings, Array], Finding | None]

PROSE_VARIETY = 128  # different tokens in a run of ordinary text or code, at the least
FEW_KINDS = 4  # different tokens that no healthy router treats alike in most of its layers
MIN_NONFINITE = 4  # tokens


def router_collapse(now: View, limits: ConditionSettings, held: Array) -> Finding:
    """Different tokens go to the same experts. The less varied the input, the less spread a healthy layer shows."""
    spread, variety = now.spread, now.variety
    limit = limits.collapse_spread * np.where(np.isnan(variety), 0.5, np.minimum(variety / PROSE_VARIETY, 1))
    low = spread < limit
    # A healthy layer may well have one expert for all ten digits. It is not so with eight experts, or most layers.
    kinds = FEW_KINDS if low.sum() > max(now.enough.sum() / 2, 1) else limits.min_variety / min(now.top_k, 3)
    # A collapsed model soon writes one token over and over, which must not clear it.
    still = held & (spread < limits.collapse_spread * (1 + limits.hysteresis))
    return Finding(
        low & ~(variety < kinds) | still,
        spread,
        np.where(low, limit, limits.collapse_spread),
        "nearly every token goes to {experts}: spread is {value:.3f}, where 1 is even",
        now.rates > 0.5,
        strength=-spread,
    )


def nonfinite_logits(now: View, limits: ConditionSettings, held: Array) -> Finding:
    share = ratio(now.tally.nonfinite, now.tally.sampled)
    layers = _above(share, limits.nonfinite_share, limits, held) & (held | (now.tally.nonfinite >= MIN_NONFINITE))
    return Finding(layers, share, limits.nonfinite_share, "{value:.1%} of tokens have NaN or infinite router logits")


def mean_device_imbalance(now: View, limits: ConditionSettings, held: Array) -> Finding | None:
    """A step waits for every layer, so the mean of layers counts. One layer counts if it is twice as uneven."""
    finding = device_imbalance(now, limits, held)
    if finding is None or finding.strength is None:
        return None
    variation = np.fmax(layer_mean(finding.strength), finding.strength / 2)
    layers = finding.layers & _above(variation, 1 - limits.device_elbi, limits, held)
    return replace(finding, layers=layers, actionable=variation > 1 - limits.device_elbi_action)


def device_imbalance(now: View, limits: ConditionSettings, held: Array) -> Finding | None:
    load = now.tally.device_routes
    if load.shape[1] < 2:
        return None
    text = "device ELBI is {value:.2f}, below {threshold:.2f}"
    return _uneven(now, load, limits.device_elbi, limits.device_elbi_action, text, limits, held)


def cross_device_beyond_random(now: View, limits: ConditionSettings, held: Array) -> Finding | None:
    """On D devices a route leaves its token's with odds 1 - 1/D, whatever the model. Only more than that is news."""
    devices = now.tally.device_routes.shape[1]
    return _cross_device(now, 1 - 1 / devices + limits.cross_device_excess) if devices else None


def dropped_routes(now: View, limits: ConditionSettings, held: Array) -> Finding:
    share = now.only(ratio(now.tally.dropped, now.tally.droppable))
    text = "{value:.1%} of routes are dropped, above {threshold:.0%}"
    return Finding(_above(share, limits.overflow, limits, held), share, limits.overflow, text, actionable=True)


def cache_misses(now: View, limits: ConditionSettings, held: Array) -> Finding:
    """Judged on the whole model, since one size serves all layers."""
    misses, lookups = now.only(now.tally.cache_misses), now.only(now.tally.cache_lookups)
    share, whole = ratio(misses, lookups), float(ratio(np.nansum(misses), np.nansum(lookups)))
    limit = limits.cache_misses * (1 - limits.hysteresis * bool(held.any()))
    text = "{value:.1%} of routes miss the expert cache, above {threshold:.0%}"
    return Finding(np.logical_and(share > limit, whole > limit), share, limits.cache_misses, text, actionable=True)


def low_elbi(now: View, limits: ConditionSettings, held: Array) -> Finding:
    text = "ELBI is {value:.2f}, below {threshold:.2f}"
    return _uneven(now, now.tally.counts, limits.elbi, limits.elbi_action, text, limits, held)


def low_entropy(now: View, limits: ConditionSettings, held: Array) -> Finding:
    layers = now.entropy < limits.entropy_nats * (1 + limits.hysteresis * held)
    text = "router entropy is {value:.2f} nats, below {threshold:.2f}"
    return Finding(layers, now.entropy, limits.entropy_nats, text, actionable=True, strength=-now.entropy)


def high_peak_to_mean(now: View, limits: ConditionSettings, held: Array) -> Finding:
    times = ratio(now.rates, now.rates.mean(axis=1, keepdims=True))
    hot = _above(times, limits.peak_to_mean, limits, held[:, None])
    text = "up to {value:.1f} times the mean load goes to {experts}"
    return Finding(np.asarray(hot.any(axis=1)), times.max(axis=1), limits.peak_to_mean, text, hot)


def dropped_or_modelled_overflow(now: View, limits: ConditionSettings, held: Array) -> Finding:
    if now.tally.droppable.any():
        return dropped_routes(now, limits, held)
    share = now.only(ratio(now.tally.step_overflow, now.tally.step_routes))
    text = "{value:.1%} of routes exceed a modelled capacity, above {threshold:.0%}, though none is dropped"
    return Finding(_above(share, limits.overflow, limits, held), share, limits.overflow, text)


def high_cross_device(now: View, limits: ConditionSettings, held: Array) -> Finding:
    return _cross_device(now, limits.cross_device * (1 - limits.hysteresis * held.any()))


CRITICAL: dict[str, Rule] = {"router_collapse": router_collapse, "nonfinite_logits": nonfinite_logits}
ADAPTIVE: dict[str, Rule] = {
    "device_imbalance": mean_device_imbalance,
    "cross_device_share": cross_device_beyond_random,
    "overflow": dropped_routes,
    "cache_misses": cache_misses,
}
FIXED: dict[str, Rule] = ADAPTIVE | {
    "entropy_shift": low_entropy,
    "hot_expert": high_peak_to_mean,
    "expert_imbalance": low_elbi,
    "device_imbalance": device_imbalance,
    "cross_device_share": high_cross_device,
    "overflow": dropped_or_modelled_overflow,
}


def traffic_drift(bits: Array, limits: ConditionSettings, held: Array) -> Finding:
    layers = _above(bits, limits.drift_bits, limits, held) & _above(layer_mean(bits), limits.drift_bits, limits, held)
    return Finding(layers, bits, limits.drift_bits, "load has moved {value:.3f} bits from the baseline")


def _above(value: Array | float, limit: float, limits: ConditionSettings, held: Array) -> Array:
    return np.asarray(value > limit * (1 - limits.hysteresis * held))


def _uneven(
    now: View, load: Array, warn: float, act: float, text: str, limits: ConditionSettings, held: Array
) -> Finding:
    elbi = now.only(measures.elbi(load))
    variation = 1 - measures.elbi_beyond_chance(elbi, load.mean(axis=1))
    layers = _above(variation, 1 - warn, limits, held)
    return Finding(layers, elbi, warn, text, actionable=variation > 1 - act, strength=variation)


def _cross_device(now: View, limit: float) -> Finding:
    """Judged on the mean of layers: in any one layer, it is luck whether the busy experts are near."""
    share = now.only(ratio(now.tally.remote, now.tally.located))
    text = "{value:.0%} of routes leave their token's GPU, above {threshold:.0%}"
    return Finding((share > limit) & (layer_mean(share) > limit), share, limit, text)
