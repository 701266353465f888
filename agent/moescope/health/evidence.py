"""The latest tokens of each layer, in small buckets, so that any stretch of them can be judged and dated."""

from __future__ import annotations

import numpy as np

from moescope.routing.steps import Array
from moescope.routing.tally import Tally

BUCKETS = 32  # in a window: 64 tokens each by default

# A row holds these sums, then the routes per expert, then those per device.
_SUMS = (
    "tokens", "distinct", "inputs", "entropy", "entropy_weight", "dropped", "droppable", "cache_lookups",
    "cache_misses", "step_routes", "step_overflow", "remote", "located", "compared", "kept",
)  # fmt: skip
# These count what the hook has sampled, which is scarce, so they are never scaled down.
_SAMPLES = ("sampled", "nonfinite", "audited", "invalid", "positions_audited", "positions_invalid")
_SCALARS = (*_SUMS, *_SAMPLES)
_FEW_BUCKETS = 4  # Up to so many, picking them out costs less than a pass over all.
_ROUNDING = 0.01  # of a token


class Evidence:
    """Cuts blocks of any size into equal buckets, so that no verdict depends on the size of a step.

    Each layer's window moves by its own tokens. A block larger than the window is scaled down to it: more tokens from
    one moment are mostly more of the same requests, and are not independent evidence.
    """

    def __init__(self, layers: int, experts: int, window_tokens: int) -> None:
        self.bucket_tokens = window_tokens / BUCKETS
        self.tokens = 0.0  # that have gone by, in the layer that has had the most; positions are counted in these
        self.alike = 0  # latest buckets that were all cut from one block
        self._layer_tokens = np.zeros(layers)
        self._blank = Tally.zeros(layers, experts)
        self._experts = slice(len(_SCALARS), len(_SCALARS) + experts)
        self._rows = np.zeros((layers, BUCKETS, self._experts.stop), np.float32)  # a ring for each layer
        self._ends = np.zeros((layers, BUCKETS))  # the position at which each bucket was full
        self._began = np.zeros(layers)  # and that at which the oldest one began
        self._clean = np.zeros((layers, BUCKETS), bool)
        self._oldest = np.zeros(layers, np.intp)
        self._open = np.zeros_like(self._rows[:, 0])  # the bucket that is filling
        self._open_clean = np.ones(layers, bool)

    def add(self, block: Tally, clean: bool) -> Tally | None:
        """Returns what has left the window without ever being distrusted, or None if no bucket has filled."""
        before, size = self.tokens, self.bucket_tokens
        self._layer_tokens += block.tokens
        self.tokens = float(self._layer_tokens.max())
        rows, tokens = self._pack(block), np.minimum(block.tokens, BUCKETS * size, dtype=np.float64)
        if (large := block.tokens >= BUCKETS * size).any():
            scale = (tokens / np.maximum(block.tokens, 1)).astype(np.float32)[:, None]
            rows[:, : len(_SUMS)] *= scale
            rows[:, len(_SCALARS) :] *= scale
            self._open[large] = 0
        self._open_clean &= clean
        waiting = self._open[:, 0].astype(np.float64)
        filled = np.minimum((waiting + tokens + _ROUNDING) // size, BUCKETS).astype(np.intp)
        if not filled.any():
            self._open += rows
            return None

        self.alike = int(filled.max() - (waiting.max() > 0))
        turn = (np.arange(BUCKETS) - self._oldest[:, None]) % BUCKETS  # in which each slot is overwritten
        overwritten, moved = turn < filled[:, None], np.flatnonzero(filled)
        left = self._weighted(overwritten & self._clean)
        per_token = rows / np.maximum(tokens, 1).astype(np.float32)[:, None]
        self._began = np.maximum(self._began, (self._ends * overwritten).max(axis=1))
        share = ((turn + 1) * size - waiting[:, None]) / np.maximum(tokens, 1)[:, None]
        self._ends[overwritten] = (before + share * (self.tokens - before))[overwritten]
        if overwritten.all():  # as in every read of a busy engine
            self._rows[:] = (per_token * size)[:, None]
        else:
            self._rows[overwritten] = np.repeat(per_token * size, filled, axis=0)
        self._clean[overwritten] = clean
        first = moved, self._oldest[moved]
        self._rows[first] = self._open[moved] + per_token[moved] * (size - waiting[moved, None])
        self._clean[first] = self._open_clean[moved]
        self._oldest = (self._oldest + filled) % BUCKETS

        self._open[moved], self._open_clean[moved] = 0, clean
        rest = np.where(filled, waiting + tokens - filled * size, tokens)
        self._open += per_token * np.where(rest < _ROUNDING, 0, rest).astype(np.float32)[:, None]
        return self._unpack(left)

    def latest(self, buckets: int) -> Tally:
        if buckets > _FEW_BUCKETS:
            return self._unpack(self._weighted(self._ages() < buckets))
        slots = (self._oldest - 1 - np.arange(buckets)[:, None]) % BUCKETS
        return self._unpack(self._rows[np.arange(len(self._rows)), slots].sum(axis=0))

    def trusted_before(self, buckets: int, most: int = BUCKETS) -> Tally:
        """The `most` buckets that come before the latest `buckets`, without those that have been distrusted."""
        ages = self._ages()
        return self._unpack(self._weighted((ages >= buckets) & (ages < buckets + most) & self._clean))

    def pieces(self, buckets: int, count: int) -> Array:
        """The share of tokens that visit each expert, in the latest `count` pieces of so many `buckets` each.

        The oldest comes first, and one that is not full is NaN. -> [count, L, E]
        """
        member = self._ages()[:, None, :] // buckets == np.arange(count)[::-1, None]
        sums = (member.astype(np.float32) @ self._rows).transpose(1, 0, 2)
        tokens = sums[:, :, :1]
        return np.asarray(
            sums[:, :, self._experts] / np.where(tokens > buckets * self.bucket_tokens - 1, tokens, np.nan)
        )

    def lowest_rates(self, cells: Array) -> Array:
        """The share of tokens that visit each of N experts, in its idlest bucket. cells [L, E] bool -> [N]"""
        layers, experts = np.nonzero(cells)
        return np.asarray(self._rows[layers, :, self._experts.start + experts].min(axis=1) / self.bucket_tokens)

    def history(self, layers: Array) -> tuple[Tally, Array]:
        """The buckets of these N layers, oldest first, as one tally of N x BUCKETS rows.

        With it come the positions at which they begin and end. -> [N, BUCKETS + 1]
        """
        slots = layers[:, None], (self._oldest[layers, None] + np.arange(BUCKETS)) % BUCKETS
        edges = np.column_stack([self._began[layers], self._ends[slots]])
        return self._unpack(self._rows[slots].reshape(-1, self._rows.shape[2])), edges

    def distrust(self, layers: Array, buckets: int = BUCKETS) -> None:
        """The latest `buckets` of these layers will not be learned. layers [L] bool"""
        if layers.any():
            self._clean &= ~layers[:, None] | (self._ages() >= buckets)
            self._open_clean &= ~layers

    def forget(self, layers: Array) -> None:
        self.distrust(layers)
        self._rows[layers] = self._open[layers] = 0

    def _ages(self) -> Array:
        """0 for the slot of the latest bucket. [L, BUCKETS]"""
        return (self._oldest[:, None] - 1 - np.arange(BUCKETS)) % BUCKETS

    def _weighted(self, slots: Array) -> Array:
        if not slots.any():
            return np.zeros_like(self._open)
        return np.asarray((slots[:, None, :].astype(np.float32) @ self._rows)[:, 0])

    def _pack(self, block: Tally) -> Array:
        devices, width = block.device_routes.shape[1], self._experts.stop
        if devices and width + devices != self._open.shape[1]:
            self._open = np.pad(self._open[:, :width], ((0, 0), (0, devices)))
            self._rows = np.pad(self._rows[:, :, :width], ((0, 0), (0, 0), (0, devices)))
        rows = np.zeros_like(self._open)
        rows[:, : len(_SCALARS)] = np.array([getattr(block, name) for name in _SCALARS]).T
        rows[:, self._experts] = block.counts
        rows[:, width : width + devices] = block.device_routes
        return rows

    def _unpack(self, rows: Array) -> Tally:
        sums = dict(zip(_SCALARS, rows[:, : len(_SCALARS)].T.astype(np.float64), strict=True))
        routes = {
            "counts": np.ascontiguousarray(rows[:, self._experts]),
            "device_routes": rows[:, self._experts.stop :],
        }
        return self._blank.with_fields(**sums, **routes)
