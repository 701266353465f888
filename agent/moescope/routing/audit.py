"""What holds for every token of a sound model, whatever its input: rules on its experts and on its position."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from moescope.routing.steps import Array


@dataclass(frozen=True)
class RouteLimits:
    """What a router may choose."""

    groups: int = 1  # equal runs of experts
    chosen_groups: int = 1  # how many of them one token may use
    null_experts: bool = False  # Ids beyond the last expert stand for experts that do no work.


def invalid_routes(ids: Array, experts: int, limits: RouteLimits | None = None) -> Array:
    """Whether a token takes an expert twice, one that does not exist, or too many groups. ids [..., k] -> bool [...]

    The ids are logical. A negative one is no route, and breaks no rule.
    """
    limits = limits or RouteLimits()
    if limits.null_experts:
        ids = np.where(ids < experts, ids, -1)
    ids = np.sort(ids, axis=-1)
    routed = ids[..., :-1] >= 0  # and so is the next one
    invalid: Array = (ids[..., -1] >= experts) | (routed & (ids[..., 1:] == ids[..., :-1])).any(axis=-1)
    if limits.chosen_groups < limits.groups and experts % limits.groups == 0:
        groups = ids // (experts // limits.groups)
        invalid |= (routed & (groups[..., 1:] != groups[..., :-1])).sum(axis=-1) >= limits.chosen_groups
    return invalid


def invalid_positions(positions: Array, starts: Array, *, packed: bool = False) -> tuple[int, int]:
    """How many tokens follow another of their request, and how many of those are not at the next position.

    positions [T] are negative for padding, and `starts` are the rows at which requests begin. `packed`: more requests
    may begin elsewhere, so a position that goes back, or is 0, is taken for the start of one.
    """
    before, own = positions[:-1], positions[1:]
    follows = (before >= 0) & (own >= 0) & ~np.isin(np.arange(1, len(positions)), starts)
    if packed:
        follows &= (own >= before) & (own > 0)
    return int(follows.sum()), int((follows & (own != before + 1)).sum())
