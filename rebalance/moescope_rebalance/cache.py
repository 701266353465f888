"""How many experts of each layer a cache should keep resident."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from moescope.routing.steps import Array
from moescope_rebalance.decision import NoChange, Proposal, Verification, verify_fall

MEMORY_SHARE = 0.8  # of the free memory that one growth may take; activations and the KV cache need the rest


@dataclass(frozen=True)
class CacheChoice:
    size: int  # resident experts per layer
    miss_ratio: float  # predicted at that size
    needed: int  # the smallest size that meets the target, limits aside
    limit: Literal["maximum", "memory"] | None  # what keeps `size` below `needed`


def scaled_to(ratios: Array, size: int, measured: float) -> Array:
    """`MissCurve`'s ratios [E + 1] for a cache with another policy, which at `size` misses `measured` of the routes."""
    return np.minimum(ratios * measured / ratios[size], 1) if ratios[size] > 0 and measured > 0 else ratios


def choose_size(
    ratios: Array, target: float, *, size: int, maximum: int, slot_bytes: float, free_bytes: float
) -> CacheChoice | None:
    """The smallest size whose miss ratio meets `target`, or the nearest that the limits allow. None if unknown.

    `ratios` [E + 1] is from `MissCurve`, `size` is today's, and `slot_bytes` is what one more expert in every layer
    takes. While `free_bytes` is NaN the cache does not grow.
    """
    meeting = np.flatnonzero(ratios[1:] <= target)
    if not len(meeting):
        return None
    needed = int(meeting[0]) + 1
    room = int(MEMORY_SHARE * free_bytes // slot_bytes) if free_bytes > 0 and slot_bytes > 0 else 0
    chosen = min(needed, maximum, size + room)
    if chosen == needed:
        return CacheChoice(chosen, float(ratios[chosen]), needed, None)
    return CacheChoice(chosen, float(ratios[chosen]), needed, "maximum" if chosen == maximum else "memory")


def propose(choice: CacheChoice | None, ratios: Array, size: int) -> Proposal | NoChange:
    """The controller only ever grows a cache, from today's `size`."""
    if choice is None:
        return NoChange("there are no steps to predict the cache's misses from")
    if choice.size > size:
        before, predicted = float(ratios[size]), choice.miss_ratio
        return Proposal(choice.size, f"to take misses from {before:.1%} to {predicted:.1%}", before, predicted)
    if choice.limit is None:
        return NoChange("the cache is large enough")
    limit = "its maximum" if choice.limit == "maximum" else "the free memory"
    return NoChange(f"the cache needs {choice.needed} experts a layer, beyond {limit}")


def verify(proposal: Proposal, misses: float) -> Verification:
    return verify_fall(proposal, misses, "miss the cache")
