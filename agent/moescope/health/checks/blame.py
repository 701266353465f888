"""Which of a layer's experts the tokens with the largest errors went through. The figures quoted are Granite's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moescope.routing.steps import Array

# An expert is blamed if its tokens' errors grow this much more than the others'. At 6 sigmas, rounding reaches 1.4.
_EXPERT_RATIO = 2.0
_EXPERT_SIGMAS = 6.0  # so many experts are tested that 5 comes by chance
_LEAST_SPREAD = 0.05  # of the logarithm of an error
_FEWEST_TOKENS = 3  # through an expert
_FEWEST_OTHERS = 16
_MOST_EXPERTS = 8
# A rank's experts are blamed if a token that met one has a larger error than one that met none, in this share of such
# pairs. Rounding and faults in attention reach 0.86.
_RANK_SEPARATION = 0.9
_RANK_SIGMAS = 4.0  # Few ranks are tested, and few tokens miss a large one.
_RANK_RATIO = 3.0
_BETTER_SEPARATION = 0.02  # by which a rank must beat the experts of it that were blamed singly


def blamed_experts(before: Array, after: Array, ids: Array) -> tuple[int, ...]:
    """The experts whose tokens' errors grew, the likeliest first. before [layers, T], after [T], ids [T, k]"""
    known = np.isfinite(before).all(axis=0) & np.isfinite(after)
    if known.sum() < _FEWEST_TOKENS + _FEWEST_OTHERS:
        return ()
    usual, growth, ids = np.log(before[:, known]).mean(axis=0), np.log(after[known]), ids[known]
    # Some tokens have larger errors in every layer, so take out what the layers before explain.
    usual = usual - usual.mean()
    growth = growth - usual * np.clip(usual @ growth / (usual @ usual + 1e-3), 0, 1)
    experts = np.unique(ids[ids >= 0])
    through = (ids[:, :, None] == experts).any(axis=1)  # [T, experts]
    blamed: list[int] = []
    needed, left = _EXPERT_RATIO, np.ones(len(growth), bool)
    while len(blamed) < _MOST_EXPERTS and (grown := _most_grown(growth[left], through[left])) and grown[1] >= needed:
        blamed.append(grown[0])
        # Attention passes a little of the error on to like tokens, which share experts of their own.
        needed = max(needed, np.sqrt(grown[1]))
        left &= ~through[:, grown[0]]  # Its tokens also went through innocent experts.
    for column in blamed[:-1]:  # One may have stood out only for sharing its tokens with those found after it.
        own = through[:, column] & ~through[:, [other for other in blamed if other != column]].any(axis=1)
        if not own.any() or np.median(growth[own]) - np.median(growth[left]) < np.log(_EXPERT_RATIO):
            blamed.remove(column)
    return tuple(experts[blamed].tolist())


def _most_grown(growth: Array, through: Array) -> tuple[int, float] | None:
    """The column that stands out most by a t test, and its errors over the others'. growth [T], through [T, experts]"""
    tokens, own = len(growth), through.sum(axis=0)
    testable = (own >= _FEWEST_TOKENS) & (tokens - own >= _FEWEST_OTHERS)
    if not testable.any():
        return None
    balance = np.where(testable, own * (tokens - own) / tokens, np.inf)
    gap = (growth - growth.mean()) @ through / balance  # the mean of its tokens, less that of the others
    explained = np.where(testable, gap**2 * np.where(testable, balance, 0) / tokens, 0)
    spread = np.sqrt(np.maximum(growth.var() - explained, 0)) + _LEAST_SPREAD
    sigmas = np.sign(gap) * np.sqrt(explained * tokens) / spread
    best = int(sigmas.argmax())
    if sigmas[best] < _EXPERT_SIGMAS:
        return None
    return best, float(np.exp(np.median(growth[through[:, best]]) - np.median(growth[~through[:, best]])))


def blamed_rank(errors: Array, ids: Array, experts: int, singly: tuple[int, ...]) -> tuple[int, ...]:
    """All experts of one rank, if they explain the errors better than those that were blamed `singly`; else those.

    When a whole rank fails, nearly every token meets one of its experts, so that none of them stands out. But the few
    tokens that meet none do. A rank is taken to hold an equal run of the experts, as engines deal them out at first.
    errors [T], above 0; ids [T, k]
    """
    errors, ids = errors[np.isfinite(errors)], ids[np.isfinite(errors)]
    best = singly
    needed = max(_RANK_SEPARATION, _separation(errors, _meeting(ids, singly)) + _BETTER_SEPARATION)
    sizes = (size for size in range(2, experts // 2 + 1) if experts % size == 0)
    for held in (range(first, first + size) for size in sizes for first in range(0, experts, size)):
        met = _meeting(ids, held)
        if any(expert not in held for expert in singly) or (separation := _separation(errors, met)) <= needed:
            continue
        by_chance = np.sqrt((len(met) + 1) / (12 * met.sum() * (~met).sum()))  # as in the Mann-Whitney test
        ratio = np.median(errors[met]) / np.median(errors[~met])
        if separation - 0.5 >= _RANK_SIGMAS * by_chance and ratio >= _RANK_RATIO:
            best, needed = (*singly, *(expert for expert in held if expert not in singly)), separation
    return best


def _meeting(ids: Array, experts: Sequence[int]) -> Array:
    """[T] bool: the token went through one of the experts."""
    return np.asarray(np.isin(ids, experts).any(axis=1))


def _separation(errors: Array, met: Array) -> float:
    """Of the pairs of a token that `met` the experts and one that did not, the share where the first errs more."""
    if min(met.sum(), (~met).sum()) < _FEWEST_TOKENS:
        return 0.0
    others = np.sort(errors[~met])
    return float(np.searchsorted(others, errors[met]).mean() / len(others))
