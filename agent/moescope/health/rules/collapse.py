"""A collapsed router: different tokens all go to the same experts.

One repeated token routes just like that in a healthy model, so a collapse needs a proof beside the load. Either the
input is known to be varied, or other layers show that it is, or the routes are such as no healthy router gives.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from moescope.health.rules.spans import SHORT_SPANS, Spans
from moescope.health.rules.view import View
from moescope.health.verdict import Finding
from moescope.routing.measures import load_entropy
from moescope.routing.steps import Array
from moescope.routing.variety import RUN_TOKENS
from moescope.settings.conditions import ConditionSettings

PROSE_VARIETY = 128  # Ordinary text or code has at least this many different tokens in a run.
FEW_KINDS = 4  # No healthy router treats this many different tokens alike in most of its layers.
MANY_EXPERTS = 3  # Tokens rarely share this many experts by chance, so a larger top-k lowers the bar no further.
WITNESSED_LIMIT = 0.5  # The share of the limit that applies where only other layers show that the input is varied.
WIDE_LOAD = 0.55  # A layer that uses this share of its experts, in effect, has had varied input however few they are.
NEARLY_ALL = 0.85  # It must also use this share at all, where a few tokens could share their experts by chance.
FLAT_NATS = 1e-4  # A router whose entropy is this close to ln E gives all experts one score. Real ones are 1e-2 away.
SAME_EXPERTS_NATS = 12  # The odds against layers, or tokens, that choose the same experts by chance: 1 in 160,000.


def find(spans: Spans) -> Iterator[Finding]:
    settings = spans.settings
    if not (spans.latest(SHORT_SPANS[0]).spread < settings.collapse_spread).any():
        return
    for now in map(spans.latest, SHORT_SPANS):
        limit = settings.collapse_spread * _share_of_limit(now, settings)
        yield Finding(
            now.spread < limit,
            now.spread,
            limit,
            "nearly every token goes to {experts}: spread is {value:.3f}, where 1 is even",
            now.rates > 0.5,
            strength=-now.spread,
            # A collapsed model soon writes one token over and over, which must not clear it.
            edge=settings.collapse_spread * (1 + settings.hysteresis),
            sign=-1,
        )


def level(tokens: View, experts: Array) -> Array:
    return tokens.spread


def _share_of_limit(now: View, settings: ConditionSettings) -> Array:
    """How much of `collapse_spread` a layer must fall below, from 0 where nothing proves a collapse up to 1. [L]"""
    unknown = now.tally.inputs < now.tally.tokens / 2
    by_input = np.where(unknown, WITNESSED_LIMIT * _others_show_variety(now, settings), _by_variety(now, settings))
    return np.where(_flat(now) | _same_in_most_layers(now, settings), 1, by_input)


def _by_variety(now: View, settings: ConditionSettings) -> Array:
    """The limit falls with the number of different tokens, as a healthy spread does."""
    kinds = np.fmin(now.tally.distinct, now.variety)
    share = np.minimum(kinds / PROSE_VARIETY, 1)
    # One healthy layer may send all ten digits to the same experts. So it takes more different tokens to prove a
    # collapse in a few layers than in most of them, and more again in a short span or with few experts a token.
    if (now.spread < settings.collapse_spread * share).sum() > max(now.enough.sum() / 2, 1):
        return np.asarray(share * (kinds >= FEW_KINDS))
    allowance = np.where(now.tally.tokens < RUN_TOKENS - 1, 1, min(now.top_k, MANY_EXPERTS))
    return np.asarray(share * (kinds >= settings.min_variety / allowance))


def _others_show_variety(now: View, settings: ConditionSettings) -> bool:
    """Whether the first layer, or half of all, spread their load more widely than a few repeated tokens could."""
    experts, top_k = now.rates.shape[1], now.top_k
    # Each is the least number of different tokens that a layer has had: in effect, and at all.
    effective, active = np.exp(load_entropy(now.rates)) / top_k, now.only((now.rates > 0).sum(axis=1)) / top_k
    by_chance = 1 + SAME_EXPERTS_NATS / max(math.log(math.comb(experts, top_k)), 1)  # so many may choose alike
    wide = effective >= min(settings.min_variety / 2 / min(top_k, MANY_EXPERTS), WIDE_LOAD * experts / top_k)
    wide &= active >= min(by_chance, NEARLY_ALL * experts / top_k)
    return bool(wide[0] or 2 * wide.sum() >= now.enough.sum())


def _flat(now: View) -> Array:
    """Layers whose weights or inputs are zero. Their ties are broken alike for every token."""
    entropy = now.tally.entropy / np.maximum(now.tally.entropy_weight, 1)
    return np.asarray(np.abs(entropy - math.log(now.rates.shape[1])) < FLAT_NATS)


def _same_in_most_layers(now: View, settings: ConditionSettings) -> Array:
    """A repeated token has other experts in each layer. Ties and NaN give the same ones in all."""
    narrow, chosen = now.spread < settings.collapse_spread * WITNESSED_LIMIT, now.rates > 0.5
    alike = narrow & (chosen == (2 * chosen[narrow].sum(axis=0) > narrow.sum())).all(axis=1)
    count, layers = int(alike.sum()), int(now.enough.sum())
    odds = (count - 1) * math.log(math.comb(chosen.shape[1], now.top_k)) - math.log(math.comb(layers, count))
    return np.asarray(alike & (2 * count > layers and odds > SAME_EXPERTS_NATS))
