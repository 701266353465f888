"""`moescope.attach`."""

from __future__ import annotations

import gc
import os
import weakref
from contextlib import ExitStack
from typing import Self

from torch import nn

from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from moescope.hook.cache.experts import ExpertCache
from moescope.hook.copies import keep_out_of_copies
from moescope.hook.engines.deepspeed.gates import GateStack, find_gates
from moescope.hook.engines.deepspeed.hook import DeepSpeedHook
from moescope.hook.engines.transformers.hook import TransformersHook
from moescope.hook.engines.transformers.layers import RoutedStack, find_layers
from moescope.hook.engines.transformers.reloading import follow_reloads
from moescope.hook.engines.transformers.steering import TransformersSteering
from moescope.hook.gpu_reader import start_gpu_reader

# By the id of the watched stack. The model's wrappers keep a handle alive, and nothing here keeps the model alive.
_HANDLES: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()


class Handle:
    """The hook on one model."""

    def __init__(self, hook: TransformersHook | DeepSpeedHook, undo: ExitStack, cache: ExpertCache | None) -> None:
        self.hook = hook
        self.cache = cache
        self.explicit = True  # False if `moescope run` attached it, rather than the program
        self._undo = undo
        vars(hook)["handle"] = self
        weakref.finalize(hook, hook.recorder.abandon).atexit = False

    def flush(self) -> None:
        """Publishes every step so far, now."""
        self.hook.recorder.flush()

    def detach(self) -> None:
        """Publishes what is left and restores the model."""
        if _HANDLES.get(id(self.hook.stack.module)) is self:
            del _HANDLES[id(self.hook.stack.module)]
            self._undo.close()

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
    stack = find_gates(model) or find_layers(model)
    start_gpu_reader(folder)
    handle = _HANDLES.get(id(stack.module))
    if handle and not handle.explicit and (handle.hook.recorder.folder != folder or cache_size is not None):
        handle.detach()  # The program's own arguments take precedence over those of `moescope run`.
        handle = None
    if handle is None:
        handle = _HANDLES[id(stack.module)] = _install(model, stack, folder, cache_size, cache_max)
    elif handle.hook.recorder.folder != folder:
        raise MoescopeError(f"the model already publishes to {handle.hook.recorder.folder.root}; detach it first")
    elif cache_size is not None and cache_size != (handle.cache and handle.cache.initial):
        raise MoescopeError("the model is already attached without a cache of that size; detach it first")
    return handle


def attach_automatically(model: nn.Module) -> None:
    """For `moescope run`. A model that the program has attached itself stays as it is."""
    if not any(id(part) in _HANDLES for part in model.modules()):
        attach(model).explicit = False


def free_dropped_models() -> None:
    """A watched model refers to itself, so `del` leaves its weights to the garbage collector."""
    if _HANDLES:
        gc.collect()


def _install(
    model: nn.Module, stack: RoutedStack | GateStack, folder: Folder, cache_size: int | None, cache_max: int | None
) -> Handle:
    with ExitStack() as undo:  # A part that fails takes the earlier ones with it.
        if isinstance(stack, GateStack):
            if cache_size is not None:
                raise MoescopeError("the expert cache is for transformers models, not DeepSpeed's layers")
            gates = DeepSpeedHook(stack, folder, undo)
            keep_out_of_copies(model, undo)
            return Handle(gates, undo.pop_all(), None)
        if cache := ExpertCache.if_configured(stack, cache_size, cache_max):
            undo.callback(cache.remove)
        steering = TransformersSteering(stack)
        undo.callback(steering.remove)
        hook = TransformersHook(model, stack, folder, undo)
        follow_reloads(hook, undo)
        if cache:
            cache.publish_through(hook)
        steering.follow_schedule(
            hook, {"cache_size": lambda size: cache.resize(size or cache.initial)} if cache else {}
        )
        keep_out_of_copies(model, undo)
        return Handle(hook, undo.pop_all(), cache)
