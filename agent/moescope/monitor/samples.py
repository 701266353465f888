"""Recent steps, kept as samples for the placement planner."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from moescope.routing.model import Model
from moescope.routing.steps import Array, Steps

_MOST_SAMPLES = 64
_MOST_COUNTS = 1 << 20  # over all samples, at a byte or two each: 64 samples of 61 x 256
_ROUTES_PER_EXPERT = 8  # Smaller steps are added up to this, or chance would hide which experts rise together.


@dataclass
class _Rank:
    counts: Array | None = None  # [L, E] of the sample that its steps have begun
    tokens: int = 0
    sampled_at: float = -np.inf


class LoadSamples:
    """A bounded number, spread evenly over the window. Each is a step, or a run of small steps, of one rank."""

    def __init__(self, model: Model) -> None:
        self._most = int(np.clip(_MOST_COUNTS // (len(model.layers) * model.experts), 2, _MOST_SAMPLES))
        self._tokens = -(-_ROUTES_PER_EXPERT * model.experts // model.top_k)
        self._kept: list[tuple[float, Array]] = []
        self._ranks: dict[int, _Rank] = {}

    def __len__(self) -> int:
        return len(self._kept)

    def counts(self) -> Array:
        """Oldest first, if there are any. -> [S, L, E]"""
        return np.stack([counts for _, counts in self._kept])

    def expire(self, before: float) -> None:
        self._kept = [sample for sample in self._kept if sample[0] >= before]

    def wants(self, number: int, beat: float, window: float) -> int:
        """How many samples it would take of a batch of the rank with that number."""
        rank = self._ranks.setdefault(number, _Rank())
        is_due = beat - rank.sampled_at >= window / self._most * len(self._ranks)
        return max(self._most - len(self._kept), is_due)

    def feed(self, number: int, steps: Steps, beat: float, window: float) -> None:
        """Takes what it needs of a batch of the rank with that number."""
        wanted, rank = self.wants(number, beat, window), self._ranks[number]
        ends, start = np.cumsum(steps.tokens.max(axis=1), dtype=np.int64), 0
        while wanted and start < len(ends):
            before = int(ends[start - 1]) if start else 0
            stop = min(int(np.searchsorted(ends, before + self._tokens - rank.tokens)) + 1, len(ends))
            counts = steps.counts[start:stop].sum(axis=0, dtype=np.int32)
            rank.counts = counts if rank.counts is None else rank.counts + counts
            rank.tokens, start = rank.tokens + int(ends[stop - 1]) - before, stop
            if rank.tokens >= self._tokens:
                self._keep(beat, rank.counts)
                rank.counts, rank.tokens, rank.sampled_at, wanted = None, 0, beat, wanted - 1

    def _keep(self, beat: float, counts: Array) -> None:
        if len(self._kept) == self._most:  # The one that is nearest to the next stands for the least time.
            del self._kept[int(np.diff([*(at for at, _ in self._kept), beat]).argmin())]
        self._kept.append((beat, counts.astype(np.min_scalar_type(int(counts.max())))))
