"""The expert cache for transformers models: N experts of each layer are resident, and the rest are loaded on demand."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from moescope.errors import MoescopeError
from moescope.exchange.reports import CacheStatus, Reports
from moescope.hook.cache.memory import alignment, allocate, file_mappings, free_bytes, parked, release, trim_heap
from moescope.hook.cache.parameter import ParkedParameter, count_edits
from moescope.hook.cache.weight import CachedWeight
from moescope.hook.engines.transformers.hook import TransformersHook
from moescope.hook.engines.transformers.layers import Layer, RoutedStack
from moescope.hook.forks import lock_across_forks
from moescope.hook.override import Method, intercept
from moescope.hook.transforms import in_transform
from moescope.routing.cache import Popularity, ranking
from moescope.routing.steps import Array

LOOKUPS, MISSES, BYTES, STALL = range(4)
REPORT_SECONDS = 2.0
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")  # biases are small, and stay where they are
_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")

Slot = dict[str, torch.Tensor]  # room for one expert's weights, by name
Scratch = dict[tuple[str, torch.Size, torch.dtype, torch.device, int], torch.Tensor]


class _LayerCache:
    def __init__(self, layer: Layer, counters: Array) -> None:
        self.module, self._layer, self._counters = layer.experts, layer, counters
        down = _cacheable_weights(layer)["down_proj"]
        self.experts, self.device, self.slot_bytes = len(down), down.device, 0
        # The router's weight gives the device, so that a model too large for its GPU can keep its experts on the host.
        self._beside: torch.Tensor = down.new_empty(0)
        self._popularity = Popularity(self.experts)
        self._homes: dict[str, torch.device] = {}
        self._stored: dict[str, torch.Tensor] = {}
        self._versions: dict[str, tuple[nn.Parameter, int]] = {}  # of the weights when they were parked
        self._scratch: Slot = {}
        self._resident: dict[int, Slot] = {}
        self._stand_ins: dict[str, CachedWeight] = {}

    @torch.inference_mode(False)
    def park(self, mappings: list[range], scratch: Scratch, size: int) -> None:
        """Moves the weights away. They stay the module's parameters, so it can still be counted, saved and copied."""
        names = list(_cacheable_weights(self._layer, self.experts))
        if self._layer.router is not None:
            self._beside = next(self._layer.router.parameters())
        if self._beside.device != self.device:
            self.device, self._homes, self._stored = self._beside.device, {}, {}
        self._resident.clear()
        self._versions = {}
        weights = {name: count_edits(self.module, name) for name in names}
        for name, weight in weights.items():
            if name not in self._homes or not weight.is_cpu:
                self._homes[name] = weight.device
            stored = parked(weight.detach(), self.device, mappings, self._stored.get(name))
            self._stored[name] = weight.data = stored
            if (kind := (name, stored.shape, stored.dtype, self.device, alignment(stored))) not in scratch:
                scratch[kind] = allocate(stored[0], self.device)
            self._scratch[name] = scratch[kind]
            self._stand_ins[name] = CachedWeight(stored, self.device, partial(self._fetch, name))
        self.slot_bytes = sum(weight.nbytes for weight in weights.values()) // self.experts
        self.resize(size)
        self._versions = {name: (weight, weight._version) for name, weight in weights.items()}

    def is_stale(self) -> bool:
        """Whether the weights have been edited, converted, replaced or moved since they were parked."""
        current = self.module._parameters
        for name, (weight, version) in self._versions.items():
            if (
                current.get(name) is not weight
                or weight._version != version
                or not weight.is_set_to(self._stored[name])
            ):
                return True
        return not self._versions or self._beside.device != self.device

    def is_lent(self) -> bool:
        """Whether other tensors stand in for the weights, as during `torch.func.functional_call`."""
        return not all(isinstance(self.module._parameters.get(name), nn.Parameter) for name in self._stored)

    def restore(self) -> None:
        self._resident.clear()
        for name, weight in self.module.named_parameters():
            if isinstance(weight, ParkedParameter):
                weight.__class__ = nn.Parameter  # type: ignore[assignment]
                if weight.is_cpu and self._beside.device == self.device:
                    weight.data = weight.data.to(self._homes.get(name, weight.device))

    def resize(self, size: int) -> None:
        wanted = ranking(self._popularity.scores)[:size].tolist()
        for expert in self._resident.keys() - wanted:
            del self._resident[expert]
        for expert in wanted - self._resident.keys():
            self._admit(expert, {name: allocate(stored[0], self.device) for name, stored in self._stored.items()})

    def run(self, forward: Callable[[], Any], ids: torch.Tensor) -> Any:
        """One step's `forward`, for the chosen `ids` [T, k]."""
        counts = np.bincount(ids.cpu().numpy().ravel() + 1, minlength=self.experts + 1)[1 : self.experts + 1]
        routes = counts.sum()
        self._counters[LOOKUPS] += routes
        self._counters[MISSES] += routes - counts[list(self._resident)].sum()
        self._popularity.update(counts[None], np.array([ids.shape[:-1].numel()]), np.ones(1, np.int64))
        wanted = set(ranking(self._popularity.scores)[: len(self._resident)].tolist())
        # A newcomer that gets its slot now is loaded once, not twice. An expert in use keeps its own until afterwards.
        leaving = sorted(self._resident.keys() - wanted, key=counts.__getitem__)
        swaps = list(zip(leaving, wanted - self._resident.keys(), strict=True))
        while swaps and not counts[swaps[0][0]]:
            self._replace(*swaps.pop(0))
        vars(self.module).update(self._stand_ins)
        try:
            output = forward()
        finally:
            for name in self._stand_ins:
                del vars(self.module)[name]
        for swap in swaps:
            self._replace(*swap)
        return output

    def _replace(self, old: int, new: int) -> None:
        self._admit(new, self._resident.pop(old))

    def _admit(self, expert: int, slot: Slot) -> None:
        self._resident[expert] = {name: self._load(name, expert, room) for name, room in slot.items()}

    def _fetch(self, name: str, expert: int) -> torch.Tensor:
        slot = self._resident.get(expert)
        return slot[name] if slot else self._load(name, expert, self._scratch[name])

    def _load(self, name: str, expert: int, into: torch.Tensor) -> torch.Tensor:
        if into.is_cuda:  # The copy waits for the work before it anyway, and that wait is no stall.
            torch.cuda.current_stream(self.device).synchronize()
        started = time.perf_counter()
        into.copy_(self._stored[name][expert])
        if into.is_cpu:
            release(self._stored[name])  # All of it, since the kernel maps neighbouring pages too.
        self._counters[BYTES] += into.nbytes
        self._counters[STALL] += time.perf_counter() - started
        return into


