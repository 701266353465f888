"""Tells a fault from a change of traffic, by comparing a window with a reference.

Tokens of one request route alike, so counting statistics say little about how far healthy load can move. Each rule
therefore measures that in the window itself, on something that its fault leaves alone, and asks for a contrast:

    fault             what it leaves alone                 what traffic does to that
    dead experts      no other expert loses load           many lose some
    hot expert        no other expert gains load           many gain some
    imbalance         other layers' spread, and the input  narrows all layers, and the input too
    entropy shift     the routes, and layers move alike    moves the routes, and each layer differently
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moescope.monitor.thresholds import ConditionSettings
from moescope.monitor.verdict import Finding
from moescope.routing import measures
from moescope.routing.measures import ratio
from moescope.routing.steps import Array
from moescope.routing.tally import Tally
from moescope.routing.variety import RUN_TOKENS

MIN_SAMPLES = 16  # tokens behind an entropy
MIN_DISPERSION = 0.25  # even in steady traffic, an expert's rate is taken to vary by half (CV squared)
MIN_LEAD = 0.3  # radians: from no tokens to 9%, or from 25% to 54%
USUAL_VARIETY = 0.8  # of the reference's: any less, and repetition may explain a narrower load


@dataclass(frozen=True)
class View:
    """A tally with the measures that several rules need. Values are NaN in layers with too few tokens."""

    tally: Tally
    top_k: int
    enough: Array  # [L] bool

    @cached_property
    def rates(self) -> Array:
        """The share of tokens that visit each expert. [L, E]"""
        return np.asarray(self.tally.counts / self.only(self.tally.tokens)[:, None], np.float32).clip(0, 1)

    @cached_property
    def angles(self) -> Array:
        """The rates, on the scale where sampling moves a rare and a common expert equally. [L, E]"""
        return np.asarray(np.arcsin(np.sqrt(self.rates)))

    @cached_property
    def spread(self) -> Array:
        return measures.spread(self.rates, self.top_k)

    @cached_property
    def variety(self) -> Array:
        """Different input tokens in a run, or NaN where the input is not known. [L]"""
        return ratio(self.tally.distinct, self.tally.inputs) * RUN_TOKENS

    @cached_property
    def entropy(self) -> Array:
        known = self.tally.sampled >= MIN_SAMPLES
        return self.only(np.where(known, ratio(self.tally.entropy, self.tally.entropy_weight), np.nan))

    @cached_property
    def sharpness(self) -> Array:
        """Log-odds of the entropy within 0 to ln E. Doubled logits add ln 2 (a sharp router) to ln 4 (a flat one)."""
        filled = (self.entropy / np.log(max(self.rates.shape[1], 2))).clip(1e-4, 1 - 1e-4)
        return np.asarray(np.log((1 - filled) / filled))

    def only(self, values: Array) -> Array:
        return np.where(self.enough, values, np.nan)


def dead_experts(now: View, usual: View, limits: ConditionSettings) -> Finding | None:
    """An expert's count is taken as negative binomial, as dispersed as the counts of the experts that still speak."""
    counts = now.tally.counts
    expected = usual.rates * now.only(now.tally.tokens).astype(np.float32)[:, None]
    silent = (counts == 0) & (expected > 2)
    if not silent.any():
        return None
    # Sampling alone gives a count this many times its mean as variance, since the reference is a sample too.
    chance = (1 + ratio(now.tally.tokens, usual.tally.tokens)).astype(np.float32)
    dispersion = MIN_DISPERSION + limits.contrast * _at_least_most_layers(_losses(counts, expected, chance))
    lumps = max(_quantile(_lumps(counts, expected, chance), 0.75), 1)

    rows, columns = np.nonzero(silent)
    vague = dispersion[rows] + 1 / usual.tally.counts[rows, columns]
    mean = expected[rows, columns]
    surprise = np.minimum(np.log1p(vague * mean) / vague, mean / lumps)
    # Some of many experts are silent by chance, so the evidence pays for picking these ones out.
    layers, experts = counts.shape
    silent[rows, columns] = unlikely = surprise > 2
    picked = silent.sum(axis=1)
    price = picked * np.log(np.e * experts / np.maximum(picked, 1))
    strength = (np.bincount(rows[unlikely], surprise[unlikely], layers) - price) / limits.dead_evidence
    share = _load_on(usual, silent)
    return Finding(
        (strength > 1) & ~_narrower_input(now, usual, strength > 1),
        share,
        0.0,
        "no routes go to {experts}, against {usual:.1%} of the load before",
        silent,
        share,
        strength=strength,
    )


def _losses(counts: Array, expected: Array, chance: Array) -> Array:
    """The dispersion (CV squared) that is implied by what the speaking experts have lost, beyond chance. [L]"""
    speaking = (counts > 0) & (expected > 2)
    kept = np.where(speaking, np.minimum((counts + 1) / (expected + 1), 1), 1)
    # Half the gamma deviance, of losses alone, averages a quarter of the dispersion.
    excess = 4 * (kept - 1 - np.log(kept)).sum(axis=1) - chance * (speaking / (expected + 2)).sum(axis=1)
    return np.asarray(np.maximum(ratio(excess, speaking.sum(axis=1)), 0))


