"""Pinned memory for what a step sends to the publishing thread in varying amounts."""

from __future__ import annotations

import numpy as np
import torch

from moescope.hook.recording import host
from moescope.routing.steps import Array

_BYTES = 4 << 20  # It also bounds the work that one heartbeat can bring the publishing thread.
_RESERVED = 1 / 4  # of it, so that bulky excerpts never crowd out the samples that show a broken model
_ALIGNMENT = 8  # bytes of the widest type
_TYPES = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}


class Arena:
    """A circular buffer. One thread at a time may copy into it, and one may release."""

    def __init__(self, *, queued: bool) -> None:
        self.used = self.released = 0  # bytes, ever
        tensor, self._array = host.buffer(torch.uint8, _BYTES, pinned=queued)
        self._tensors = {dtype: tensor.view(dtype) for dtype in _TYPES}
        self._unreserved = int(_BYTES * (1 - _RESERVED))
        self._queued = queued

    def copy(self, values: torch.Tensor, dtype: torch.dtype = torch.int32, *, urgent: bool = False) -> Array | None:
        """Where the values will be once the device gets to them, until `released` passes `used`. None if it is full.

        Only `urgent` values may take the reserve.
        """
        count, width = values.numel(), dtype.itemsize
        start, size = self.used, count * width
        if start % _BYTES + size > _BYTES:
            start += -start % _BYTES
        if start + size - self.released > (_BYTES if urgent else self._unreserved):
            return None
        self.used, at = start + size + -size % _ALIGNMENT, start % _BYTES
        place: Array = np.ndarray(values.shape, _TYPES[dtype], self._array, at)
        if values.is_cpu and not self._queued:
            place[...] = values.numpy()  # NumPy's calls cost a third of torch's.
        else:
            self._tensors[dtype][at // width : at // width + count].view(values.shape).copy_(values, self._queued)
        return place
