"""`moescope.attach`."""

from __future__ import annotations

import gc
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from torch import nn

from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from moescope.hook.cache.experts import ExpertCache
from moescope.hook.engines.deepspeed.gates import GateStack, find_gates
from moescope.hook.engines.deepspeed.hook import DeepSpeedHook
from moescope.hook.engines.transformers.hook import TransformersHook
from moescope.hook.engines.transformers.layers import RoutedStack, find_layers
from moescope.hook.engines.transformers.steering import TransformersSteering

# By the id of the watched stack. The model's wrappers keep a handle alive, and nothing here keeps the model alive.
_HANDLES: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()


class Handle:
    """The hook on one model."""

    def __init__(
        self, watch: TransformersHook | DeepSpeedHook, remove: Callable[[], None], cache: ExpertCache | None = None
    ) -> None:
        self.hook = watch
        self.cache = cache
        self.asked_for = True
        self._remove = remove
        vars(watch)["handle"] = self
        weakref.finalize(watch, watch.recorder.abandon).atexit = False

    def flush(self) -> None:
        """Publishes every step so far, now."""
        self.hook.recorder.flush()

    def detach(self) -> None:
        """Publishes what is left and restores the model."""
        if _HANDLES.get(id(self.hook.found.stack)) is self:
            del _HANDLES[id(self.hook.found.stack)]
            self._remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


def attach(
    model: nn.Module,
    dir: str | os.PathLike[str] | None = None,
    *,
    cache_size: int | None = None,
    cache_max: int | None = None,
) -> Handle:
    """Counts the model's routing into the exchange folder `dir`: by default MOESCOPE_DIR, else the user's own.

    With `cache_size`, only that many experts of each layer stay resident, and it may grow to `cache_max`.
    Attaching again gives the same handle. Raises MoescopeError, a ValueError, for a dense or unsupported model.
    """
    if not isinstance(model, nn.Module):
        raise MoescopeError(
            f"attach needs a torch module, not a {type(model).__name__}; for a pipeline, pass its .model"
        )
    model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    folder = Folder.at(dir)
    found = find_gates(model) or find_layers(model)
    handle = _HANDLES.get(id(found.stack))
    if handle and not handle.asked_for and (handle.hook.recorder.folder != folder or cache_size is not None):
        handle.detach()  # The program's own wishes come before those of `moescope run`.
        handle = None
    if handle is None:
        handle = _HANDLES[id(found.stack)] = _hook(model, found, folder, cache_size, cache_max)
    elif handle.hook.recorder.folder != folder:
        raise MoescopeError(f"the model already publishes to {handle.hook.recorder.folder.root}; detach it first")
    elif cache_size is not None and cache_size != (handle.cache and handle.cache.initial):
        raise MoescopeError("the model is already attached without a cache of that size; detach it first")
    return handle


def attach_unasked(model: nn.Module) -> None:
    """For `moescope run`. A model that the program has attached itself stays as it is."""
    if not any(id(part) in _HANDLES for part in model.modules()):
        attach(model).asked_for = False


def free_dropped_models() -> None:
    """A watched model refers to itself, so `del` leaves its weights to the garbage collector."""
    if _HANDLES:
        gc.collect()


def _hook(
    model: nn.Module, found: RoutedStack | GateStack, folder: Folder, cache_size: int | None, cache_max: int | None
) -> Handle:
    if isinstance(found, GateStack):
        if cache_size is not None:
            raise MoescopeError("the expert cache is for transformers models, not DeepSpeed's layers")
        gates = DeepSpeedHook(found, folder)
        return Handle(gates, gates.remove)
    with ExitStack() as undo:  # A part that fails takes the earlier ones with it.
        if cache := ExpertCache.asked(found, cache_size, cache_max):
            undo.callback(cache.remove)
        steering = TransformersSteering(found)
        undo.callback(steering.remove)
        watch = TransformersHook(model, found, folder)
        undo.callback(watch.remove)
        if cache:
            cache.publish_through(watch)
        steering.follow_schedule(
            watch, {"cache_size": lambda size: cache.resize(size or cache.initial)} if cache else {}
        )
        return Handle(watch, undo.pop_all().close, cache)
