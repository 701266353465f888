"""Finds the routed layers of a model that vLLM has loaded, and the facts about it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from statistics import mode
from typing import Any

import torch
from torch import nn

from moescope.hook.engines.loading import weight_digests
from moescope.hook.engines.sharded import gate_digest, stated_parameters
from moescope.hook.engines.vllm import seams
from moescope.hook.facts import model_label
from moescope.hook.recording.entropy import LOG_SCORES
from moescope.routing.model import Model


@dataclass(frozen=True)
class VllmLayer:
    number: int
    runner: Any = None  # vLLM's MoERunner
    gate: nn.Module | None = None
    source: Any = None  # in place of a runner: a module that hands its ids to a `capture_fn`, if it has one

    @property
    def has_router(self) -> bool:
        return self.runner is not None and hasattr(self.runner.router, seams.ROUTE.target.name)


def find_layers(model: nn.Module, config: Any) -> list[VllmLayer]:
    """This stage's routed layers, ascending. A draft model is another module, so its layers are not among them.

    Where vLLM's config says MoE and no layer is recognised, every layer is listed, with nothing to watch it by.
    """
    layers: dict[int, VllmLayer] = {}
    for path, block in model.named_modules():
        for name, child in block.named_children():
            number = re.search(r"\.(\d+)\.", f"{path}.{name}")
            if number and "routed_experts" in child._modules:
                # A LoRA wrapper stands between the runner and the block that holds its gate.
                siblings = (model.get_submodule(path.rpartition(".")[0]) if name == "base_layer" else block)._modules
                gates = (child._modules.get("gate"), siblings.get("gate"), siblings.get("router"))
                layers[int(number[1])] = VllmLayer(int(number[1]), child, next(filter(None, gates), None))
            elif hasattr(child, "capture_fn") and hasattr(child, "layer_id"):
                layers.setdefault(child.layer_id, VllmLayer(child.layer_id, source=child))
    if runners := [layer.runner for layer in layers.values() if layer.runner]:
        # Step records have one shape. A layer of another stays in the list, so that coverage shows it.
        shape = mode(map(_shape, runners))
        layers |= {n: VllmLayer(n) for n, layer in layers.items() if layer.runner and _shape(layer.runner) != shape}
    elif not layers and config.model_config.is_moe and config.parallel_config.pipeline_parallel_size == 1:
        layers = {number: VllmLayer(number) for number in range(config.model_config.get_total_num_hidden_layers())}
    return [layers[number] for number in sorted(layers)]


def describe(model: nn.Module, config: Any, layers: list[VllmLayer], stage: int, stages: int) -> Model:
    """`config` is vLLM's ModelConfig. `model` is the given one of the pipeline's stages."""
    name, numbers = model_label(config.served_model_name), tuple(layer.number for layer in layers)
    runners = [layer.runner for layer in layers if layer.runner]
    if not runners:
        return Model(name, numbers, config.get_num_experts(), config.get_num_experts_per_tok())
    held = [runner.routed_experts for runner in runners]
    routed = sum(_routed_parameters(runner.moe_config) for runner in runners)
    parameters = stated_parameters(model, config, held, stage, stages, routed)
    facts = Model(
        name,
        numbers,
        *_shape(runners[0]),
        scoring=held[0].scoring_func if held[0].scoring_func in LOG_SCORES else "softmax",
        corrected=any(
            experts.e_score_correction_bias is not None
            or (experts.use_grouped_topk and experts.num_expert_group > 1)
            or experts.custom_routing_function is not None  # What such a function does is not known.
            for experts in held
        ),
        parameters=parameters if len(runners) == len(layers) else None,
    )
    return with_digests(facts, model, config, layers)


def with_digests(facts: Model, model: nn.Module, config: Any, layers: list[VllmLayer]) -> Model:
    """Of the weights that the model has now. `config` is vLLM's ModelConfig."""
    biases = {each.number: each.runner and each.runner.routed_experts.e_score_correction_bias for each in layers}
    weights = weight_digests(model, config, facts.experts, biases)
    return replace(facts, digests=tuple(gate_digest(layer.gate) for layer in layers), weights=weights)


def has_standard_router(runner: Any) -> bool:
    """Whether it goes by one logit for each routed expert, and by nothing else that a sample would lack."""
    router = runner.router
    custom = getattr(router, "custom_routing_function", None)
    return (
        type(router).__module__.startswith(f"{seams.MOE}.router.")
        and type(router).__name__ not in ("ZeroExpertRouter", "RoutingSimulatorRouter")
        and not getattr(router, "has_shared_expert_gate", False)
        and ".transformers." not in getattr(getattr(custom, "func", custom), "__module__", "")
    )


def is_opaque(layer: VllmLayer) -> bool:
    """Whether torch.compile sees the layer as one operator, as on a GPU, so that no tap is part of a compiled graph.

    A model with a runner or a router of its own may also route outside that operator.
    """
    return (
        isinstance(getattr(layer.runner, "_forward_entry", None), torch._ops.OpOverloadPacket)
        and type(layer.runner).__module__.startswith(seams.MOE)
        and has_standard_router(layer.runner)
    )


def _shape(runner: Any) -> tuple[int, int]:
    return runner.moe_config.num_logical_experts, runner.moe_config.experts_per_token


def _routed_parameters(moe: Any) -> int:
    width = moe.intermediate_size_per_partition_unpadded * moe.tp_size
    return int(moe.num_logical_experts * moe.hidden_dim_unpadded * width * (3 if moe.is_act_and_mul else 2))
