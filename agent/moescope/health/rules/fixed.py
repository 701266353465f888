"""The rules that only the `fixed` profile has. They apply the customary limits literally, with no baseline."""

from __future__ import annotations

import numpy as np

from moescope.health.rules.capacity import dropped_routes
from moescope.health.rules.devices import cross_device_above, uneven_load
from moescope.health.rules.view import View, above
from moescope.health.verdict import Finding
from moescope.routing.measures import ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings


def low_elbi(now: View, settings: ConditionSettings, held: Array) -> Finding:
    text = "ELBI is {value:.2f}, below {threshold:.2f}"
    return uneven_load(now, now.tally.counts, settings.elbi, settings.elbi_action, text, settings, held)


def low_entropy(now: View, settings: ConditionSettings, held: Array) -> Finding:
    layers = now.entropy < settings.entropy_nats * (1 + settings.hysteresis * held)
    text = "router entropy is {value:.2f} nats, below {threshold:.2f}"
    return Finding(layers, now.entropy, settings.entropy_nats, text, actionable=True, strength=-now.entropy)


def high_peak_to_mean(now: View, settings: ConditionSettings, held: Array) -> Finding:
    times = ratio(now.rates, now.rates.mean(axis=1, keepdims=True))
    hot = above(times, settings.peak_to_mean, settings, held[:, None])
    text = "up to {value:.1f} times the mean load goes to {experts}"
    return Finding(np.asarray(hot.any(axis=1)), times.max(axis=1), settings.peak_to_mean, text, hot)


def dropped_or_modelled_overflow(now: View, settings: ConditionSettings, held: Array) -> Finding:
    if now.tally.droppable.any():
        return dropped_routes(now, settings, held)
    share = now.only(ratio(now.tally.step_overflow, now.tally.step_routes))
    text = "{value:.1%} of routes exceed a modelled capacity, above {threshold:.0%}, though none is dropped"
    return Finding(above(share, settings.overflow, settings, held), share, settings.overflow, text)


def high_cross_device(now: View, settings: ConditionSettings, held: Array) -> Finding:
    return cross_device_above(now, settings.cross_device * (1 - settings.hysteresis * held.any()))
