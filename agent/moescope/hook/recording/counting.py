"""Counts a step's expert ids on their device.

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

    def add(self, ids: Layers, valid: torch.Tensor | None) -> int | Array:
        """Counts ids [L, T, k], or one [T, k] or None per layer, in the rows where valid [T] holds. Returns k."""
        layers, first = len(ids), ids[0]
        if first is not None and first.numel() * layers <= self._chunk and (whole := self._stacked(ids)) is not None:
            _scatter(self._counts, self._columns(whole), self._weights(first, valid))
            return first.shape[-1]
        if self._counts.is_cpu:
            # A CPU checks indices itself and raises, so clamping, which costs as much as counting, is only a fallback.
            sums = self._counts.new_zeros(layers, self._experts)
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
        top_k = np.ones(len(ids), np.int64)
        shape, weights = None, self._ones
        for row, (target, layer) in enumerate(zip(counts.split(1), ids, strict=True)):
            if layer is not None:
                if layer.shape != shape:
                    shape, weights = layer.shape, self._weights(layer, valid)
                layer = layer.to(counts.device, non_blocking=True)
                _scatter(target, self._columns(layer) if clamp else layer.long(), weights)
                top_k[row] = layer.shape[-1]
        return top_k

    def _stacked(self, ids: Layers) -> torch.Tensor | None:
        """None where layers are missing, or differ in shape or device. Catching the error is cheaper than checking."""
        try:
            return ids if isinstance(ids, torch.Tensor) else torch.stack(ids)  # type: ignore[arg-type]
        except (TypeError, RuntimeError):
            return None

    def _weights(self, ids: torch.Tensor, valid: torch.Tensor | None) -> torch.Tensor:
        """What each of a layer's routes adds. [T x k]"""
        if valid is not None:
            return valid.to(self._counts.dtype).unsqueeze(1).expand(-1, ids.shape[-1]).flatten()
        if self._ones.shape[0] != ids.numel():
            self._ones = self._counts.new_ones(ids.numel())  # Scattering from an expanded scalar is slower.
        return self._ones

    def _columns(self, ids: torch.Tensor) -> torch.Tensor:
        return ids.clamp(-1, self._experts).long().add_(1)


def _scatter(counts: torch.Tensor, columns: torch.Tensor, weights: torch.Tensor) -> None:
    shape = (counts.shape[0], weights.shape[0])
    counts.scatter_add_(1, columns.reshape(shape), weights.expand(shape))
