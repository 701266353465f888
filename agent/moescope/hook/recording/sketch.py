"""Shrinks a check's logits on the device, for every engine alike."""

import torch

from moescope.routing.check import LOGITS_WIDTH, projection

_LARGEST = torch.finfo(torch.float16).max


def sketch(values: torch.Tensor, width: int) -> torch.Tensor:
    """NaN only where a value is not finite. [..., size] -> [..., width] float16"""
    signs = torch.from_numpy(projection(values.shape[-1], width)).to(values.device, non_blocking=True)
    sums = values.float() @ signs
    return (sums.clamp(-_LARGEST, _LARGEST) + sums * 0).half()


def sketch_logits(logits: torch.Tensor, scoring: str) -> torch.Tensor:
    """`scoring` is a key of entropy.LOG_SCORES. A masked expert's -inf is no fault. [..., E] -> [..., LOGITS_WIDTH]"""
    logits = logits.float().log() if scoring == "probabilities" else logits.float()
    logits = logits.masked_fill(logits.isneginf(), 0.0)
    return sketch(logits - logits.mean(-1, keepdim=True), LOGITS_WIDTH)
