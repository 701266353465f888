"""Counts a step's expert ids: on their device, or, for small steps, many steps at once on the publishing thread.

A layer's row has a column for padding and other negative ids, one per expert, one for ids beyond the last expert, and
one for routes that the engine dropped. No id can index outside the row, which on a GPU would be fatal.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from moescope.routing.steps import Array

EXTRA_COLUMNS = 3
EXPERTS, ROUTED, DROPPED = slice(1, -2), slice(1, -1), -1

# A step with more ids than this is counted a layer at a time.
_CPU_CHUNK = 1 << 17  # so that the passes over them stay in the processor's cache
_DEVICE_CHUNK = 1 << 22  # to bound the scratch memory of a long prompt

# Up to this many ids, one copy to the host and counting them there cost less than the calls that count on the device.
_SMALL_STEP = 4096

Layers = torch.Tensor | Sequence[torch.Tensor | None]


@dataclass(frozen=True)
class Counts:
    """A step's routes, counted already."""

    chosen: torch.Tensor  # [L, E] before any drop
    dropped: torch.Tensor | None = None  # [L]
    ids: Layers | None = None  # [L, T, k] to audit, where the engine has them


class RouteCounter:
    def __init__(self, counts: torch.Tensor) -> None:
        self._counts = counts
        self._experts = counts.shape[1] - EXTRA_COLUMNS
        self._chunk = _CPU_CHUNK if counts.is_cpu else _DEVICE_CHUNK
        self._ones = counts.new_ones(0)

    def whole(self, ids: Layers) -> torch.Tensor | None:
        """[L, T, k], unless the ids are too many to count at once, or layers are missing or differ."""
        if isinstance(ids, torch.Tensor):
            return ids if ids.numel() <= self._chunk else None
        if ids[0] is None or ids[0].numel() * len(ids) > self._chunk:
            return None
        try:  # Catching the error is cheaper than checking.
            return torch.stack(ids)  # type: ignore[arg-type]
        except (TypeError, RuntimeError):
            return None

    def add_whole(self, ids: torch.Tensor, valid: torch.Tensor | None) -> int:
        """Counts what `whole` gave, in the rows where valid [T] holds. Returns k."""
        layers, top_k = ids.shape[0], ids.shape[-1]
        shape = layers, ids.numel() // layers
        weights = self._weights(shape[1], top_k, valid).expand(shape)
        self._counts.scatter_add_(1, self._columns(ids).reshape(shape), weights)
        return top_k

    def add_layers(self, ids: Layers, valid: torch.Tensor | None) -> Array:
        """Counts ids [L, T, k], or one [T, k] or None per layer, a layer at a time. Returns each layer's k."""
        if self._counts.is_cpu:
            # A CPU checks indices itself and raises, so clamping, which costs as much as counting, is only a fallback.
            sums = self._counts.new_zeros(self._counts.shape[0], self._experts)
            with suppress(RuntimeError, IndexError):
                top_k = self._by_layer(sums, ids, valid, clamp=False)
                self._counts[:, EXPERTS] += sums
                return top_k
        return self._by_layer(self._counts, ids, valid, clamp=True)

    def add_counts(self, counts: Counts) -> None:
        self._counts[:, EXPERTS] += counts.chosen.int()
        if counts.dropped is not None:
            self._counts[:, DROPPED] += counts.dropped.int()

    def _by_layer(self, counts: torch.Tensor, ids: Layers, valid: torch.Tensor | None, *, clamp: bool) -> Array:
        top_k = np.ones(counts.shape[0], np.int64)
        shape, weights = None, self._ones
        for row, (target, layer) in enumerate(zip(counts.unbind(), ids, strict=True)):
            if layer is not None:
                if layer.shape != shape:
                    shape, weights = layer.shape, self._weights(layer.numel(), layer.shape[-1], valid)
                routes = layer.to(counts.device, non_blocking=not counts.is_cpu).flatten()
                target.scatter_add_(0, self._columns(routes) if clamp else routes.long(), weights)
                top_k[row] = layer.shape[-1]
        return top_k

    def _weights(self, routes: int, top_k: int, valid: torch.Tensor | None) -> torch.Tensor:
        """What each of a layer's routes adds. [T x k]"""
        if valid is not None:
            return valid.to(self._counts.dtype).unsqueeze(1).expand(-1, top_k).flatten()
        if self._ones.shape[0] != routes:
            self._ones = self._counts.new_ones(routes)  # Scattering from an expanded scalar is slower.
        return self._ones

    def _columns(self, ids: torch.Tensor) -> torch.Tensor:
        return ids.clamp(-1, self._experts).long().add_(1)


def is_small(ids: torch.Tensor) -> bool:
    """Whether a step's ids [L, T, k] are best left to `count_on_host`."""
    return ids.numel() <= _SMALL_STEP and ids.dtype in (torch.int32, torch.int64)


def count_on_host(counts: Array, ids: dict[int, Array]) -> None:
    """Adds each step's ids [L, T, k] to its own rows of counts [S, L, columns], which is contiguous."""
    _, layers, columns = counts.shape
    cells = np.concatenate([own.reshape(layers, own.size // layers) for own in ids.values()], axis=1, dtype=np.int64)
    cells.clip(-1, columns - EXTRA_COLUMNS, out=cells)
    cells += np.repeat([step * layers * columns for step in ids], [own.size // layers for own in ids.values()])
    cells += np.arange(1, layers * columns, columns)[:, None]
    np.add.at(counts.ravel(), cells.ravel(), counts.dtype.type(1))
