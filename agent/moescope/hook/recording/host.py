"""Memory that a device copies into, and that the publishing thread reads without calling torch."""

import torch

from moescope.routing.steps import Array


def buffer(dtype: torch.dtype, *shape: int, pinned: bool) -> tuple[torch.Tensor, Array]:
    """Two views of the same zeros. Only a copy into `pinned` memory can be queued."""
    values = torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=pinned)
    return values, values.numpy()
