"""Whether silent experts are dead, or only have nothing to do in this traffic."""

from __future__ import annotations

import numpy as np

from moescope.health.rules.view import USUAL_VARIETY, View, load_on, narrower_input, quantile, raised_to_upper_quartile
from moescope.health.verdict import Finding
from moescope.routing.measures import ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings

MIN_DISPERSION = 0.25  # even in steady traffic, an expert's rate is taken to vary by half (CV squared)


def dead_experts(now: View, usual: View, settings: ConditionSettings) -> Finding | None:
    """An expert's count is taken as negative binomial, as dispersed as the counts of the experts that still speak."""
    counts = now.tally.counts
    expected = usual.rates * now.only(now.tally.tokens).astype(np.float32)[:, None]
    silent = (counts == 0) & (expected > 2)
    rows, columns = np.divmod(np.flatnonzero(silent), counts.shape[1])
    mean = expected[rows, columns]
    dispersion = MIN_DISPERSION + 1 / usual.tally.counts[rows, columns]
    # Each pays at least 1 for being picked, so most windows end here.
    if not (np.bincount(rows, np.log1p(dispersion * mean) / dispersion - 1) > settings.dead_evidence).any():
        return None
    # Sampling alone gives a count this many times its mean as variance, since the reference is a sample too.
    chance = (1 + ratio(now.tally.tokens, usual.tally.tokens)).astype(np.float32)
    dispersion = (
        dispersion
        + settings.contrast / 2 * raised_to_upper_quartile(_dispersion_of_losses(counts, expected, chance))[rows]
    )
    varied = now.variety >= np.maximum(USUAL_VARIETY * usual.variety, settings.min_variety)
    repeats = max(quantile(_repeats(counts, expected, chance, varied), 0.5), 1)
    surprise = np.minimum(np.log1p(dispersion * mean) / dispersion, mean / repeats)
    # Some of many experts are silent by chance, so the evidence pays for picking these ones out.
    layers, experts = counts.shape
    silent[rows, columns] = unlikely = surprise > 2
    picked = silent.sum(axis=1)
    penalty = picked * np.log(np.e * experts / np.maximum(picked, 1))
    strength = (np.bincount(rows[unlikely], surprise[unlikely], layers) - penalty) / settings.dead_evidence
    share = load_on(usual, silent)
    return Finding(
        (strength > 1) & ~narrower_input(now, usual, strength > 1),
        share,
        0.0,
        "no routes go to {experts}, against {usual:.1%} of the load before",
        silent,
        share,
        strength=strength,
    )


def _dispersion_of_losses(counts: Array, expected: Array, chance: Array) -> Array:
    """The dispersion (CV squared) that is implied by what the speaking experts have lost, beyond chance. [L]"""
    active = (counts > 0) & (expected > 2)
    kept = np.where(active, np.minimum((counts + 1) / (expected + 1), 1), 1)
    # Half the gamma deviance, of losses alone, averages a quarter of the dispersion.
    excess = 4 * (kept - 1 - np.log(kept)).sum(axis=1) - chance * (active / (expected + 2)).sum(axis=1)
    return np.asarray(np.maximum(ratio(excess, active.sum(axis=1)), 0))


def _repeats(counts: Array, expected: Array, chance: Array, varied: Array) -> Array:
    """How many times each token seems to come: input that repeats itself leaves experts silent by chance. [L]

    So silence counts as misfit too, which hides a fault in most layers. It does not count where repetition cannot
    explain it: the others fit well, and the input is `varied` or the same experts are silent in nearly all layers.
    """
    routes, active = counts.sum(axis=1), counts > 0
    expected_active = expected * active
    misfit = (
        8
        * routes
        * (1 - ratio(np.sqrt(counts * expected_active).sum(axis=1), np.sqrt(routes * expected_active.sum(axis=1))))
    )
    active_experts = active.sum(axis=1)
    silent = 1 - ratio(expected_active.sum(axis=1), expected.sum(axis=1))
    everywhere = active.sum(axis=0) <= np.count_nonzero(routes) / 10
    shared = ratio(expected[:, everywhere].sum(axis=1), expected.sum(axis=1)) > 0.9 * silent
    # Repetition that leaves half of the load silent gives the others a CV squared of 0.15.
    unexplained = (varied | shared) & (silent < 0.5) & (misfit - chance * active_experts < 0.1 * routes)
    return ratio(misfit + np.where(unexplained, 0, 4 * routes * silent), chance * (active_experts - 1).clip(1))
