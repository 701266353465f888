"""The same experts starved or hot in nearly every layer, as when rows of every router are lost.

Such a fault moves all layers, as traffic does. But an expert's number means nothing from one layer to the next, so
traffic, however odd, moves other numbers in each.
"""

from __future__ import annotations

import numpy as np

from moescope.health.rules.view import View, load_on
from moescope.health.verdict import Finding
from moescope.routing.measures import ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings

STARVED = 1 / 4  # of its usual routes
MIN_EXPECTED = 8  # An expert that expects fewer routes than this often gets a quarter of them by chance.
NEARLY_ALL = 3 / 4  # of the layers
MIN_LAYERS = 3
TIED_LAYERS = 0.3  # Layers whose healthy loads correlate more than this share a router, so their numbers do agree.


def starved(now: View, usual: View, settings: ConditionSettings) -> Finding | None:
    expected = usual.rates * now.tally.tokens[:, None]
    low = now.rates < STARVED * usual.rates
    return _starved(now, usual, low, expected >= MIN_EXPECTED, settings)


def starved_beside(now: View, predecessor: View, settings: ConditionSettings) -> Finding | None:
    """Against a checkpoint with other numbers, an expert is starved if it is far below that one's typical expert."""
    typical = np.median(predecessor.rates, axis=1, keepdims=True)
    telling = np.broadcast_to(typical * now.only(now.tally.tokens)[:, None] >= MIN_EXPECTED, now.rates.shape)
    return _starved(now, predecessor, now.rates < STARVED * typical, telling, settings)


def hot(now: View, usual: View, settings: ConditionSettings) -> Finding | None:
    gained = now.rates > usual.rates + settings.hot_gain
    if not (found := _same_experts(gained, np.isfinite(now.rates + usual.rates), usual, settings)):
        return None
    experts, strength = found
    rate, before = (ratio((view.rates * experts).sum(axis=1), experts.sum(axis=1)) for view in (now, usual))
    text = "{value:.0%} of tokens go to {experts}, against {usual:.0%} before, and the same in other layers"
    limit = before + settings.hot_gain
    return Finding(rate > limit, rate, limit, text, experts, before, strength=strength, edge=(rate + before) / 2)


def _starved(now: View, usual: View, low: Array, telling: Array, settings: ConditionSettings) -> Finding | None:
    if not (found := _same_experts(low & telling, telling, usual, settings)):
        return None
    experts, strength = found
    share, before = load_on(now, experts), load_on(usual, experts)
    text = "{value:.1%} of the load goes to {experts}, against {usual:.1%} before, and the same in other layers"
    return Finding(
        before > 0,
        share,
        STARVED * before,
        text,
        experts,
        before,
        strength=strength,
        edge=(share + before) / 2,
        sign=-1,
    )


def _same_experts(moved: Array, telling: Array, usual: View, settings: ConditionSettings) -> tuple[Array, Array] | None:
    """The cells [L, E] of experts that have `moved` in more layers than chance allows, and the evidence [L].

    `telling` marks the cells in which a move could have been seen.
    """
    hits, tries = moved.sum(axis=0), telling.sum(axis=0)
    picked = (hits >= NEARLY_ALL * tries) & (hits >= MIN_LAYERS)
    if not picked.any():
        return None
    # The chance that a cell moves is that of its own layer. This is the Chernoff bound on so many hits, in nats.
    chance = (np.nan_to_num(ratio(moved.sum(axis=1), telling.sum(axis=1))) @ telling[:, picked]) / tries[picked]
    hits, misses = hits[picked], (tries - hits)[picked]
    nats = hits * np.log(hits / tries[picked] / chance)
    nats += misses * np.log(np.maximum(misses, 1) / tries[picked] / np.maximum(1 - chance, 1e-9))
    # Some of many experts agree by chance, so the log of the number of ways to pick that many is subtracted.
    evidence = (nats * (hits > chance * tries[picked])).sum() - picked.sum() * np.log(np.e * len(picked) / picked.sum())
    if evidence <= settings.dead_evidence or _layers_are_tied(usual):
        return None
    return moved & picked, np.full(len(moved), evidence / settings.dead_evidence)


def _layers_are_tied(usual: View) -> bool:
    loads = usual.angles[usual.enough]
    scores = np.nan_to_num(ratio(loads - loads.mean(axis=1, keepdims=True), loads.std(axis=1, keepdims=True)))
    mean_correlation = (len(loads) * scores.mean(axis=0).var() - 1) / max(len(loads) - 1, 1)
    return bool(mean_correlation > TIED_LAYERS)
