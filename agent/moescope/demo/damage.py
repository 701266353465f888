"""Puts the demo's faults into a real model's weights, and takes them out again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from moescope.demo.fault import Kind, broken_expert, collapsed_rows
from moescope.hook.engines.transformers.layers import RoutedStack


@contextmanager
def damaged(stack: RoutedStack, kind: Kind | None) -> Iterator[None]:
    weights = _weights(stack, kind)
    saved = [weight.clone() for weight in weights]
    for weight in weights:
        weight.zero_()
    try:
        yield
    finally:
        for weight, values in zip(weights, saved, strict=True):
            weight.copy_(values)


def _weights(stack: RoutedStack, kind: Kind | None) -> list[torch.Tensor]:
    if kind == "collapse":  # A router without weights scores every token alike.
        routers = [layer.router for layer in stack.layers[collapsed_rows(stack.model)] if layer.router]
        return [weight.data for router in routers for weight in router.parameters()]
    if kind == "expert":
        row, expert = broken_expert(stack.model)
        experts = stack.layers[row].experts
        if own := dict(experts.named_children()).get(str(expert)):
            return [weight.data for weight in own.parameters()]
        return [stacked.data[expert] for stacked in experts.parameters() if len(stacked) == stack.model.experts]
    return []
