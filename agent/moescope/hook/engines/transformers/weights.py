"""What a transformers model's fingerprint is made of: each layer's router, experts, correction bias and precision."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from moescope.hook.facts import router_digest
from moescope.hook.fingerprint import ExpertSample, correction_digest, layer_digest, precision_of


def router_matrices(router: nn.Module) -> list[Tensor]:
    return [weight for weight in router.parameters() if weight.ndim == 2 and min(weight.shape) > 1]


def is_correction(name: str) -> bool:
    """Of a tensor in a router, or in the block around it. A plain `bias` is part of the logits."""
    return "bias" in name and name != "bias"


class LayerWeights:
    """The digests of one layer, as of the last time that each of its tensors was read."""

    def __init__(self, stack: nn.Module, block: nn.Module, experts: nn.Module, router: nn.Module | None) -> None:
        self._stack, self._block, self._router = stack, block, router
        self._paths = {part: path for path, part in experts.named_modules(prefix="0.experts")}
        self._sample = ExpertSample()
        self._corrections: dict[tuple[nn.Module, str], str] = {}
        self.parts = [block, *(() if router is None else router.modules()), *self._paths]
        self.router = "" if router is None else router_digest([])
        for part in self.parts:
            self.read(part, lambda name: True)

    def read(self, part: nn.Module, is_new: Callable[[str], bool]) -> bool:
        """Reads the new ones of the part's own tensors. True if one of them counts."""
        tensors = (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False))
        counts = False
        for name, tensor in (each for each in tensors if is_new(each[0])):
            if part in self._paths:
                self._sample.add(f"{self._paths[part]}.{name}", tensor, self._dtype)
            elif is_correction(name):
                self._corrections[part, name] = correction_digest(tensor)
            elif self._router is not None and part is not self._block and tensor.ndim == 2:
                self.router = router_digest(router_matrices(self._router))
            else:
                continue
            counts = True
        return counts

    def digest(self, experts: int) -> str:
        """Its entry of Model.weights. It reads no device."""
        precision = precision_of(self._dtype, getattr(self._stack, "config", None))
        return layer_digest(self._sample.total(0, experts), "".join(self._corrections.values()), precision)

    @property
    def _dtype(self) -> torch.dtype:
        return next((each.dtype for each in self._stack.parameters() if each.is_floating_point()), torch.float32)
