"""Tells the real tokens of a transformers batch from padding and from rows that have finished generating."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from moescope.hook.override import Method, intercept


class Padding(threading.local):
    """What `generate` knows on this thread, and the model's forward pass is not told."""

    mask: torch.Tensor | None = None  # the [batch, length] mask, before a static cache turns it into a square one
    finished: torch.Tensor | None = None  # [batch]; None outside `generate`

    def real(self, mask: object, batch: int, length: int) -> torch.Tensor | None:
        """bool [batch x length], or None if every token is real."""
        if not (isinstance(mask, torch.Tensor) and mask.ndim == 2):
            mask = self.mask
        real, finished = None, self.finished
        if mask is not None and mask.shape[0] == batch and mask.shape[1] >= length and not _known_to_be_all(mask, True):
            real = mask[:, mask.shape[1] - length :] != 0
        # Beam search and assisted decoding judge other rows than the model's.
        if finished is not None and 1 < batch == finished.shape[0] and not _known_to_be_all(finished, False):
            running = ~finished[:, None]
            real = running.expand(batch, length) if real is None else real & running
        return None if real is None else real.flatten()


def _known_to_be_all(flags: torch.Tensor, value: bool) -> bool:
    """Whether all flags have this value, where looking is free: on a GPU it would wait for the device."""
    if not flags.is_cpu or torch.compiler.is_compiling() or flags.is_floating_point():
        return False
    return bool(np.count_nonzero(flags.numpy()) == value * flags.numel())


def follow_generation(model: nn.Module, padding: Padding, undo: ExitStack) -> None:
    """Keeps `padding` current while `model.generate` runs, until `undo` is closed."""

    def generate(original: Method, owner: nn.Module, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(owner, *args, **kwargs)
        finally:
            padding.mask = padding.finished = None

    def prepare_inputs(original: Method, owner: nn.Module, *args: Any, **kwargs: Any) -> Any:
        mask = kwargs.get("attention_mask")
        if padding.finished is not None and isinstance(mask, torch.Tensor) and mask.ndim == 2:
            padding.mask = mask
        return original(owner, *args, **kwargs)

    def stopping_criteria(original: Method, owner: nn.Module, *args: Any, **kwargs: Any) -> Any:
        criteria = original(owner, *args, **kwargs)
        padding.finished = torch.zeros(0, dtype=torch.bool)
        return Observed(criteria)

    from transformers import StoppingCriteriaList

    class Observed(StoppingCriteriaList):  # type: ignore[misc]
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            done, before = super().__call__(*args, **kwargs), padding.finished
            padding.finished = done | before if before is not None and before.shape == done.shape else done
            return done

    wrappers = {
        "generate": generate,
        "prepare_inputs_for_generation": prepare_inputs,
        "_get_stopping_criteria": stopping_criteria,
    }
    if all(hasattr(type(model), name) for name in wrappers):
        for name, wrap in wrappers.items():
            intercept(model, name, wrap, undo)
