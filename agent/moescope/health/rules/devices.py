"""The rules on how routes fall on GPUs: uneven load, and routes that leave their token's GPU."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from moescope.health.rules.view import View, above
from moescope.health.verdict import Finding
from moescope.routing import measures
from moescope.routing.measures import layer_mean, ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings


def mean_device_imbalance(now: View, settings: ConditionSettings, held: Array) -> Finding | None:
    """A step waits for every layer, so the mean of layers counts. One layer counts if it is twice as uneven."""
    finding = device_imbalance(now, settings, held)
    if finding is None or finding.strength is None:
        return None
    variation = np.fmax(layer_mean(finding.strength), finding.strength / 2)
    layers = finding.layers & above(variation, 1 - settings.device_elbi, settings, held)
    return replace(finding, layers=layers, actionable=variation > 1 - settings.device_elbi_action)


def device_imbalance(now: View, settings: ConditionSettings, held: Array) -> Finding | None:
    load = now.tally.device_routes
    if load.shape[1] < 2:
        return None
    text = "device ELBI is {value:.2f}, below {threshold:.2f}"
    return uneven_load(now, load, settings.device_elbi, settings.device_elbi_action, text, settings, held)


def cross_device_beyond_random(now: View, settings: ConditionSettings, held: Array) -> Finding | None:
    """A random placement on D devices sends 1 - 1/D of routes to another device, so only the excess counts."""
    devices = now.tally.device_routes.shape[1]
    return cross_device_above(now, 1 - 1 / devices + settings.cross_device_excess) if devices else None


def uneven_load(
    now: View, load: Array, warn: float, act: float, text: str, settings: ConditionSettings, held: Array
) -> Finding:
    elbi = now.only(measures.elbi(load))
    variation = 1 - measures.elbi_beyond_chance(elbi, load.mean(axis=1))
    layers = above(variation, 1 - warn, settings, held)
    return Finding(layers, elbi, warn, text, actionable=variation > 1 - act, strength=variation)


def cross_device_above(now: View, limit: float) -> Finding:
    """The mean of layers must exceed the limit too: in one layer, it is luck where the busy experts sit."""
    share = now.only(ratio(now.tally.remote, now.tally.located))
    text = "{value:.0%} of routes leave their token's GPU, above {threshold:.0%}"
    return Finding((share > limit) & (layer_mean(share) > limit), share, limit, text)
