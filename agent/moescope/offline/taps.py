"""Hands over what each routed layer does, for the commands that run a model themselves."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from moescope.hook.engines.transformers.layers import Layer, RoutedStack

Keep = Callable[[int, Tensor], None]  # gets the layer's row, and a tensor with one row for each token


@contextmanager
def tapped(stack: RoutedStack, ids: Keep, logits: Keep, outputs: Keep | None = None) -> Iterator[None]:
    """Only this thread's passes are handed over. `outputs` are the experts', in layers that call them with ids."""
    thread = threading.get_ident()

    def from_router(row: int, layer: Layer, _: nn.Module, args: Any, results: Any) -> None:
        if threading.get_ident() == thread and layer.probe:
            logits(row, results[layer.probe.position].flatten(end_dim=-2))
            if not layer.takes_ids:
                ids(row, layer.probe.chosen_ids(results).flatten(end_dim=-2))

    def from_call(row: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == thread:
            ids(row, (args[1] if len(args) > 1 else kwargs["top_k_index"]).flatten(end_dim=-2).clone())

    def from_experts(row: int, _: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == thread and outputs and isinstance(result, Tensor):
            outputs(row, result.flatten(end_dim=-2))

    with ExitStack() as hooks:
        for row, layer in enumerate(stack.layers):
            if layer.visible and layer.router:
                hooks.enter_context(layer.router.register_forward_hook(partial(from_router, row, layer)))
            if layer.takes_ids:
                hooks.enter_context(layer.experts.register_forward_pre_hook(partial(from_call, row), with_kwargs=True))
                hooks.enter_context(layer.experts.register_forward_hook(partial(from_experts, row)))
        yield
