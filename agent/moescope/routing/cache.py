"""The expert cache's eviction policy, and the miss ratio that it gives at every size.

A cache of size N holds each layer's N most used experts, as ranked when a step starts. The ranking does not depend on
N, so one pass over the steps predicts every size. LRU has no such property once a step holds several tokens.
"""

from __future__ import annotations

from collections import deque

import numpy as np

from moescope.routing.measures import ratio
from moescope.routing.steps import Array, Steps

DECAY = 0.98  # per step
_FLOOR = 1e-20  # keeps an idle expert's score out of the denormal range, where arithmetic is slow
_CELLS_PER_STEP = 2048  # larger models are ranked only at a sample of steps
# Its multiples fall evenly between 0 and 1 and follow no period. NumPy's generators would add 2 MiB to the agent.
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_CHUNK = 64  # rankings made at once


class Popularity:
    """Each expert's recent use. Every step weighs the same, so one long prompt does not hide the decoding after it."""

    def __init__(self, *shape: int) -> None:
        self.scores: Array = np.full(shape, _FLOOR, np.float32)

    def update(self, counts: Array, tokens: Array, passes: Array) -> None:
        """Takes in S records. counts [S, *shape]; tokens and passes [S]."""
        later = passes[::-1].cumsum()[::-1]
        weights = DECAY ** (later - passes) * (1 - DECAY**passes) / np.maximum(tokens, 1)
        use = np.einsum("s,s...->...", weights.astype(np.float32), counts, dtype=np.float32, casting="unsafe")
        self.scores = np.maximum(self.scores * np.float32(DECAY ** passes.sum()) + use, _FLOOR)


def ranking(scores: Array) -> Array:
    """Experts from the most used to the least, the lower number first among equals. float32 [..., E] -> [..., E]"""
    # Positive floats order as their bits do, and sorting integers is many times faster than a stable argsort.
    keys = scores.view(np.int32).astype(np.int64) * -(1 << 16) + np.arange(scores.shape[-1])
    keys.sort(axis=-1)
    return np.asarray(keys & 0xFFFF)


class MissCurve:
    """Predicts the cache's miss ratio at every size, over the last `window` feeds, or over all of them with None."""

    def __init__(self, layers: int, experts: int, window: int | None = 120) -> None:
        self._popularity = Popularity(layers, experts)
        self.stride = -(-layers * experts // _CELLS_PER_STEP)  # one step in this many is judged
        self._draws = 0
        self._routes_by_rank: deque[Array] = deque(maxlen=window)

    def feed(self, steps: Steps, most_cells: int | None = None) -> None:
        """Takes in one rank's next steps. A record of several passes teaches the policy, but cannot be judged.

        With `most_cells`, the judged steps have about that many counts together at most.
        """
        tokens = steps.tokens.max(axis=1, initial=0).astype(np.float64)
        passes = np.where(tokens > 0, steps.passes, 0).astype(np.int64)
        stride = max(self.stride, -(-steps.counts.size // most_cells)) if most_cells else self.stride
        judged, weights = self._sample(np.where(passes == 1, tokens, 0), stride)
        layers, experts = self._popularity.scores.shape
        by_rank, seen = np.zeros(experts), 0
        for start in range(0, len(judged), _CHUNK):
            chunk, scores = judged[start : start + _CHUNK], []
            for step in chunk:
                self._popularity.update(steps.counts[seen:step], tokens[seen:step], passes[seen:step])
                scores.append(self._popularity.scores)
                seen = step
            cells = ranking(np.stack(scores))
            cells += np.arange(0, cells.size, experts).reshape(-1, layers, 1)
            routes = steps.counts[chunk].take(cells).sum(axis=1)
            by_rank += (routes * weights[start : start + _CHUNK, None]).sum(axis=0)
        self._popularity.update(steps.counts[seen:], tokens[seen:], passes[seen:])
        if len(judged):
            self._routes_by_rank.append(by_rank)

    def ratios(self) -> Array:
        """The share of routes that miss with 0 to E experts resident in each layer, NaN if unknown. -> [E + 1]"""
        by_rank = sum(self._routes_by_rank, np.zeros(self._popularity.scores.shape[1]))
        beyond = np.append(by_rank[::-1].cumsum()[::-1], 0)
        return ratio(beyond, beyond[0])

    def _sample(self, tokens: Array, stride: int) -> tuple[Array, Array]:
        """One step from each stride, drawn by its tokens so that no rare prefill is lost, and what it stands for."""
        running = np.pad(tokens, (0, -len(tokens) % stride)).reshape(-1, stride).cumsum(axis=1)
        total = running[:, -1]
        self._draws += len(total)
        chances = np.arange(self._draws - len(total), self._draws) * _GOLDEN_RATIO % 1
        drawn = (running > (chances * total)[:, None]).argmax(axis=1)
        steps = (np.arange(len(total)) * stride + drawn)[total > 0]
        return steps, total[total > 0] / tokens[steps]
