"""Finds out whether the ids and logits that layers hand over last until the last layer, without waiting for the device.

Some engines overwrite them: a kernel may rewrite ids in place, and compiled code may reuse the buffer of its logits. A
trial is a pass outside any graph, in which each tensor is held beside a copy, and the two are compared at its end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moescope.hook.recording import host

_COMPARED_ROWS = 256  # of each tensor
# The places of the findings. In each pair, ids come first and logits second.
_RAN, _COPIED_WRONGLY, _VARIED, _OVERWRITTEN = 0, 1, slice(2, 4), slice(4, 6)
_FINDINGS = 6


class _Watched(NamedTuple):
    held: Tensor
    copy: Tensor


class _Layer(NamedTuple):
    row: int
    tensors: tuple[_Watched | None, _Watched | None]  # ids and logits


class Trials:
    def __init__(self, last_row: int, device: torch.device) -> None:
        self._last_row = last_row
        self._open: dict[int, list[_Layer]] = {}  # by microbatch
        self._found = torch.zeros(_FINDINGS, dtype=torch.bool, device=device)
        # The host reads what has arrived. Engines wait for the device before they capture a graph.
        self._arrived, self._findings = host.buffer(torch.bool, _FINDINGS, pinned=device.type == "cuda")

    @property
    def is_open(self) -> bool:
        """A pass on trial has not reached the last layer."""
        return bool(self._open)

    def lasting(self) -> list[bool] | None:
        """Whether ids, and logits, were shown to last. None if no trial has shown that copying them together works."""
        found = self._findings.tolist()
        if not found[_RAN] or found[_COPIED_WRONGLY] or self._open:
            return None
        return [varied and not lost for varied, lost in zip(found[_VARIED], found[_OVERWRITTEN], strict=True)]

    def watch(self, row: int, ids: Tensor | None, logits: Tensor | None, start: int) -> None:
        """Takes a layer's tensors of the microbatch that begins at `start`. The last layer ends its trial."""
        layers = self._open.setdefault(start, [])
        if layers and row < layers[-1].row:
            raise LookupError("a pass ended before its last routed layer")
        layers.append(_Layer(row, (_watched(ids), _watched(logits))))
        if row == self._last_row:
            self._conclude(self._open.pop(start))

    def abandon(self) -> None:
        """Lets go of the tensors of open trials."""
        self._open.clear()

    def _conclude(self, layers: list[_Layer]) -> None:
        found = self._found
        found[_RAN].fill_(True)
        for part in (0, 1):
            if watched := [own for layer in layers if (own := layer.tensors[part])]:
                held, copies = zip(*watched, strict=True)
                found[_OVERWRITTEN][part].logical_or_(_differ(held, copies))
                # Made-up batches may be all padding, whose ids are -1 before and after any rewriting.
                if copies[0].shape == copies[-1].shape:
                    found[_VARIED][part].logical_or_(_differ(copies[:1], copies[-1:]))
        if plain := [own.copy for own in layers[0].tensors if own]:
            stacked = [torch.stack([values, values])[1] for values in copied_together(plain)]
            found[_COPIED_WRONGLY].logical_or_(_differ(stacked, plain))
        self._arrived.copy_(found, not found.is_cpu)


def copied_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """As bytes, so that one kernel copies tensors of different types."""
    copies = _bytes(tensors).split([values.nbytes for values in tensors])
    return [copy.view(values.dtype).view(values.shape) for values, copy in zip(tensors, copies, strict=True)]


def _watched(values: Tensor | None) -> _Watched | None:
    return None if values is None else _Watched(values[:_COMPARED_ROWS], values[:_COMPARED_ROWS].clone())


def _bytes(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([values.contiguous().view(-1).view(torch.uint8) for values in tensors])


def _differ(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> Tensor:
    """Bit for bit, so that a NaN equals itself."""
    return (_bytes(ours) != _bytes(theirs)).any()
