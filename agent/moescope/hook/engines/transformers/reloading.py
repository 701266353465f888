"""Gives a rank a new checkpoint when `load_state_dict` has replaced routers, experts or a correction bias.

An edit in place changes no digest: it is a fault of the same checkpoint.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from moescope.hook.engines.transformers.hook import TransformersHook
from moescope.hook.engines.transformers.weights import LayerWeights
from moescope.hook.override import Method, intercept


def follow_reloads(hook: TransformersHook, undo: ExitStack) -> None:
    """The digests are taken while loading. They apply from the next step, so a load in parts is one change."""
    recorder, layers = hook.recorder, [layer.weights for layer in hook.stack.layers]

    def relabel() -> None:
        hook.before_step = [callback for callback in hook.before_step if callback is not relabel]
        model = recorder.identity.model
        weights = tuple(layer.digest(model.experts) for layer in layers)
        recorder.relabel(replace(model, digests=tuple(layer.router for layer in layers), weights=weights))

    def load(
        layer: LayerWeights,
        original: Method,
        part: nn.Module,
        state_dict: Mapping[str, Any],
        prefix: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """A load comes here for each part of a layer, whether it began at the model, above it or below it."""
        original(part, state_dict, prefix, *args, **kwargs)
        with recorder.optional("fingerprint"):
            if layer.read(part, lambda name: prefix + name in state_dict) and relabel not in hook.before_step:
                recorder.flush()  # The steps so far are the old checkpoint's.
                hook.before_step = [*hook.before_step, relabel]

    for layer in layers:
        for part in layer.parts:
            intercept(part, "_load_from_state_dict", partial(load, layer), undo)
