"""Whether silent experts are dead, or only have nothing to do in this traffic."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moescope.health.evidence import BUCKETS
from moescope.health.rules import across_layers
from moescope.health.rules.spans import Spans
from moescope.health.rules.view import (
    SMALL_VOCABULARY,
    USUAL_VARIETY,
    View,
    explained_by_input,
    load_on,
    quantile,
    raised_to_upper_quartile,
    upper_median,
)
from moescope.health.verdict import Finding
from moescope.routing.measures import ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings

MIN_DISPERSION = 0.25  # Even in steady traffic an expert's rate is taken to vary by half, which is this CV squared.
MIN_EXPECTED = 2  # An expert that expects no more routes than this is often silent by chance.
MIN_SURPRISE = 2  # A silence that is less surprising than this, in nats, is common by chance, and is not counted.
MAX_SILENT = 0.5  # Where this share of the load or more is silent, repetition is never ruled out.
MORE_SILENT = 0.2  # of a layer's experts. Two healthy checkpoints differ by less in how many are silent.
CLOSE_DOUBT = 1.5  # The few tokens just before a span may be one request, so they must give this much more evidence.
SAME_SPREAD = 0.95  # Unknown input counts as varied if most layers keep this share of their spread.
WIDE_SHARE = 0.6  # Only a loop silences experts by chance, so varied input needs this share of the evidence and doubt.
# That holds only for several ordinary experts. Rare ones belong to one kind of text, and very busy ones to one token.
ORDINARY_LOAD, ORDINARY_RATE = 0.1, 4  # their least share of the load, and their largest rate over the mean
ALIVE = 0.02  # Experts that get this share of their usual load back are alive.
GOOD_FIT = 0.1  # A CV squared well below the 0.15 that active experts show if repetition silences half of the load.


def find(spans: Spans) -> Iterator[Finding | None]:
    for _, now, usual in spans.comparisons:
        yield _silent(now, usual, spans)
        yield across_layers.starved(now, usual, spans.settings)
    for length in set(spans.lengths) - {BUCKETS}:
        yield _silent(spans.latest(length), spans.just_before(length), spans, CLOSE_DOUBT)
    if spans.predecessor and BUCKETS in spans.lengths:
        yield _more_silent(spans.latest(BUCKETS), spans.predecessor, spans.settings)
        yield across_layers.starved_beside(spans.latest(BUCKETS), spans.predecessor, spans.settings)


def level(tokens: View, experts: Array) -> Array:
    return load_on(tokens, experts)


def _silent(now: View, usual: View, spans: Spans, doubt: float = 1) -> Finding | None:
    """Sums how surprising it is, in nats, that experts have no route, given their rates in the reference.

    A count is taken as negative binomial, with the dispersion that the losses of the active experts show.
    """
    counts, settings = now.tally.counts, spans.settings
    expected = usual.rates * now.only(now.tally.tokens).astype(np.float32)[:, None]
    silent = (counts == 0) & (expected > MIN_EXPECTED)
    if not silent.any():
        return None
    varied = now.variety >= np.maximum(USUAL_VARIETY * usual.variety, SMALL_VOCABULARY)
    wide = varied | np.isnan(now.variety) & (upper_median(ratio(now.spread, usual.spread)) > SAME_SPREAD)
    # Once a loop has partly been learned, its active experts fit well, and only its silent ones seem out of place.
    silent &= wide[:, None] | (usual.rates * spans.silences <= MIN_EXPECTED)
    rows, columns = np.divmod(np.flatnonzero(silent), counts.shape[1])
    mean = expected[rows, columns]
    dispersion = MIN_DISPERSION + 1 / usual.tally.counts[rows, columns]
    # A repeated token that ends takes its expert along, so the reference must be as varied too.
    alike = wide & ~(upper_median(ratio(usual.spread, now.spread)) < SAME_SPREAD)
    caution = np.where(alike, WIDE_SHARE, 1)
    needed = doubt * settings.dead_evidence * caution
    # This is an upper bound on the evidence, since the penalty below is at least 1 for each silent expert. Most windows
    # fall short of it, and are spared the rest.
    if not (np.bincount(rows, np.log1p(dispersion * mean) / dispersion - 1, len(counts)) > needed).any():
        return None
    # Sampling alone gives a count this many times its mean as variance, since the reference is a sample too.
    chance = (1 + ratio(now.tally.tokens, usual.tally.tokens)).astype(np.float32)
    from_traffic = raised_to_upper_quartile(_dispersion_of_losses(counts, expected, chance))
    repeats = max(quantile(_repeats(counts, expected, chance, varied), 0.5), 1)
    layers, experts = counts.shape

    def weighed(caution: Array) -> tuple[Array, Array]:
        """The evidence of each layer over what it needs, and which silences count."""
        varying = dispersion + settings.contrast / 2 * (from_traffic * caution)[rows]
        surprise = np.minimum(np.log1p(varying * mean) / varying, mean / repeats)
        unlikely = surprise > MIN_SURPRISE
        # Some of many experts are silent by chance, so the log of the number of ways to pick that many is subtracted.
        picked = np.bincount(rows, unlikely, layers)
        penalty = picked * np.log(np.e * experts / np.maximum(picked, 1))
        evidence = np.bincount(rows, surprise * unlikely, layers) - penalty
        return evidence / (doubt * settings.dead_evidence * caution), unlikely

    strength, silent[rows, columns] = weighed(caution)
    picked, share = silent.sum(axis=1), load_on(usual, silent)
    ordinary = (picked > 1) & (share > ORDINARY_LOAD) & (share < ORDINARY_RATE * picked / experts)
    strength = np.where(ordinary, strength, weighed(np.ones(layers))[0])
    return Finding(
        (strength > 1) & ~explained_by_input(now, usual, strength, settings),
        share,
        0.0,
        "no routes go to {experts}, against {usual:.1%} of the load before",
        silent,
        share,
        strength=strength,
        edge=ALIVE * share,
        sign=-1,
    )


def _more_silent(now: View, predecessor: View, settings: ConditionSettings) -> Finding:
    """Against a checkpoint with other numbers, only the count of silent experts can be compared."""
    silent = now.tally.counts == 0
    before = (predecessor.rates * now.only(now.tally.tokens)[:, None] <= MIN_EXPECTED).mean(axis=1)
    share = now.only(silent.mean(axis=1))
    by_traffic = np.clip(settings.contrast * quantile(share - before, 0.5), 0, MORE_SILENT)
    strength = (share - before) / (MORE_SILENT + by_traffic)
    return Finding(
        (strength > 1) & ~explained_by_input(now, predecessor, strength, settings),
        share,
        before + MORE_SILENT,
        "no routes go to {experts}: {value:.0%} of experts are silent, against {usual:.0%} in the checkpoint before",
        silent,
        before,
        strength=strength,
        edge=ALIVE * share,
        sign=-1,
    )


def _dispersion_of_losses(counts: Array, expected: Array, chance: Array) -> Array:
    """The dispersion (CV squared) that is implied by what the active experts have lost, beyond chance. [L]"""
    active = (counts > 0) & (expected > MIN_EXPECTED)
    kept = np.where(active, np.minimum((counts + 1) / (expected + 1), 1), 1)
    # Half the gamma deviance, of losses alone, averages a quarter of the dispersion.
    excess = 4 * (kept - 1 - np.log(kept)).sum(axis=1) - chance * (active / (expected + 2)).sum(axis=1)
    return np.asarray(np.maximum(ratio(excess, active.sum(axis=1)), 0))


def _repeats(counts: Array, expected: Array, chance: Array, varied: Array) -> Array:
    """How often each token seems to be repeated: the counts' misfit to `expected`, over what chance gives. [L]

    Repeated tokens leave experts silent, so silence counts as misfit too. That would hide a fault in most layers, so it
    is left out where the active experts fit well and the input is `varied`.
    """
    routes, active = counts.sum(axis=1), counts > 0
    due = expected * active
    # This is the Freeman-Tukey statistic, which is close to chi-squared but less swayed by rare experts.
    misfit = 8 * routes * (1 - ratio(np.sqrt(counts * due).sum(axis=1), np.sqrt(routes * due.sum(axis=1))))
    active_count = active.sum(axis=1)
    silent = 1 - ratio(due.sum(axis=1), expected.sum(axis=1))
    unexplained = varied & (silent < MAX_SILENT) & (misfit - chance * active_count < GOOD_FIT * routes)
    return ratio(misfit + np.where(unexplained, 0, 4 * routes * silent), chance * (active_count - 1).clip(1))
