"""Damage that shows in ordinary traffic: tokens no longer take the experts that they took before."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moescope.health.rules.spans import Spans
from moescope.health.rules.view import SMALL_VOCABULARY, View, upper_median
from moescope.health.verdict import Finding
from moescope.routing.measures import ratio
from moescope.routing.steps import Array

# Of the usual agreement. Traffic takes up to 0.13 off it on Granite and 0.2 in synthetic models. Permuted experts
# take 0.34 or more.
LOST_AGREEMENT = 0.25
INTACT_AGREEMENT = 0.88  # At this share or above, the tokens are routed as before.
MIN_COMPARED = 100  # routes; a reference with fewer says too little
NOISE = 4  # An agreement over N compared routes is taken to be uncertain by this over sqrt(N), as tokens recur.


def find(spans: Spans) -> Iterator[Finding]:
    for _, now, usual in spans.comparisons:
        agreement, compared = _agreement(now)
        if not agreement < 1 - LOST_AGREEMENT:
            continue
        before, _ = _agreement(usual)
        noise = NOISE * (2 if now.variety[0] < SMALL_VOCABULARY else 1)  # The same few tokens are compared again.
        limit = min(before, 1) * (1 - LOST_AGREEMENT) - noise / np.sqrt(max(compared, 1))
        if agreement < limit:
            yield Finding(
                _judged_layers(now),
                np.full(len(now.enough), agreement),
                limit,
                "known tokens keep only {value:.0%} of their usual experts, against {usual:.0%} before, "
                "which no change of traffic explains",
                usual=before,
                strength=np.full(len(now.enough), limit - agreement),
                edge=(agreement + min(before, 1)) / 2,
                sign=-1,
            )


def level(tokens: View, experts: Array) -> Array:
    return ratio(tokens.tally.kept, tokens.tally.compared)


def routed_as_before(now: View) -> bool:
    """Whether enough known tokens show that they have kept their experts."""
    return _agreement(now)[0] >= INTACT_AGREEMENT


def _agreement(view: View) -> tuple[float, float]:
    """The agreement, or NaN, and the routes behind it."""
    layers = _judged_layers(view)
    compared = float(view.tally.compared[layers].sum())
    # The median layer's, since a fault of one router has a condition of its own.
    return (upper_median(level(view, layers)[layers]) if compared >= MIN_COMPARED else np.nan), compared


def _judged_layers(view: View) -> Array:
    """The deeper half of those that are followed: damage adds up from layer to layer. [L] bool"""
    followed = view.tally.compared > 0
    return np.asarray(followed & (followed.cumsum() > followed.sum() // 2))
