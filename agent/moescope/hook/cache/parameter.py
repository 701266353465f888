"""The class that an experts module's weights have while they are cached, so that the cache notices edits to them."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn


class ParkedParameter(nn.Parameter):
    """An edit through a plain parameter's `data` leaves its `_version` as it was. Through this one's, it counts."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # A copy is not cached.

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        vars(torch._C.TensorBase)["data"].__set__(self, values)


def count_edits(module: nn.Module, name: str) -> nn.Parameter:
    """Makes that parameter of the module a ParkedParameter. Call it outside inference mode."""
    weight = module.get_parameter(name)
    if weight.is_inference():  # It has no version, and cannot be given one.
        values = weight.new_empty(0).set_(
            weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride()
        )
        weight = module._parameters[name] = nn.Parameter(values, weight.requires_grad)
    weight.__class__ = ParkedParameter
    return weight
