"""What no healthy engine computes: logits that are not finite, routes that break the router's rule, and positions
that skip. These need no baseline, only enough sampled tokens to rule out a stray."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from moescope.health.evidence import BUCKETS
from moescope.health.rules.spans import SHORT_SPANS, Spans
from moescope.health.rules.view import View
from moescope.health.verdict import Finding
from moescope.routing.measures import ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings

MIN_NONFINITE = 4  # Fewer tokens than this may be strays, though they are a large share of a small sample.
MIN_INVALID = 2  # A healthy engine has none at all, and the hook audits few tokens.
OVERDUE = 8  # A rare fault is over only once this many more faulty tokens should have been sampled.


@dataclass(frozen=True)
class FaultyShare:
    faulty: str  # a field of Tally
    sampled: str  # and the field that it is a share of
    least: int  # faulty tokens
    limit: Callable[[ConditionSettings], float]
    text: str

    def find(self, spans: Spans) -> Iterator[Finding]:
        if getattr(spans.latest(BUCKETS).tally, self.faulty).max() < self.least:
            return
        for now in map(spans.latest, SHORT_SPANS):
            faulty, share = getattr(now.tally, self.faulty), self.level(now, now.enough)
            yield Finding(
                (share > self.limit(spans.settings)) & (faulty >= self.least),
                share,
                self.limit(spans.settings),
                self.text,
                # Less its error, so that the longest span since the onset is the strongest, and gives the figure.
                strength=share * (1 - 1 / np.sqrt(faulty + 1)),
                edge=share / 3,
                patience=OVERDUE * ratio(now.tally.tokens, faulty),
            )

    def level(self, tokens: View, experts: Array) -> Array:
        return ratio(getattr(tokens.tally, self.faulty), getattr(tokens.tally, self.sampled))


NONFINITE = FaultyShare(
    "nonfinite",
    "sampled",
    MIN_NONFINITE,
    lambda settings: settings.nonfinite_share,
    "{value:.1%} of tokens have NaN or infinite router logits",
)
INVALID_ROUTES = FaultyShare(
    "invalid",
    "audited",
    MIN_INVALID,
    lambda _: 0,
    "{value:.1%} of tokens take one expert twice, or experts that the router may not choose",
)
INVALID_POSITIONS = FaultyShare(
    "positions_invalid",
    "positions_audited",
    MIN_INVALID,
    lambda _: 0,
    "{value:.1%} of tokens have a position that does not follow the one before it in their request",
)
