"""A span of tokens or a reference as the rules see it, and the comparisons that several rules make."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moescope.routing import measures
from moescope.routing.measures import mean_entropy, ratio
from moescope.routing.steps import Array
from moescope.routing.tally import Tally
from moescope.routing.variety import RUN_TOKENS
from moescope.settings.conditions import ConditionSettings

MIN_SAMPLES = 16  # A mean entropy of fewer tokens is too noisy to judge.
USUAL_VARIETY = 0.8  # Below this share of the reference's variety, repetition may explain a narrower load.
LOW_VARIETY = 0.5  # Only below this share may it explain a change in a few layers, since it tends to move many.
SMALL_VOCABULARY = 64  # So few different tokens in a run leave experts idle by chance, in any single layer.
FEW_LAYERS = 1 / 4  # Up to this share of the layers counts as a few.
NEARLY = 0.4  # A layer with this share of the evidence that is needed counts as a suspect.
NARROWED = 0.6  # of its usual spread. Repeated tokens take a layer below this, and a hot or a few dead experts do not.
_ROUNDING = 0.005  # Sums of buckets fall short of a whole number of tokens by less than this share.


@dataclass(frozen=True)
class View:
    """A tally with the measures that several rules need. Values are NaN in layers with too few tokens."""

    tally: Tally
    top_k: int
    enough: Array  # [L] bool

    @classmethod
    def of(cls, tally: Tally, top_k: int, tokens: float) -> View:
        """Only the layers that have so many `tokens` are judged."""
        return cls(tally, top_k, tally.tokens > tokens * (1 - _ROUNDING))

    @cached_property
    def rates(self) -> Array:
        """The share of tokens that visit each expert. [L, E]"""
        return np.asarray(np.divide(self.tally.counts, self.only(self.tally.tokens)[:, None], dtype=np.float32))

    @cached_property
    def angles(self) -> Array:
        return angle(self.rates)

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
        return self.only(np.where(known, mean_entropy(self.tally), np.nan))

    @cached_property
    def sharpness(self) -> Array:
        return measures.sharpness(self.entropy, self.rates.shape[1])

    def only(self, values: Array) -> Array:
        return np.where(self.enough, values, np.nan)


def angle(rates: Array) -> Array:
    """arcsin(sqrt(rate)), on which scale chance moves rare and busy experts alike."""
    return np.asarray(np.arcsin(np.sqrt(rates.clip(0, 1))))


def above(value: Array | float, limit: float, settings: ConditionSettings, held: Array) -> Array:
    """Where `value` exceeds the limit, which is lower in the layers where the condition already `held`."""
    return np.asarray(value > limit * (1 - settings.hysteresis * held))


def load_on(view: View, experts: Array) -> Array:
    return ratio((view.rates * experts).sum(axis=1), view.rates.sum(axis=1))


def raised_to_upper_quartile(moved: Array) -> Array:
    """How far traffic has moved each layer, taken to be no less than it has moved three in four layers. [L]"""
    return np.asarray(np.fmax(moved, quantile(moved, 0.75)))


def explained_by_input(now: View, usual: View, strength: Array, settings: ConditionSettings) -> Array:
    """Whether the input may have become repetitive enough to heat or silence experts with that `strength`. [L]

    Where it is not known, that is taken to be so if many layers are suspect, or if the spread of most has changed.
    """
    widespread = (strength > NEARLY).sum() > max(now.enough.sum() * FEW_LAYERS, 1)
    kept = ratio(now.variety, usual.variety)
    unknown = widespread or not NARROWED < upper_median(ratio(now.spread, usual.spread)) < 1 / NARROWED
    needed = np.where(widespread | (now.variety < SMALL_VOCABULARY), USUAL_VARIETY, LOW_VARIETY)
    return np.where(np.isnan(kept), unknown, kept < needed) | (now.variety < settings.min_variety)


def quantile(values: Array, share: float) -> float:
    """One of the known values, never a mean of two: that might lie between a healthy and a faulty layer."""
    known = np.sort(values[np.isfinite(values)])
    return float(known[int(share * (len(known) - 1))]) if len(known) else np.nan


def upper_median(values: Array) -> float:
    return -quantile(-values, 0.5)
