"""A stand-in for an experts module's stacked weight, which fetches one expert at a time.

The module's own forward runs on it, and so multiplies the same numbers in the same order as without a cache.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_FACTS = frozenset(("dim", "dtype", "element_size", "ndim", "numel", "requires_grad", "shape", "size"))


@dataclass(frozen=True, eq=False)
class CachedWeight:
    stored: torch.Tensor  # [E, ...], not on `device`
    device: torch.device
    fetch: Callable[[int], torch.Tensor]  # one expert on `device`, valid until the next fetch
    transposed: bool = False

    def transpose(self, first: int, second: int) -> CachedWeight | torch.Tensor:
        if {first % 3, second % 3} == {1, 2}:
            return replace(self, stored=self.stored.mT, transposed=not self.transposed)
        return self._whole().transpose(first, second)

    def data_ptr(self) -> int:
        """Before torch 2.11, transformers asks only to see whether the weight is aligned."""
        return self.stored.data_ptr()

    def __getitem__(self, index: Any) -> torch.Tensor:
        ids = index.tolist() if isinstance(index, torch.Tensor) and index.dtype != torch.bool else index
        if isinstance(ids, int):  # "eager"
            return self._expert(ids)
        if not isinstance(index, torch.Tensor) or index.ndim != 1 or ids is index:
            return self._whole()[index]
        gathered = self.stored.new_empty((len(ids), *self.stored.shape[1:]), device=self.device)  # "batched_mm"
        for expert in set(ids):
            gathered[index == expert] = self._expert(expert)
        return gathered

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.stored if name in _FACTS else self._whole(), name)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "grouped_mm" in getattr(func, "__name__", "") and len(args) == 2 and kwargs.get("offs") is not None:
            rows, weight = args
            if isinstance(weight, cls) and kwargs.get("bias") is None:
                return weight._grouped(func, rows, kwargs)
        # An operation that is not known here is still right, only slow.
        args, kwargs = tree_map_only(cls, cls._whole, (args, kwargs))
        return func(*args, **kwargs)

    def _grouped(self, multiply: Callable[..., torch.Tensor], rows: torch.Tensor, kwargs: Any) -> torch.Tensor:
        """Multiplies each expert's run of `rows` [R, in], which ends at its offset, by that expert. -> [R, out]"""
        ends = kwargs["offs"]
        lengths = torch.diff(ends, prepend=ends.new_zeros(1))
        parts, start = [], 0
        for expert, end in enumerate(ends.tolist()):
            if end > start:
                alone = kwargs | {"offs": lengths[expert : expert + 1]}
                parts.append(multiply(rows[start:end], self._expert(expert)[None], **alone))
            start = end
        return torch.cat([*parts, rows.new_zeros(len(rows) - start, self.stored.shape[2])])

    def _expert(self, expert: int) -> torch.Tensor:
        return self.fetch(expert).mT if self.transposed else self.fetch(expert)

    def _whole(self) -> torch.Tensor:
        whole = torch.stack([self.fetch(expert).clone() for expert in range(len(self.stored))])
        return whole.mT if self.transposed else whole
