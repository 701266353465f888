"""The tokens that a verdict rests on, and the healthy ones before them. Each layer's window moves by its own tokens."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from moescope.routing.steps import Array
from moescope.routing.tally import Tally

BUCKETS = 8  # A window has this many, and moves by one at a time.
RECENT_BUCKETS = 12  # This many healthy ones, from just before the window, are the second reference.

# A row holds these sums, then the routes per expert, then those per device.
_SCALARS = (
    "tokens", "sampled", "nonfinite", "distinct", "inputs", "entropy", "entropy_weight", "dropped", "droppable",
    "cache_lookups", "cache_misses", "step_routes", "step_overflow", "remote", "located",
)  # fmt: skip
_SAMPLES = slice(1, 3)


class _Buckets:
    """Each layer's latest buckets."""

    def __init__(self, slots: int, layers: int, width: int) -> None:
        self.rows = np.zeros((slots, layers, width), np.float32)
        self._next = np.zeros(layers, np.intp)

    def oldest(self, layers: Array) -> tuple[Array, Array]:
        return self._next[layers], layers

    def push(self, layers: Array, rows: Array) -> None:
        self.rows[self.oldest(layers)] = rows
        self._next[layers] = (self._next[layers] + 1) % len(self.rows)


class Evidence:
    """Cuts blocks of any size into equal buckets of tokens, so that no verdict depends on the size of a step.

    A block larger than the window is scaled down to it. More tokens from one moment are mostly more of the same
    requests, and are not independent evidence.
    """

    def __init__(self, layers: int, experts: int, window_tokens: int) -> None:
        self._blank = Tally.zeros(layers, experts)
        self._span = window_tokens
        self._width = len(_SCALARS) + experts
        self._open = np.zeros((layers, self._width), np.float32)
        self._window = _Buckets(BUCKETS, layers, self._width)
        self._recent = _Buckets(RECENT_BUCKETS, layers, self._width)
        self._clean = np.zeros((BUCKETS, layers), bool)
        self._open_clean = np.ones(layers, bool)

    def add(self, block: Tally, clean: bool) -> Tally | None:
        """Returns what has left the window without ever being distrusted, or None if the window did not move."""
        rows, size = self._pack(block), self._span / BUCKETS
        tokens = np.minimum(block.tokens, self._span, dtype=np.float64)
        if (large := block.tokens >= self._span).any():
            samples = rows[:, _SAMPLES].copy()
            rows[large] *= (self._span / block.tokens[large, None]).astype(np.float32)
            rows[:, _SAMPLES] = samples
            self._open[large] = 0
        per_token = rows / np.maximum(tokens, 1, dtype=np.float32)[:, None]
        self._open_clean &= clean
        left = None
        while len(due := np.flatnonzero(self._open[:, 0] + tokens > size - 0.01)):
            taken = np.minimum(size - self._open[due, 0], tokens[due])
            oldest = self._window.oldest(due)
            trusted = due[self._clean[oldest]]
            leaving = self._window.rows[self._window.oldest(trusted)]
            self._recent.push(trusted, leaving[:, : self._width])
            left = np.zeros_like(self._recent.rows[0]) if left is None else left
            left[trusted] += leaving[:, : self._width]
            self._clean[oldest] = self._open_clean[due]
            self._window.push(due, self._open[due] + per_token[due] * taken.astype(np.float32)[:, None])
            self._open[due], self._open_clean[due] = 0, clean
            tokens[due] -= taken
        self._open += per_token * np.where(tokens < 0.01, 0, tokens).astype(np.float32)[:, None]
        return None if left is None else self._unpack(left)

    def window(self) -> Tally:
        return self._unpack(self._window.rows.sum(axis=0))

    def least_rates(self) -> Array:
        """The share of tokens that visit each expert, in that expert's idlest quarter of the window. [L, E]"""
        counts = self._window.rows[:, :, len(_SCALARS) : self._width]
        return np.asarray((counts[::2] + counts[1::2]).min(axis=0) / (2 * self._span / BUCKETS))

    def recent(self) -> Tally:
        """The trusted tokens that came just before the window."""
        return self._unpack(self._recent.rows.sum(axis=0))

    def distrust(self, layers: Array) -> None:
        """Nothing that is now in these layers' windows will be learned. layers [L] bool"""
        self._clean[:, layers] = False
        self._open_clean[layers] = False

    def forget(self, layers: Array) -> None:
        if layers.any():
            self.distrust(layers)
            self._window.rows[:, layers] = self._recent.rows[:, layers] = self._open[layers] = 0

    def forget_recent(self) -> None:
        self._recent.rows[:] = 0

    def _pack(self, block: Tally) -> Array:
        devices = block.device_routes.shape[1]
        if devices and self._width + devices != self._open.shape[1]:
            self._open = np.pad(self._open[:, : self._width], ((0, 0), (0, devices)))
            self._window.rows = np.pad(self._window.rows[:, :, : self._width], ((0, 0), (0, 0), (0, devices)))
        rows = np.zeros_like(self._open)
        rows[:, : len(_SCALARS)] = np.array([getattr(block, name) for name in _SCALARS]).T
        rows[:, len(_SCALARS) : self._width] = block.counts
        rows[:, self._width : self._width + devices] = block.device_routes
        return rows

    def _unpack(self, rows: Array) -> Tally:
        return replace(
            self._blank,
            **dict(zip(_SCALARS, rows[:, : len(_SCALARS)].T.astype(np.float64), strict=True)),
            counts=np.ascontiguousarray(rows[:, len(_SCALARS) : self._width]),
            device_routes=rows[:, self._width :],
        )