def _lumps(counts: Array, expected: Array, chance: Array) -> Array:
    """How many times each token seems to come: input that repeats itself leaves experts silent by chance. [L]

    Silence counts as misfit, unless the others fit better than any such input allows. Repetition that leaves 40% of
    the load silent gives the others a CV squared of 0.2.
    """
    routes, root = counts.sum(axis=1), np.sqrt(counts)
    due = expected * (counts > 0)
    spoken = ratio(due.sum(axis=1), expected.sum(axis=1))
    misfit = 8 * routes * (1 - ratio((root * np.sqrt(due)).sum(axis=1), np.sqrt(routes * due.sum(axis=1))))
    speakers = np.count_nonzero(counts, axis=1)
    fitting = (spoken > 0.6) & (misfit - chance * speakers < 0.1 * routes)
    misfit += np.where(fitting, 0, 4 * routes * (1 - spoken))
    return ratio(misfit, chance * (speakers - 1).clip(1))


def hot_expert(now: View, usual: View, limits: ConditionSettings) -> Finding | None:
    """One expert has gained far more than any runner-up, in its own layer or in most others."""
    gained = now.rates - usual.rates
    if gained.shape[1] < 2 or not (gained > limits.hot_gain).any():
        return None
    gains = now.angles - usual.angles
    rows, leader = np.arange(len(gains)), gains.argmax(axis=1)
    lead = gains[rows, leader]
    gains[rows, leader] = 0
    runner_up = gains.max(axis=1)
    moved = _at_least_most_layers(runner_up)
    strength = np.minimum(lead / (MIN_LEAD + limits.contrast * moved), gained[rows, leader] / limits.hot_gain)
    before = usual.rates[rows, leader]
    return Finding(
        (strength > 1) & ~_narrower_input(now, usual, strength > 1),
        now.rates[rows, leader],
        before + limits.hot_gain,
        "{value:.0%} of tokens go to {experts}, against {usual:.0%} before",
        np.arange(gains.shape[1]) == leader[:, None],
        before,
        strength=strength,
    )


def expert_imbalance(now: View, usual: View, limits: ConditionSettings) -> Finding | None:
    """A layer has lost much of its spread, though the other layers have not, or though the input is as varied."""
    lost = 1 - ratio(now.spread, usual.spread)
    if not (lost > limits.imbalance_loss).any():
        return None
    alone = lost > limits.imbalance_loss + limits.contrast * _quantile(np.abs(lost), 0.5)
    # Halfway from the limit to a collapse is beyond any varied input, such as Base64.
    varied = (now.variety >= USUAL_VARIETY * usual.variety) & (lost > (1 + limits.imbalance_loss) / 2)
    return Finding(
        alone | varied,
        now.spread,
        usual.spread * (1 - limits.imbalance_loss),
        "load has narrowed to a spread of {value:.2f}, from {usual:.2f}",
        usual=usual.spread,
        actionable=True,
        strength=lost,
    )


def entropy_shift(now: View, usual: View, limits: ConditionSettings) -> Finding | None:
    """All layers have shifted alike, or some far more than layers differ, and by more than their routes have."""
    shift = now.sharpness - usual.sharpness
    floor = limits.entropy_shift + np.sqrt(ratio(1, now.tally.sampled) + ratio(1, usual.tally.sampled))
    if not (np.abs(shift) > floor).any():
        return None
    common = _quantile(shift, 0.5)
    scatter = limits.contrast * _quantile(np.abs(shift - common), 0.5)
    limit = floor + np.sqrt(measures.drift(now.rates, usual.rates))
    together = abs(common) > max(_quantile(np.where(np.isnan(shift), np.nan, limit), 0.5), scatter)
    strength = np.abs(shift) / (floor if together else limit + scatter)
    # A few tokens, over and over, have an entropy of their own.
    fewer, more = np.minimum(now.variety, usual.variety), np.maximum(now.variety, usual.variety)
    repetitive = (fewer < np.minimum(limits.min_variety, more / 2)) if together else fewer < USUAL_VARIETY * more
    edge = usual.sharpness + np.sign(shift) * limits.entropy_shift
    return Finding(
        (strength > 1) & ~repetitive,
        now.entropy,
        np.log(now.rates.shape[1]) / (1 + np.exp(edge)),
        "router entropy is {value:.2f} nats, against {usual:.2f} before",
        usual=usual.entropy,
        actionable=True,
        strength=strength,
    )


@dataclass(frozen=True)
class Departure:
    """Once found, a departure holds on its own level, so that a change of traffic cannot hide it."""

    find: Callable[[View, View, ConditionSettings], Finding | None]
    level: Callable[[View, Array], Array]  # of a window and the experts [L, E] that were found -> [L]
    lasting: float = 0.5  # it holds while the level is this far on the way from the usual to its worst


def _load_on(view: View, experts: Array) -> Array:
    return ratio((view.rates * experts).sum(axis=1), view.rates.sum(axis=1))


DEPARTURES = {
    "entropy_shift": Departure(entropy_shift, lambda now, _: now.entropy),
    "dead_experts": Departure(dead_experts, _load_on, lasting=0.98),
    "hot_expert": Departure(hot_expert, lambda now, experts: (now.rates * experts).sum(axis=1)),
    "expert_imbalance": Departure(expert_imbalance, lambda now, _: now.spread),
}


def _at_least_most_layers(moved: Array) -> Array:
    return np.asarray(np.fmax(moved, _quantile(moved, 0.75)))


def _narrower_input(now: View, usual: View, suspects: Array) -> Array:
    """Repetition can heat or silence experts in many layers at once, and then only the input gives it away."""
    return np.asarray((now.variety < USUAL_VARIETY * usual.variety) & (suspects.sum() > now.enough.sum() / 4))


def _quantile(values: Array, quantile: float) -> float:
    """One of the known values, never a mean of two: that might lie between a healthy and a faulty layer."""
    known = np.sort(values[np.isfinite(values)])
    return float(known[int(quantile * (len(known) - 1))]) if len(known) else np.nan
