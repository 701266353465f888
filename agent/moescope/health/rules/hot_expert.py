"""One expert that takes far more tokens than it did.

A fault heats one expert, all the time, and no other expert gains. Traffic heats many at once, or by turns.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moescope.health.evidence import BUCKETS
from moescope.health.rules import across_layers
from moescope.health.rules.spans import Spans
from moescope.health.rules.view import NARROWED, View, angle, explained_by_input, quantile
from moescope.health.verdict import Finding
from moescope.routing.measures import ratio, spread
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings

MIN_GROWTH = 1.6  # A busy expert that grows by less than this factor has only met its kind of text.
MIN_LEAD = 0.32  # The least gain as an angle: from no tokens to 10%, or from 25% to 56%.
MARGIN = 1.35  # One topic's expert has led what traffic explains of its gain by nearly this factor.
MANY_LAYERS = 32  # Among more, the layer that follows a topic most closely leads the others by more.
PASSING_DISCOUNT = 2.8  # Other experts' gains that do not last a whole window say less about traffic, by this factor.
OWN_LAYER = 1.7  # Those in the expert's own layer count this much more, since some layers follow the topic closely.
CHANCE_JUMP = 2.8  # Between two stretches of N tokens, chance moves some expert by this over sqrt(N), as an angle.
MANY_EXPERTS = 32  # Among fewer, the largest move by chance is smaller.
NEIGHBOURS = 2  # layers on each side
PIECE = 2  # buckets: a jump is placed to within this many
REQUEST = 12  # buckets. A jump may be the start of one request, so it must show the gain of so short a span.
SCARCITY = 2  # With L layers, traffic counts 1 + this / L^2 times, since few layers say little about it.


def find(spans: Spans) -> Iterator[Finding | None]:
    if spans.baseline.rates.shape[1] < 2:
        return
    for length, now, usual in spans.comparisons:
        if (now.rates > _limit(usual.rates, length, spans.settings)).any():
            yield _above_reference(spans, length, usual)
        yield across_layers.hot(now, usual, spans.settings)
    if min(spans.lengths, default=BUCKETS) < BUCKETS:
        yield from _sudden(spans)


def level(tokens: View, experts: Array) -> Array:
    return np.asarray((tokens.rates * experts).sum(axis=1) / experts.sum(axis=1).clip(1))


def _above_reference(spans: Spans, length: int, usual: View) -> Finding | None:
    """The expert has gained far more than any runner-up, even in its idlest quarter of the span."""
    now, settings = spans.latest(length), spans.settings
    quarters = spans.evidence.pieces(length // 4, 4)
    # A quarter of repeated tokens leaves most experts idle, and so would hide what traffic has done to the others.
    if min(quantile(kept, 0.5) for kept in ratio(spread(quarters, now.top_k), now.spread)) < NARROWED:
        return None
    idlest = angle(quarters.min(axis=0)) - usual.angles
    leaders = _leaders(idlest)
    steady, overall = _by_traffic(idlest, leaders), now.angles - usual.angles
    by_turns = np.fmax(_by_traffic(overall, leaders), OWN_LAYER * np.where(leaders, 0, overall).max(axis=1))
    discount = PASSING_DISCOUNT * np.sqrt(length / BUCKETS)
    margin = MARGIN * np.cbrt(max(len(idlest) / MANY_LAYERS, 1))
    strength = idlest[leaders] / (MIN_LEAD + margin * (settings.contrast * steady + by_turns / discount))
    strength = np.where(explained_by_input(now, usual, strength, settings), 0, strength)
    return _finding(leaders, now.rates[leaders], usual.rates[leaders], strength, length, settings)


def _sudden(spans: Spans) -> Iterator[Finding]:
    """The expert jumped at a moment when no other did, and has stayed up. This holds however the traffic goes on."""
    settings, now, size = spans.settings, spans.latest(spans.shortest), spans.evidence.bucket_tokens
    busy = now.rates > _limit(np.zeros(1), REQUEST, settings)
    if not (now.rates[busy] > _limit(spans.evidence.lowest_rates(busy), REQUEST, settings)).any():
        return
    rates = spans.evidence.pieces(PIECE, BUCKETS // PIECE)
    least = np.minimum.accumulate(rates[::-1], axis=0)[::-1]
    chance = CHANCE_JUMP * min(np.emath.logn(MANY_EXPERTS, rates.shape[2]), 1) / np.sqrt(2 * PIECE * size)
    # The jump lies within the piece before `first`, and two more before that show how things were.
    for first in range(3, len(rates) + 1 - spans.shortest // PIECE):
        before, length = rates[first - 3 : first - 1].mean(axis=0), min((len(rates) - first) * PIECE, REQUEST)
        if not (least[first] > _limit(before, length, settings)).any():
            continue
        lasting = angle(least[first]) - angle(before)
        jumps = np.abs(angle(rates[first : first + 2].mean(axis=0)) - angle(before))
        leaders = _leaders(lasting)
        by_traffic = np.maximum(np.fmax(_by_traffic(jumps, leaders), _of_neighbours(jumps)) - chance, 0)
        strength = lasting[leaders] / (MIN_LEAD + settings.contrast * by_traffic)
        strength = np.where(now.variety < settings.min_variety, 0, strength)
        yield _finding(leaders, rates[first:].mean(axis=0)[leaders], before[leaders], strength, length, settings)


def _limit(usual: Array, length: int, settings: ConditionSettings) -> Array:
    """One request can heat one expert by itself, so a span shorter than the window must show a larger gain."""
    return np.asarray(np.maximum(usual + settings.hot_gain * np.sqrt(BUCKETS / length), MIN_GROWTH * usual))


def _leaders(gains: Array) -> Array:
    return np.asarray(np.arange(gains.shape[1]) == gains.argmax(axis=1)[:, None])


def _by_traffic(gains: Array, leaders: Array) -> Array:
    """How far traffic moves an expert, by the layer's own runner-up and by the leaders of the other layers. [L]"""
    best = np.sort(gains.max(axis=1)[np.isfinite(gains[:, 0])])
    moved = np.fmax(np.where(leaders, 0, gains).max(axis=1), quantile(best[:-1], 0.75))
    return np.asarray(moved * (1 + SCARCITY / max(len(best), 1) ** 2))


def _of_neighbours(gains: Array) -> Array:
    """The largest gain in the layers around each. Layers that follow the topic closely lie together. [L]"""
    best = np.pad(np.nan_to_num(gains.max(axis=1)), NEIGHBOURS)
    around = np.lib.stride_tricks.sliding_window_view(best, 2 * NEIGHBOURS + 1)
    return np.asarray(np.delete(around, NEIGHBOURS, axis=1).max(axis=1))


def _finding(
    leaders: Array, rate: Array, usual: Array, strength: Array, length: int, settings: ConditionSettings
) -> Finding:
    limit = _limit(usual, length, settings)
    text = "{value:.0%} of tokens go to {experts}, against {usual:.0%} before"
    layers = (strength > 1) & (rate > limit)
    return Finding(layers, rate, limit, text, leaders, usual, strength=strength, edge=(rate + usual) / 2)
