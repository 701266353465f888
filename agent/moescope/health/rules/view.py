"""A window or a reference as the rules see it, and the comparisons that several rules make."""

from __future__ import annotations

from collections.abc import Callable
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
FEW_LAYERS = 1 / 4  # Up to this share of the layers counts as a few.
_MARGIN = 1e-4  # This keeps the log-odds finite where the entropy is 0 or ln E.


@dataclass(frozen=True)
class View:
    """A tally with the measures that several rules need. Values are NaN in layers with too few tokens."""

    tally: Tally
    top_k: int
    enough: Array  # [L] bool
    least_rates: Callable[[], Array]  # [L, E] the lowest `rates` of any quarter of the latest window

    @cached_property
    def rates(self) -> Array:
        """The share of tokens that visit each expert. [L, E]"""
        return np.asarray(np.divide(self.tally.counts, self.only(self.tally.tokens)[:, None], dtype=np.float32))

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
        """Log-odds of the entropy within 0 to ln E. Doubled logits add ln 2 (a sharp router) to ln 4 (a flat one)."""
        filled = (self.entropy / np.log(max(self.rates.shape[1], 2))).clip(_MARGIN, 1 - _MARGIN)
        return np.asarray(np.log((1 - filled) / filled))

    def only(self, values: Array) -> Array:
        return np.where(self.enough, values, np.nan)


def above(value: Array | float, limit: float, settings: ConditionSettings, held: Array) -> Array:
    """Where `value` exceeds the limit, which is lower in the layers where the condition already `held`."""
    return np.asarray(value > limit * (1 - settings.hysteresis * held))


def load_on(view: View, experts: Array) -> Array:
    return ratio((view.rates * experts).sum(axis=1), view.rates.sum(axis=1))


def raised_to_upper_quartile(moved: Array) -> Array:
    """How far traffic has moved each layer, taken to be no less than it has moved three in four layers. [L]"""
    return np.asarray(np.fmax(moved, quantile(moved, 0.75)))


def narrower_input(now: View, usual: View, suspects: Array) -> Array:
    """Whether the input has become repetitive enough to heat or silence experts in the `suspects` layers. [L]"""
    widespread = suspects.sum() > now.enough.sum() * FEW_LAYERS
    return np.asarray(now.variety < (USUAL_VARIETY if widespread else LOW_VARIETY) * usual.variety)


def quantile(values: Array, share: float) -> float:
    """One of the known values, never a mean of two: that might lie between a healthy and a faulty layer."""
    known = np.sort(values[np.isfinite(values)])
    return float(known[int(share * (len(known) - 1))]) if len(known) else np.nan
