"""Tells a pass under `torch.func`, whose tensors are wrappers with no values that could be read or kept."""

import torch


def in_transform() -> bool:
    """True inside `grad`, `vmap`, `jvp` and their like. torch.compile can trace it."""
    return torch._C._are_functorch_transforms_active()
