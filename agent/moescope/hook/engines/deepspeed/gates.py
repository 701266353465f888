"""Finds DeepSpeed's gates in a model, and the facts about it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mode
from types import ModuleType
from typing import Any

import torch
from torch import distributed, nn

from moescope.hook.facts import model_label, router_digest
from moescope.hook.override import call_after
from moescope.routing.model import Model, Parameters

MODULE = "deepspeed.moe.sharded_moe"


@dataclass(frozen=True)
class GateStack:
    module: nn.Module  # whose forward pass is a step
    gates: list[Any]  # TopKGate, by layer
    model: Model
    devices: int  # that each layer's experts are spread over
    copy: int  # this rank among the tensor-parallel ones, which all route the same tokens
    copies: int


def find_gates(model: nn.Module) -> GateStack | None:
    """None for a model without any. An engine from `deepspeed.initialize` or `init_inference` stands for its module."""
    if (moe := sys.modules.get(MODULE)) is None:
        return None
    copy, copies = _tensor_parallel(model)
    stack = model._modules.get("module") if type(model).__module__.startswith("deepspeed.") else None
    stack = stack if stack is not None else model
    named = {path: module for path, module in stack.named_modules() if isinstance(module, moe.TopKGate)}
    if not named:
        return None
    numbers = [next((int(part) for part in path.split(".") if part.isdecimal()), 0) for path in named]
    if numbers != sorted(set(numbers)):  # As with an encoder and a decoder.
        numbers = list(range(len(named)))
    gates = list(named.values())
    layers = [module for module in stack.modules() if isinstance(module, moe.MOELayer)]
    name = getattr(stack, "name_or_path", "") or type(stack).__name__
    facts = Model(
        model_label(name),
        tuple(numbers),
        *mode(map(gate_shape, gates)),
        digests=tuple(router_digest([gate.wg.weight]) if gate.wg.weight.numel() else "" for gate in gates),
        parameters=_parameters(stack, layers) if layers and copies == 1 else None,
    )
    return GateStack(stack, gates, facts, mode([layer.ep_size for layer in layers] or [1]), copy, copies)


def attach_when_called(moe: ModuleType, attach: Callable[[nn.Module], object]) -> None:
    """Hands `attach` the outermost module around new gates, when that is first called.

    A gate does not know its model, so torch's `Module.__call__` is wrapped for as long as some gate awaits its call.
    """
    waiting: weakref.WeakSet[nn.Module] = weakref.WeakSet()
    looked_at: weakref.WeakSet[nn.Module] = weakref.WeakSet()
    call = nn.Module.__call__

    def created(gate: nn.Module, *_: Any, **__: Any) -> None:
        waiting.add(gate)
        looked_at.clear()
        nn.Module.__call__ = __call__  # type: ignore[method-assign]

    def __call__(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and module not in looked_at:
            looked_at.add(module)
            if gates := {part for part in module.modules() if part in waiting}:
                waiting.difference_update(gates)
                attach(module)
            if not waiting and nn.Module.__call__ is __call__:
                nn.Module.__call__ = call  # type: ignore[method-assign]
        return call(module, *args, **kwargs)

    call_after(moe.TopKGate, "__init__", created)


def gate_shape(gate: Any) -> tuple[int, int]:
    return gate.wg.out_features, gate.k


def _tensor_parallel(model: nn.Module) -> tuple[int, int]:
    """This rank and their number: by an inference engine's group, or else by the training library's."""
    if (group := vars(model).get("mp_group")) is not None:
        return distributed.get_rank(group), distributed.get_world_size(group)
    mpu, compatible = sys.modules["deepspeed.utils.groups"].mpu, sys.modules["deepspeed.utils.bwc"]
    return compatible.bwc_tensor_model_parallel_rank(mpu), compatible.bwc_tensor_model_parallel_world_size(mpu)


def _parameters(stack: nn.Module, layers: list[Any]) -> Parameters:
    def size(weights: Any) -> int:
        return sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights)  # ZeRO-3 keeps only a part.

    local = [size(layer.experts.parameters()) for layer in layers]
    routed = sum(own * layer.ep_size for own, layer in zip(local, layers, strict=True))
    multiplied = {module.weight for module in stack.modules() if isinstance(module, nn.Linear)}
    tables = {module.weight for module in stack.modules() if isinstance(module, nn.Embedding)}
    return Parameters(size(stack.parameters()) - sum(local) + routed, routed, size(tables - multiplied))
