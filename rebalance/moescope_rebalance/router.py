"""Which temperature and which bias to ask for, given what the shadow router predicts for a few candidates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moescope.routing.measures import layer_mean, ratio, shares
from moescope.routing.steps import Array

TAU_FACTORS = np.geomspace(1 / 4, 4, 7)  # of the temperature in force; the middle one is 1
_MOST_LAYERS = 0.75
_SMALLEST_SHIFT = 0.1  # of log tau: sampling alone moves the solution by half as much
_SMALLEST_LOCAL_SHIFT = 0.3  # a change of traffic moves single layers this far

_GAINS = 2.0 ** np.arange(-6, 3)  # logits of bias per unit of excess load; flat routers need the small ones
_BUDGET_MARGIN = 0.95


@dataclass(frozen=True)
class Forecast:
    """What K candidates would have done in L layers. NaN where a layer had no sample."""

    elbi: Array  # [K, L]
    entropy: Array  # [K, L]
    moved: Array  # [K, L] share of routing weight, counted from the first candidate
    tokens: Array  # [L]

    @classmethod
    def of(cls, reports: Sequence[Mapping[str, Any]], layers: tuple[int, ...]) -> Forecast:
        """The ranks' reports, weighed by their tokens."""
        tokens = np.zeros(len(layers))
        sums = np.zeros((3, len(reports[0]["elbi"]), len(layers)))
        for report in reports:
            rows = np.searchsorted(layers, report["layers"])
            values = np.array([report["elbi"], report["entropy"], report["moved"]], np.float64)
            sums[:, :, rows] += np.nan_to_num(values) * report["tokens"]
            tokens[rows] += report["tokens"]
        elbi, entropy, moved = ratio(sums, tokens)
        return cls(elbi, entropy, moved, tokens)


def means(values: Array) -> Array:
    """Each candidate's mean over the layers that are known. [K, L] -> [K]"""
    return np.array([layer_mean(row) for row in values])


def solve_tau(entropy: Array, target: Array, experts: int) -> float:
    """The factor on tau that gives the target's mean entropy. entropy [TAU_FACTORS, L], target [L]"""
    known = np.isfinite(target + entropy[0])
    if not known.any():
        return np.nan
    # The log-odds of entropy are nearly linear in log tau.
    filled = (np.vstack([entropy, target])[:, known].mean(axis=1) / np.log(experts)).clip(1e-6, 1 - 1e-6)
    odds = np.log(filled / (1 - filled))
    return float(np.exp(np.interp(odds[-1], odds[:-1], np.log(TAU_FACTORS))))


def restoring_tau(entropy: Array, target: Array, tau: Array, flagged: Array, experts: int) -> Array:
    """The temperatures [L] that undo a shift of entropy, first noticed in the `flagged` [L] layers.

    Traffic moves single layers about as far as a fault does, so the layers that have shifted alike share one factor.
    `entropy` [TAU_FACTORS, L] is predicted around today's `tau` [L].
    """
    own = np.log([solve_tau(entropy[:, [row]], target[[row]], experts) for row in range(len(tau))])
    flagged = flagged & np.isfinite(own)
    if not flagged.any():
        return tau
    common = np.quantile(own[flagged], 0.5, method="lower")
    alike = abs(own - common) < abs(own)
    everywhere = alike.sum() >= _MOST_LAYERS * np.isfinite(own).sum()
    rows = np.ones_like(flagged) if everywhere else flagged & alike
    factor = solve_tau(entropy[:, rows], target[rows], experts)
    smallest = _SMALLEST_SHIFT if everywhere else _SMALLEST_LOCAL_SHIFT
    if not abs(np.log(factor)) > smallest:
        return tau
    restored = np.where(rows, tau * factor, tau)
    return np.where(rows & (abs(np.log(restored)) < smallest), 1, restored)


def at_factors(values: Array, factors: Array) -> Array:
    """A prediction [TAU_FACTORS, L], read off at each layer's own factor [L]. -> [L]"""
    grid = np.log(TAU_FACTORS)
    return np.array([np.interp(at, grid, curve) for at, curve in zip(np.log(factors), values.T, strict=True)])


def excess_load(counts: Array, wanted: Array | None = None) -> Array:
    """Each expert's load beyond its share of `wanted`, or an even one, in mean loads. 0 if unknown. [L, E] -> [L, E]"""
    experts = counts.shape[1]
    return np.asarray(np.nan_to_num((shares(counts) - (1 / experts if wanted is None else shares(wanted))) * experts))


def bias_candidates(bias: Array, excess: Array, bound: float, step: float = np.inf) -> Array:
    """Ever larger steps from `bias` against the `excess` load, the first of them none. [L, E], [L, E] -> [K, L, E]"""
    steps = (np.append(0, _GAINS)[:, None, None] * excess).clip(-step, step)
    return np.asarray((bias - steps).round(5).clip(-bound, bound), np.float32)  # as a bias file keeps it


def evenest_bias(candidates: Array, elbi: Array) -> Array:
    """The candidate with the best ELBI in each layer, and the smallest among equals. [K, L, E], [K, L] -> [L, E]"""
    return np.asarray(candidates[np.nan_to_num(elbi, nan=-np.inf).argmax(axis=0), np.arange(elbi.shape[1])])


@dataclass(frozen=True)
class Blend:
    weights: Array  # [K] of the candidates, summing to 1
    at_budget: bool  # more balance is to be had, but only beyond the budget


def within_budget(elbi: Array, moved: Array, budget: float) -> Blend:
    """The best balance that moves no more than `budget`. elbi and moved are [K]; one candidate moves nothing."""
    allowed = budget * _BUDGET_MARGIN  # The next tokens will differ from the sample.
    inside = int(np.where(moved <= allowed, elbi, -np.inf).argmax())
    better = (moved > allowed) & (elbi > elbi[inside])
    weights = np.zeros(len(elbi))
    weights[inside] = 1
    if better.any():
        extra = np.where(better, moved - moved[inside], np.inf)
        beyond = int(((elbi - elbi[inside]) / extra).argmax())
        weights[beyond] = (allowed - moved[inside]) / extra[beyond]
        weights[inside] -= weights[beyond]
    return Blend(weights, bool(better.any()))
