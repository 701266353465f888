"""Gives a rank a new checkpoint when `load_state_dict` has replaced its routers' weights.

An edit in place changes no digest: it is a fault of the same checkpoint.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from moescope.hook.engines.transformers.hook import TransformersHook
from moescope.hook.engines.transformers.layers import router_matrices
from moescope.hook.facts import router_digest
from moescope.hook.override import Method, intercept


def follow_reloads(hook: TransformersHook, undo: ExitStack) -> None:
    """The digests are taken while loading. They apply from the next step, so a load in parts is one change."""
    recorder, digests = hook.recorder, list(hook.stack.model.digests)

    def relabel() -> None:
        hook.before_step = [callback for callback in hook.before_step if callback is not relabel]
        recorder.relabel(replace(recorder.identity.model, digests=tuple(digests)))

    def reloaded(row: int, router: nn.Module) -> None:
        with recorder.optional("fingerprint"):
            digests[row] = router_digest(router_matrices(router))
            if relabel not in hook.before_step:
                recorder.flush()  # The steps so far are the old checkpoint's.
                hook.before_step = [*hook.before_step, relabel]

    for row, layer in enumerate(hook.stack.layers):
        if layer.router is not None:
            for part in layer.router.modules():
                intercept(part, "_load_from_state_dict", partial(_load, partial(reloaded, row, layer.router)), undo)


def _load(
    reloaded: Callable[[], None],
    original: Method,
    part: nn.Module,
    state_dict: Mapping[str, Any],
    prefix: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """A load comes here for each part of a router, whether it began at the model, above it or below it."""
    original(part, state_dict, prefix, *args, **kwargs)
    if any(prefix + name in state_dict and weight.ndim == 2 for name, weight in part.named_parameters(recurse=False)):
        reloaded()
