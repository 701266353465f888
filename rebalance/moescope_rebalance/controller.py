"""The controller's rules: which action cures what, when it may be tried, and whether it has worked."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from moescope.routing.steps import Array

# In the order in which they are tried: what changes no output comes first, and a bias, which costs quality, last.
REMEDIES = {
    "cache_misses": "cache_size",
    "device_imbalance": "placement",
    "entropy_shift": "tau",
    "overflow": "capacity_factor",
    "hot_expert": "bias",
    "expert_imbalance": "bias",
}
LOAD_CONDITIONS = ("hot_expert", "expert_imbalance", "dead_experts", "device_imbalance", "overflow")

_DELIVERED = 1 / 3


def is_worthwhile(gain: float, moved: float, budget: float) -> bool:
    """Whether a `gain` in ELBI is worth replacing a bias that has `moved` this much. One beyond the budget has to go.

    With the budget spent, a new bias is only a refit, which chance in the sample favours by up to 0.03.
    """
    return moved > budget or gain >= (0.05 if moved > 0.8 * budget else 0.02)


def delivered(predicted: float, measured: float) -> bool:
    """Whether an action's measured gain bears out the predicted one. A gain that is not known does not."""
    return measured >= _DELIVERED * predicted


def limited_tau(wanted: Array, current: Array, step: float, limit: float) -> Array:
    """As near to `wanted` [L] as one step from `current` [L] goes, and within a factor of `limit` of 1."""
    return np.asarray(wanted.clip(current / step, current * step).clip(1 / limit, limit), np.float32)


def steady_elbi(elbi: Array, tokens: Array, experts: int, top_k: int) -> Array:
    """ELBI [..., L] without what chance takes off it, so that samples of different `tokens` [L] can be compared."""
    chance = (experts / top_k - 1) / np.maximum(tokens, 1)
    return np.asarray(1 - np.sqrt(np.maximum((1 - elbi) ** 2 - chance, 0)))


@dataclass
class Pacing:
    """When one action may next be tried."""

    after: float = -math.inf  # on the caller's clock, whatever calls for it
    review: float = -math.inf  # if only `layers` call for it, where it has nothing more to give
    layers: frozenset[int] = frozenset()

    def is_due(self, now: float, layers: Collection[int]) -> bool:
        """`layers` call for the action now. With none, it is only due for review."""
        if not layers:
            self.layers = frozenset()
        return now >= self.after and (now >= self.review or not self.layers.issuperset(layers))

    def rest(self, now: float, seconds: float) -> None:
        self.after = max(self.after, now + seconds)

    def settle(self, now: float, seconds: float, layers: Collection[int]) -> None:
        self.review, self.layers = now + seconds, self.layers.union(layers)
