"""`moescope.attach`."""

from __future__ import annotations

import os
import weakref
from typing import Self

from torch import nn

from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from moescope.hook.engines.transformers import Watch
from moescope.hook.engines.transformers_layers import find_layers

# By the id of the watched stack. The model's wrappers keep a handle alive, and nothing here keeps the model alive.
_HANDLES: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()


class Handle:
    """The hook on one model."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        vars(watch)["handle"] = self
        weakref.finalize(watch, watch.recorder.close).atexit = False

    def flush(self) -> None:
        """Publishes every step so far, now."""
        self.watch.recorder.flush()

    def detach(self) -> None:
        """Publishes what is left and restores the model."""
        if _HANDLES.get(id(self.watch.found.stack)) is self:
            del _HANDLES[id(self.watch.found.stack)]
            self.watch.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


def attach(model: nn.Module, dir: str | os.PathLike[str] | None = None) -> Handle:
    """Counts the model's routing into the exchange folder `dir`: by default MOESCOPE_DIR, else the user's own.

    Attaching again gives the same handle. Raises MoescopeError, a ValueError, for a dense or unsupported model.
    """
    if not isinstance(model, nn.Module):
        raise MoescopeError(
            f"attach needs a torch module, not a {type(model).__name__}; for a pipeline, pass its .model"
        )
    model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    folder = Folder.at(dir)
    found = find_layers(model)
    handle = _HANDLES.get(id(found.stack))
    if handle is None:
        handle = _HANDLES[id(found.stack)] = Handle(Watch(model, found, folder))
    elif handle.watch.recorder.folder != folder:
        raise MoescopeError(f"the model already publishes to {handle.watch.recorder.folder.root}; detach it first")
    return handle
