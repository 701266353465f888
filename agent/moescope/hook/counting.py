"""Counts a step's expert ids on their device.

A layer's row has a column for padding and other negative ids, one per expert, one for ids beyond the last expert, and
one for routes that the engine dropped. No id can index outside the row, which on a GPU would be fatal.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from moescope.routing.steps import Array

EXTRA_COLUMNS = 3
EXPERTS, ROUTED, DROPPED = slice(1, -2), slice(1, -1), -1

_CPU_CHUNK = 1 << 15  # ids at a time, so that the passes over them stay in the processor's cache
_DEVICE_CHUNK = 1 << 22  # bounds the scratch memory of a long prompt

Layers = torch.Tensor | Sequence[torch.Tensor | None]


class Counter:
    def __init__(self, counts: torch.Tensor) -> None:
        self._counts = counts
        self._experts = counts.shape[1] - EXTRA_COLUMNS
        self._chunk = _CPU_CHUNK if counts.device.type == "cpu" else _DEVICE_CHUNK
        self._one = torch.ones((), dtype=counts.dtype, device=counts.device)

    def add(self, ids: Layers, valid: torch.Tensor | None) -> int | Array:
        """Counts ids [L, T, k], or one [T, k] or None per layer, in the rows where valid [T] holds. Returns k."""
        first = ids[0]
        if first is not None and (isinstance(ids, torch.Tensor) or self._alike(ids, first)):
            self._add_alike(self._counts, ids, first, valid)
            return first.shape[-1]
        top_k = np.ones(len(ids), np.int64)
        for row, layer in enumerate(ids):
            if layer is not None:
                layer = layer.to(self._counts.device, non_blocking=True)
                self._add_alike(self._counts[row : row + 1], layer[None], layer, valid)
                top_k[row] = layer.shape[-1]
        return top_k

    def _alike(self, ids: Sequence[torch.Tensor | None], first: torch.Tensor) -> bool:
        shape, device = first.shape, self._counts.device
        return all(layer is not None and layer.shape == shape and layer.device == device for layer in ids)

    def _add_alike(self, counts: torch.Tensor, ids: Layers, first: torch.Tensor, valid: torch.Tensor | None) -> None:
        routes, layers = first.numel(), len(ids)
        if not routes:
            return
        weights = self._one
        if valid is not None:
            weights = valid.to(counts.dtype).repeat_interleave(first.shape[-1])
        group = max(1, self._chunk // routes)
        for row in range(0, layers, group):
            part, target = (ids, counts) if group >= layers else (ids[row : row + group], counts[row : row + group])
            if isinstance(part, torch.Tensor):
                columns = part.clamp(-1, self._experts)
            elif len(part) == 1:
                columns = part[0].clamp(-1, self._experts)  # type: ignore[union-attr]
            else:
                columns = torch.cat(part).clamp_(-1, self._experts)  # type: ignore[arg-type]
            columns = columns.reshape(-1, routes).long().add_(1)
            target.scatter_add_(1, columns, weights.expand(columns.shape))
