"""Finds the routed layers of a model that SGLang has loaded, the facts about it, and where its experts are."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.hash_topk import HashTopK
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.moe.utils import has_per_rank_fused_shared_slots
from sglang.srt.runtime_context import get_exec, get_parallel, get_serving
from torch import Tensor, nn

from moescope.hook.engines.sharded import gate_digest, stated_parameters
from moescope.hook.facts import model_label
from moescope.hook.recording.entropy import LOG_SCORES
from moescope.routing.model import Model
from moescope.routing.placement import Placement


@dataclass(frozen=True)
class SglangLayer:
    number: int
    experts: Any  # FusedMoE
    router: Any  # TopK or HashTopK; None where the model routes by itself
    gate: nn.Module | None

    @property
    def config(self) -> Any:
        """The TopKConfig, which a layer that routes by a hash of the token lacks."""
        return getattr(self.router, "topk_config", None)

    @cached_property
    def gap(self) -> int:
        """The ids that SGLang leaves after each GPU's routed slots, for fused shared experts."""
        shared = (self.config or self.router).num_shared_topk_slots if self.router else 0
        return int(shared) if has_per_rank_fused_shared_slots(shared) else 0

    def without_gaps(self, ids: Tensor) -> Tensor:
        """The ids as SGLang's placement numbers the slots. Negative ones stay negative."""
        if not self.gap:
            return ids
        return ids - ids.div(self.experts._num_local_routed + self.gap, rounding_mode="trunc") * self.gap


def find_layers(model: nn.Module) -> list[SglangLayer]:
    """This stage's routed layers, ascending."""
    routers = {module.layer_id: module for module in model.modules() if isinstance(module, (TopK, HashTopK))}
    layers: dict[int, SglangLayer] = {}
    child: Any
    for block in model.modules():
        for child in block.children():
            if isinstance(child, FusedMoE) and not child.is_draft:
                gate = getattr(block, "gate", None) or getattr(block, "router", None)
                layer = SglangLayer(child.layer_id, child, routers.get(child.layer_id), gate)
                layers.setdefault(layer.number, layer)  # A LoRA wrapper comes after the block that holds it.
    return [layers[number] for number in sorted(layers)]


def describe(runner: Any, layers: list[SglangLayer]) -> Model:
    """`runner` is the ModelRunner."""
    parallel, metadata = get_parallel(), get_global_expert_location_metadata()
    experts = metadata.num_logical_experts if metadata else layers[0].experts._num_global_routed
    configs = [layer.config for layer in layers if layer.config]
    config = configs[0] if configs else None
    moe = layers[0].experts
    top_k = config.top_k - config.num_shared_topk_slots if config else int(moe.top_k - moe.num_fused_shared_experts)
    loaded = getattr(runner, "startup_weight_load", None) is None
    held = [layer.experts for layer in layers]
    routed = sum(experts * _expert_size(moe) for moe in held)
    shared = sum(moe.num_fused_shared_experts * _expert_size(moe) for moe in held)
    stage, stages = parallel.pp_rank, parallel.pp_size
    return Model(
        model_label(get_serving().served_model_name or runner.model_config.model_path),
        tuple(layer.number for layer in layers),
        experts,
        top_k,
        digests=tuple(gate_digest(layer.gate) if loaded else "" for layer in layers),
        scoring=_scoring(config) if config else "softmax",
        corrected=any(map(_is_corrected, configs)),
        parameters=stated_parameters(runner.model, runner.model_config, held, stage, stages, routed, shared),
    )


def read_placement(model: Model) -> Placement | None:
    """From SGLang's copy on the host. None where one GPU, or every GPU, holds all experts under their own numbers."""
    devices, metadata = get_parallel().moe_ep_size, get_global_expert_location_metadata()
    if metadata is not None and (devices > 1 or get_exec().moe.ep_dispatch_algorithm is not None):
        return Placement(metadata.physical_to_logical_map_cpu.numpy()[list(model.layers)], metadata.ep_size)
    return Placement.in_order(len(model.layers), model.experts, devices) if devices > 1 else None


def _expert_size(moe: Any) -> int:
    matrices = 3 if moe.moe_runner_config.is_gated else 2
    return int(matrices * moe.hidden_size_unpadded * moe.intermediate_size_per_partition * moe.moe_tp_size)


def _scoring(config: Any) -> str:
    if config.use_grouped_topk and config.correction_bias is not None:
        return "sigmoid"  # That router ignores `scoring_func`.
    return str(config.scoring_func) if config.scoring_func in LOG_SCORES else "softmax"


def _is_corrected(config: Any) -> bool:
    grouped = config.use_grouped_topk and config.num_expert_group > 1
    return grouped or config.correction_bias is not None or config.custom_routing_function is not None
