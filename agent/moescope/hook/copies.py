"""Keeps the hook out of a watched model's copies, whether `copy`, a pickler or nn.DataParallel makes them."""

from __future__ import annotations

from contextlib import ExitStack
from types import MethodType
from typing import Any

from torch import nn

from moescope.hook.override import Method, intercept, is_override, without_overrides


def keep_out_of_copies(model: nn.Module, undo: ExitStack) -> None:
    """Call it once every method has been overridden."""
    for module in model.modules():
        if any(map(is_override, vars(module).values())):
            intercept(module, "__getstate__", _plain_state, undo)
            intercept(module, "_replicate_for_data_parallel", _rebind_methods, undo)


def _plain_state(original: Method, module: nn.Module) -> Any:
    state = original(module)
    return without_overrides(state) if isinstance(state, dict) else state


def _rebind_methods(original: Method, module: nn.Module) -> nn.Module:
    """nn.DataParallel copies a module's attributes as they are, which would make each replica run the original."""
    replica: nn.Module = original(module)
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            vars(replica)[name] = MethodType(value.__func__, replica)
    return replica