class ExpertCache:
    """Keeps `size` experts of each layer resident, for inference. Its methods are safe to call from any thread."""

    def __init__(self, stack: RoutedStack, size: int, maximum: int | None = None) -> None:
        """`maximum` is the largest size that anyone may set later. By default the cache does not grow."""
        if sys.platform != "linux":
            raise MoescopeError("the expert cache runs only on Linux: leave cache_size unset")
        self._counters = np.zeros((4, len(stack.layers)))
        self._layers = [_LayerCache(layer, self._counters[:, row]) for row, layer in enumerate(stack.layers)]
        experts = min(layer.experts for layer in self._layers)
        self.size = self.initial = _whole_number("cache_size", size, 1, experts)
        self.maximum = _whole_number("cache_max", size if maximum is None else maximum, size, experts)
        self._lock = lock_across_forks()  # The layers share one scratch slot.
        self._reports = Reports()
        self._reported = 0.0
        self._removed = False
        with ExitStack() as undo:
            for layer in self._layers:
                undo.callback(layer.restore)
                intercept(layer.module, "forward", partial(self._forward, layer), undo)
                intercept(layer.module, "__getstate__", self._between_steps, undo)
                intercept(layer.module, "_load_from_state_dict", self._between_steps, undo)
            self._park()
            self._undo = undo.pop_all()
        self.counters()  # The first filling must not count towards any step.

    @classmethod
    def if_configured(
        cls, stack: RoutedStack, size: int | None = None, maximum: int | None = None
    ) -> ExpertCache | None:
        """The cache that the arguments ask for, or else MOESCOPE_CACHE_SIZE and MOESCOPE_CACHE_MAX. None if neither."""
        size = _size_from_environment("MOESCOPE_CACHE_SIZE") if size is None else size
        maximum = _size_from_environment("MOESCOPE_CACHE_MAX") if maximum is None else maximum
        if size is None and maximum is not None:
            raise MoescopeError("the cache has a maximum but no size: set cache_size or MOESCOPE_CACHE_SIZE too")
        return None if size is None else cls(stack, size, maximum)

    def publish_through(self, hook: TransformersHook) -> None:
        """Adds the cache's counters to the hook's steps, and its status to the heartbeat."""
        hook.before_step.append(self._begin_step)
        hook.cache_counters = self.counters
        self._reports = hook.recorder.reports
        self._report_status()

    def counters(self) -> Array:
        """Lookups, misses, bytes loaded and seconds stalled, since the last call or the start of the step. -> [4, L]"""
        with self._lock:
            counters = self._counters.copy()
            self._counters[:] = 0
            return counters

    def status(self) -> CacheStatus:
        needs: Counter[torch.device] = Counter()
        for layer in self._layers:
            needs[layer.device] += layer.slot_bytes
        # Every layer grows alike, so the fullest device sets the limit for all.
        free = min(free_bytes(device) * needs.total() // need for device, need in needs.items())
        return CacheStatus(self.size, self.maximum, needs.total(), free)

    def resize(self, size: int) -> None:
        """Raises MoescopeError, and keeps the old size, if the new one is not allowed or does not fit."""
        _whole_number(
            "the cache size", size, 1, self.maximum, " (raise the limit with cache_max or MOESCOPE_CACHE_MAX)"
        )
        with self._lock:
            if self._removed:
                raise MoescopeError("the model has been detached, so it has no cache to resize")
            if size == self.size:
                return
            self._park()
            status = self.status()
            if size > (fits := self.size + status.free_bytes // status.slot_bytes):
                raise MoescopeError(f"the free memory has room for a cache of {fits} experts a layer, not {size}")
            try:
                for layer in self._layers:
                    layer.resize(size)
            except (OSError, torch.OutOfMemoryError):
                for layer in self._layers:
                    layer.resize(self.size)
                raise MoescopeError(f"memory ran out for a cache of {size}; it stays at {self.size}") from None
            self.size = size
            self._report_status()

    def remove(self) -> None:
        """Gives the model its weights back. On a CPU they stay mapped from their file."""
        with self._lock:
            self._removed = True
            self._undo.close()

    def _park(self) -> None:
        """Takes in the weights that have changed. It must precede any load of an expert, which would drop an edit."""
        if stale := [layer for layer in self._layers if layer.is_stale() and not layer.is_lent()]:
            mappings, scratch = file_mappings(), Scratch()
            for layer in stale:
                layer.park(mappings, scratch, self.size)
            trim_heap()

    def _begin_step(self) -> None:
        self.counters()  # This discards what a resize or a paused hook has left in them.
        if time.monotonic() - self._reported > REPORT_SECONDS:
            self._report_status()

    def _report_status(self) -> None:
        self._reported = time.monotonic()
        self._reports.cache = self.status()

    def _between_steps(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return original(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, layer: _LayerCache, original: Method, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if module is not layer.module or self._removed or in_transform():  # The first is a copy of the model.
                return original(module, *args, **kwargs)
            if layer.is_stale():
                if layer.is_lent():
                    return original(module, *args, **kwargs)
                self._park()
            ids = args[1] if len(args) > 1 else kwargs["top_k_index"]
            return layer.run(partial(original, module, *args, **kwargs), ids)


def _cacheable_weights(layer: Layer, experts: int | None = None) -> dict[str, nn.Parameter]:
    """Raises MoescopeError for weights that the cache cannot hold. `experts` is their number, once it has held them."""

    def refuse(cause: str, fix: str) -> MoescopeError:
        fix = fix if experts is None else "undo that change, or detach the model"
        return MoescopeError(f"cannot cache the experts of layer {layer.number}: {cause}; {fix}")

    weights = {name: weight for name, weight in layer.experts.named_parameters() if name in _WEIGHTS}
    stacked = len(weights) == 2 and all(weight.ndim == 3 and weight.is_contiguous() for weight in weights.values())
    if not layer.takes_ids:
        raise refuse("they are not told which of them were chosen", "leave cache_size unset")
    if not stacked or "down_proj" not in weights:
        raise refuse("their weights are not stacked in the usual way", "leave cache_size unset")
    if experts not in (None, len(weights["down_proj"])):
        raise refuse("their number has changed", "")
    plain = (nn.Parameter, ParkedParameter)
    if any(type(w) not in plain or not w.is_floating_point() or w.itemsize < 2 for w in weights.values()):
        raise refuse("they are quantised or sharded", "load the model without quantisation or a tp_plan")
    if any(weight.device.type not in ("cpu", "cuda") for weight in weights.values()):
        raise refuse("they are offloaded already, or on neither a CPU nor a CUDA GPU", "load them onto one")
    implementation = getattr(getattr(layer.experts, "config", None), "_experts_implementation", None)
    if implementation not in _IMPLEMENTATIONS:
        raise refuse(f"{implementation} needs all of them at once", 'use experts_implementation="grouped_mm"')
    return weights


def _whole_number(name: str, value: object, low: int, high: int, hint: str = "") -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not low <= value <= high:
        raise MoescopeError(f"{name} must be a whole number from {low} to {high}, not {value!r}{hint}")
    return value


def _size_from_environment(name: str) -> int | None:
    try:
        return int(text) if (text := os.environ.get(name)) else None
    except ValueError:
        raise MoescopeError(f"{name} must be a whole number of experts per layer, not {text!r}") from None
