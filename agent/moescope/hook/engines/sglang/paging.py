"""SGLang's paged experts, as an expert cache: a route misses if its expert was not resident when the step began.

In a CUDA graph SGLang decides on the device what is resident, and keeps no totals. So this reads its state before each
step, counts on the device after it, and takes the sums from a copy that no one waits for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moescope.exchange.reports import CacheStatus
from moescope.hook.cache.memory import free_bytes
from moescope.hook.engines.sglang import seams
from moescope.routing.steps import Array

FLAG = "--paged-experts-num-resident"
NO_RESIZING = f"SGLang's captured graphs point into its paged experts, so their number is set at the start, with {FLAG}"


def is_paged(method: Any) -> bool:
    """Of a layer's `quant_method`."""
    return seams.RESIDENT.of(method, None) is not None


class PagedExperts:
    """Make it at the first step, since SGLang sizes the cache only after it has allocated the KV cache."""

    def __init__(self, methods: Sequence[Any], experts: int, device: torch.device) -> None:
        self._methods = methods
        self._experts = experts
        self._device = device
        self._expert_bytes = np.array([sum(rows[0].nbytes for rows in each.store.host.values()) for each in methods])
        self._sums = torch.zeros((3, len(methods)), dtype=torch.int64, device=device)  # routes, misses, experts loaded
        self._copy = torch.zeros(self._sums.shape, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._taken = self._copy.numpy().copy()
        self._absent = torch.empty(0)

    def status(self) -> CacheStatus:
        size = min(seams.RESIDENT.of(method) for method in self._methods)
        most = min(seams.MOST_RESIDENT.of(method, self._experts) for method in self._methods)
        return CacheStatus(size, most, int(self._expert_bytes.sum()), free_bytes(self._device), FLAG)

    def begin(self) -> None:
        executors = [method.executor for method in self._methods]
        if executors[0].device_residency is not None:
            self._absent = torch.stack([executor.device_residency.expert_slot for executor in executors]) < 0
            return
        absent = np.ones((len(executors), self._experts), bool)
        for row, executor in zip(absent, executors, strict=True):
            row[list(executor.policy.resident)] = False
        self._absent = torch.from_numpy(absent).to(self._device, non_blocking=True)

    def end(self, ids: Tensor) -> Array:
        """Counts a step's ids [L, T, k]. Returns what has reached the host since the last call, as a slot's `cache`."""
        ids = ids.flatten(1).long()
        real, ids = (ids >= 0) & (ids < self._experts), ids.clamp(0, self._experts - 1)
        missed = self._absent.gather(1, ids) & real
        loaded = torch.zeros_like(self._absent, dtype=torch.int32).scatter_add_(1, ids, missed.int())
        self._sums += torch.stack([real.sum(1), missed.sum(1), loaded.count_nonzero(1)])
        self._copy.copy_(self._sums, non_blocking=True)
        taken, self._taken = self._taken, self._copy.numpy().copy()
        routes, misses, loads = self._taken - taken
        return np.array([routes, misses, loads * self._expert_bytes, np.zeros(len(loads))])
