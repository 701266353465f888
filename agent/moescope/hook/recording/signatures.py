"""Tells tokens apart by their vectors, where there are no ids, so that a collapse on varied input is still provable."""

import torch

FIRST_SIGNATURE = 1 << 30  # Above any vocabulary, so a signature can stand where an id would.
# The signs of so many coordinates keep 512 tokens nearly all apart. Unlike an exact hash, they give one token under a
# little noise only a few signatures, and that input routes as one repeated token does.
_BITS = 14


def signatures(vectors: torch.Tensor) -> torch.Tensor:
    """[..., H] -> int64 [T]"""
    signs = vectors.detach()[..., :: max(vectors.shape[-1] // _BITS, 1)][..., :_BITS] > 0
    return (signs.long() << torch.arange(signs.shape[-1], device=signs.device)).sum(-1).flatten() + FIRST_SIGNATURE
