"""What a checkpoint's routing looks like while it is healthy."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from moescope.routing.measures import ratio
from moescope.routing.steps import Array
from moescope.routing.tally import Tally

_SCALARS = ("tokens", "entropy", "entropy_weight", "sampled", "distinct", "inputs")


@dataclass(frozen=True)
class Baseline:
    tally: Tally  # in the layers of the model that is judged; the counts may be fractions
    pinned: bool = False  # a pinned baseline learns nothing

    @property
    def entropy(self) -> Array:
        """Mean router entropy in nats, or NaN where it is not known. [L]"""
        return ratio(self.tally.entropy, self.tally.entropy_weight)

    def learned(self, healthy: Tally, memory_tokens: int) -> Baseline:
        """With `healthy` added. Past `memory_tokens`, older tokens fade to make room."""
        if self.pinned:
            return self
        old = self.tally
        kept = np.clip((memory_tokens - healthy.tokens) / np.maximum(old.tokens, 1), 0, 1)
        sums = {name: getattr(old, name) * kept + getattr(healthy, name) for name in _SCALARS}
        return Baseline(replace(old, counts=old.counts * kept[:, None] + healthy.counts, **sums))
