"""A trace's load slice by slice, from which the page draws change over time."""

from __future__ import annotations

import numpy as np

from moescope.routing.model import Model
from moescope.routing.steps import Array, Steps

MAX_SLICES = 120
MAX_CELLS = 1 << 19  # of all slices together. Each takes a byte of the page.
LEAST_TOKENS = 256  # in a slice, below which chance makes any router look uneven


class Course:
    """Slices of about the same number of tokens. One that no step ends in stays empty."""

    def __init__(self, model: Model, tokens: int) -> None:
        layers = len(model.layers)
        slices = max(min(MAX_SLICES, MAX_CELLS // (layers * model.experts), tokens // LEAST_TOKENS), 1)
        self.counts: Array = np.zeros((slices, layers, model.experts), np.int64)
        self.entropy: Array = np.zeros((slices, layers))
        self.entropy_weight: Array = np.zeros((slices, layers))
        self.ends: Array = np.zeros(slices, np.int64)  # tokens gone by, or 0 for an empty slice
        self._tokens = max(tokens, 1)

    def add(self, steps: Steps) -> None:
        """Takes the trace's next steps."""
        ends = self.ends.max() + steps.tokens.max(axis=1).astype(np.int64).cumsum()
        places = ((ends - 1) * len(self.ends) // self._tokens).clip(0, len(self.ends) - 1)
        for place in np.unique(places):
            start, stop = np.searchsorted(places, (place, place + 1))
            own = steps[start:stop]
            self.counts[place] += own.counts.sum(axis=0, dtype=np.int64)
            self.ends[place] = ends[stop - 1]
            if own.entropy is not None and own.entropy_weight is not None:
                self.entropy[place] += own.entropy.sum(axis=0)
                self.entropy_weight[place] += own.entropy_weight.sum(axis=0)
