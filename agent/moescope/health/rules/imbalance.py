"""A layer whose load has narrowed. Traffic that does this narrows all layers, and is less varied itself."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moescope.health.rules.spans import Spans
from moescope.health.rules.view import USUAL_VARIETY, View, explained_by_input, quantile
from moescope.health.verdict import Finding
from moescope.routing.measures import ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings

MIN_LOSS = 0.15  # of spread. A layer that digits have narrowed to 0.1 can halve that by chance.
SHORT_SPAN_POWER = 0.25  # A quarter of the window must lose 1.4 times as much.


def find(spans: Spans) -> Iterator[Finding | None]:
    return (_narrowed(now, usual, spans.settings) for now, usual in spans.with_predecessor())


def level(tokens: View, experts: Array) -> Array:
    return tokens.spread


def _narrowed(now: View, usual: View, settings: ConditionSettings) -> Finding | None:
    """A layer has lost much of its spread, though the other layers have not, or though the input is as varied."""
    lost = 1 - ratio(now.spread, usual.spread)
    if not (lost > settings.imbalance_loss).any():
        return None
    # One request can narrow one layer by itself, so a span shorter than the window must show a larger loss.
    shortness = np.fmax(ratio(settings.window_tokens, now.tally.tokens), 1) ** SHORT_SPAN_POWER
    alone = lost > settings.imbalance_loss * shortness + settings.contrast * quantile(np.abs(lost), 0.75)
    # Varied nonsense, such as Base64, narrows all layers too, but not halfway from the limit to a collapse.
    most = quantile(lost, 0.5) > (1 + settings.imbalance_loss) / 2
    varied = most & (now.variety >= USUAL_VARIETY * usual.variety) & (lost > settings.imbalance_loss)
    return Finding(
        (alone & ~explained_by_input(now, usual, alone, settings) | varied) & (usual.spread - now.spread > MIN_LOSS),
        now.spread,
        usual.spread * (1 - settings.imbalance_loss),
        "load has narrowed to a spread of {value:.2f}, from {usual:.2f}",
        usual=usual.spread,
        actionable=True,
        strength=lost,
        edge=(2 * now.spread + usual.spread) / 3,  # A single bucket's spread is lower than a long span's.
        sign=-1,
    )
