"""A router that has become sharper or flatter, as one with scaled or badly quantised weights does.

Such a fault leaves the routes alone and moves its layers alike. Traffic moves the routes, and each layer differently.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moescope.health.rules.spans import Spans
from moescope.health.rules.view import LOW_VARIETY, USUAL_VARIETY, View, quantile
from moescope.health.verdict import Finding
from moescope.routing import measures
from moescope.routing.measures import mean_entropy, ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings

MANY_LAYERS = 8  # This many layers do not shift alike by chance.
SAME_VARIETY = 0.9  # Two inputs whose varieties are within this ratio are alike, even if both are repetitive.


def find(spans: Spans) -> Iterator[Finding | None]:
    for now, usual in spans.with_predecessor():
        yield _shift(now, usual, spans.settings, numbered_alike=usual is not spans.predecessor)


def level(tokens: View, experts: Array) -> Array:
    return mean_entropy(tokens.tally)


def _shift(now: View, usual: View, settings: ConditionSettings, *, numbered_alike: bool) -> Finding | None:
    """All layers have shifted alike, or some far more than layers differ, and by more than their routes have."""
    shift = now.sharpness - usual.sharpness
    floor = settings.entropy_shift + np.sqrt(ratio(1, now.tally.sampled) + ratio(1, usual.tally.sampled))
    if not (np.abs(shift) > floor).any():
        return None
    common = quantile(shift, 0.5)
    scatter = settings.contrast * quantile(np.abs(shift - common), 0.5)
    loads = (now.rates, usual.rates) if numbered_alike else (np.sort(now.rates), np.sort(usual.rates))
    limit = floor + np.sqrt(measures.drift(*loads))
    together = abs(common) > max(quantile(np.where(np.isnan(shift), np.nan, limit), 0.5), scatter)
    # What a layer shares with most others is the traffic's doing, unless it is large enough to be a fault of them all.
    alone = np.minimum(np.abs(shift), np.abs(shift - common))
    strength = np.abs(shift) / floor if together else alone / (limit + scatter)
    # A few repeated tokens have an unusual entropy in a healthy router too, so repetitive input proves nothing.
    fewer, more = np.minimum(now.variety, usual.variety), np.maximum(now.variety, usual.variety)
    unanimous = together and np.isfinite(shift).sum() >= MANY_LAYERS
    if unanimous:
        repetitive = fewer < np.clip(settings.min_variety, LOW_VARIETY * more, SAME_VARIETY * more)
    else:
        repetitive = fewer < np.maximum(settings.min_variety, USUAL_VARIETY * more)
    allowed = usual.sharpness + np.sign(shift) * settings.entropy_shift
    return Finding(
        (strength > 1) & ~repetitive,
        now.entropy,
        np.log(now.rates.shape[1]) / (1 + np.exp(allowed)),
        "router entropy is {value:.3f} nats, against {usual:.3f} before",
        usual=usual.entropy,
        actionable=True,
        strength=strength,
        edge=(now.entropy + usual.entropy) / 2,
        sign=-np.sign(shift),
    )
