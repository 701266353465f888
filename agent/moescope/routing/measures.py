"""The signals, as pure functions. Each gives NaN for a value that is not known."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from moescope.routing.steps import Array
from moescope.routing.tally import STEP_BUCKETS, Tally

_MARGIN = 1e-4  # This keeps the log-odds finite where an entropy is 0 or ln E.


def ratio(part: Array | float, whole: Array | float) -> Array:
    """part / whole, or NaN where whole is not positive."""
    return np.asarray(part / np.where(np.greater(whole, 0), whole, np.nan))


def shares(counts: Array) -> Array:
    """Each expert's share of the routes. [..., E] -> [..., E]"""
    return ratio(counts, counts.sum(axis=-1, keepdims=True))


def elbi(load: Array) -> Array:
    """Expert load balance index, 1 - std / mean. It is not clamped: real models go below 0. [..., N] -> [...]"""
    return 1 - ratio(load.std(axis=-1), load.mean(axis=-1))


def elbi_beyond_chance(values: Array, mean_load: Array, share: float = 0.0) -> Array:
    """ELBI without the unevenness that chance alone gives a small sample, in which the mean count is `mean_load`.

    `share` is k / E where the counts are of experts: a token takes each at most once, which leaves less to chance.
    """
    return np.asarray(1 - np.sqrt(np.maximum((1 - values) ** 2 - ratio(1 - share, mean_load), 0)))


def mean_entropy(tally: Tally) -> Array:
    """Router entropy of a token, in nats, as a mean of the sampled tokens. -> [L]"""
    return ratio(tally.entropy, tally.entropy_weight)


def sharpness(entropy: Array, experts: int) -> Array:
    """Log-odds of a router entropy within 0 to ln E. Doubled logits add ln 2 (a sharp router) to ln 4 (a flat one)."""
    filled = (entropy / np.log(max(experts, 2))).clip(_MARGIN, 1 - _MARGIN)
    return np.asarray(np.log((1 - filled) / filled))


def peak_to_mean(load: Array) -> Array:
    """The hottest load over the mean. [..., N] -> [...]"""
    return ratio(load.max(axis=-1), load.mean(axis=-1))


def load_entropy(counts: Array) -> Array:
    """Entropy of the shares, in nats. [..., E] -> [...]"""
    return _entropy(shares(counts))


def spread(counts: Array, top_k: Array | float) -> Array:
    """1 for even load, 0 for every token on the same k experts. [..., E] -> [...]"""
    return _spread(load_entropy(counts), counts.shape[-1], top_k)


def _spread(entropy: Array, experts: int, top_k: Array | float) -> Array:
    floor = np.log(top_k)
    return np.asarray(ratio(entropy - floor, np.log(experts) - floor).clip(0, 1))


def drift(counts: Array, baseline: Array) -> Array:
    """Jensen-Shannon divergence between two loads' shares, in bits. [..., E], [..., E] -> [...]"""
    p, q = shares(counts), shares(baseline)
    return np.asarray(np.maximum(_entropy((p + q) / 2) - (_entropy(p) + _entropy(q)) / 2, 0) / np.log(2))


def balancedness(device_load: Array) -> float:
    """Sum over layers of the mean device load, over the sum of the maximum. [L, D] -> 0 to 1"""
    return float(ratio(device_load.mean(axis=1).sum(), device_load.max(axis=1).sum())) if device_load.size else np.nan


def step_time_quantile(buckets: Array, quantile: float) -> float:
    """Seconds, interpolated within a bucket as Prometheus does. buckets [len(STEP_BUCKETS) + 1], not cumulative."""
    if not buckets.any():
        return np.nan
    below = np.concatenate([[0], np.cumsum(buckets[:-1])])
    return float(np.interp(quantile * buckets.sum(), below, (0, *STEP_BUCKETS)))


def layer_mean(values: Array) -> float:
    """Mean over the layers whose value is known."""
    return float(ratio(np.nansum(values), np.isfinite(values).sum()))


def _entropy(p: Array) -> Array:
    return np.asarray(-(p * np.log(np.where(p > 0, p, 1))).sum(axis=-1))


@dataclass(frozen=True)
class Measures:
    """Every per-layer signal that needs no baseline. Each is [L]."""

    elbi: Array
    router_entropy: Array
    load_entropy: Array
    spread: Array
    peak_to_mean: Array
    unique_per_step: Array
    unique_per_window: Array
    overflow_modelled: Array
    overflow_dropped: Array
    nonfinite: Array
    device_elbi: Array
    cross_device: Array
    cache_miss: Array
    coverage: Array

    @property
    def overflow(self) -> Array:
        """The real drops where the engine drops, else the modelled overflow."""
        return np.asarray(np.fmax(self.overflow_dropped, self.overflow_modelled))

    @classmethod
    def of(cls, tally: Tally, top_k: int) -> Measures:
        counts = tally.counts.astype(np.float64)
        entropy, used = load_entropy(counts), np.count_nonzero(counts, axis=1)
        unknown = np.full(len(counts), np.nan)
        return cls(
            elbi=elbi(counts),
            router_entropy=mean_entropy(tally),
            load_entropy=entropy,
            spread=_spread(entropy, counts.shape[1], top_k),
            peak_to_mean=peak_to_mean(counts),
            unique_per_step=ratio(tally.step_unique, tally.steps),
            unique_per_window=np.where(used, used, np.nan),
            # Where the engine really drops, a modelled figure beside the real one would only mislead.
            overflow_modelled=np.where(tally.droppable > 0, np.nan, ratio(tally.step_overflow, tally.step_routes)),
            overflow_dropped=ratio(tally.dropped, tally.droppable),
            nonfinite=ratio(tally.nonfinite, tally.sampled),
            device_elbi=elbi(tally.device_routes) if tally.device_routes.size else unknown,
            cross_device=ratio(tally.remote, tally.located),
            cache_miss=ratio(tally.cache_misses, tally.cache_lookups),
            coverage=ratio(tally.tokens, tally.scheduled),
        )
