"""Pinned memory for what a step sends to the publishing thread in varying amounts."""

from __future__ import annotations

import torch

from moescope.hook.recording import host
from moescope.routing.steps import Array

_VALUES = 1 << 20  # 4 MiB. It also bounds the work that one heartbeat can bring the publishing thread.


class Arena:
    """A circular buffer of int32. One thread at a time may copy into it, and one may release."""

    def __init__(self, *, queued: bool) -> None:
        self.used = self.released = 0  # values, ever
        self._tensor, self._array = host.buffer(torch.int32, _VALUES, pinned=queued)
        self._queued = queued

    def copy(self, values: torch.Tensor) -> Array | None:
        """Where the values will be once the device gets to them, until `released` passes `used`. None if it is full."""
        size = values.numel()
        start = self.used
        if start % _VALUES + size > _VALUES:
            start += -start % _VALUES
        if start + size - self.released > _VALUES:
            return None
        self.used, at = start + size, start % _VALUES
        self._tensor[at : at + size].view(values.shape).copy_(values, self._queued)
        return self._array[at : at + size].reshape(values.shape)
