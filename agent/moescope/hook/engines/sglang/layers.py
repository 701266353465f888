"""Finds the routed layers of a model that SGLang has loaded, the facts about it, and where its experts are."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from moescope.hook.engines.loading import weight_digests
from moescope.hook.engines.sglang import seams
from moescope.hook.engines.sglang.paging import is_paged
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

    @property
    def routes_in_kernel(self) -> bool:
        """Its TopK leaves the choice to the experts' kernel."""
        return self.config is not None and seams.output_format(self.router) != "STANDARD"

    @cached_property
    def shared_slots(self) -> int:
        """The router's columns after the routed ones, for fused shared experts."""
        return int(seams.SHARED_SLOTS.of(self.config or self.router)) if self.router else 0

    @cached_property
    def gap(self) -> int:
        """The ids that SGLang leaves after each GPU's routed slots, for fused shared experts."""
        return self.shared_slots if seams.call(seams.SHARED_PER_RANK, self.shared_slots) else 0

    def mark(self, row: int) -> None:
        """Tells the wrappers that this router is watched. Those of a draft model get no mark."""
        if self.config is not None:
            self.config.moescope_row = row
        elif self.router is not None and not self.router.enable_waterfill:  # Waterfill renumbers a hash's ids.
            self.router.moescope_row = row

    def without_gaps(self, ids: Tensor) -> Tensor:
        """The ids as SGLang's placement numbers the slots. Negative ones stay negative."""
        if not self.gap:
            return ids
        return ids - ids.div(self.experts._num_local_routed + self.gap, rounding_mode="trunc") * self.gap


def find_layers(model: nn.Module) -> list[SglangLayer]:
    """This stage's routed layers, ascending."""
    kinds = tuple(seam.target.value for seam in (seams.ROUTER, seams.HASH_ROUTER) if seam.exists)
    routers: dict[int, Any] = {module.layer_id: module for module in model.modules() if isinstance(module, kinds)}
    layers: dict[int, SglangLayer] = {}
    child: Any
    for block in model.modules():
        for child in block.children():
            if isinstance(child, seams.EXPERTS.target.value) and not seams.IS_DRAFT.of(child, False):
                gate = getattr(block, "gate", None) or getattr(block, "router", None)
                # A router need not know its layer's number.
                beside = next((other for other in block.children() if isinstance(other, kinds)), None)
                layer = SglangLayer(child.layer_id, child, routers.get(child.layer_id, beside), gate)
                layers.setdefault(layer.number, layer)  # A LoRA wrapper comes after the block that holds it.
    return [layers[number] for number in sorted(layers)]


def describe(runner: Any, layers: list[SglangLayer]) -> Model:
    """`runner` is the ModelRunner."""
    parallel, moe = seams.call(seams.PARALLEL), layers[0].experts
    experts = _logical_experts(moe)
    configs = [layer.config for layer in layers if layer.config]
    config = configs[0] if configs else None
    top_k = config.top_k - seams.SHARED_SLOTS.of(config) if config else int(moe.top_k - moe.num_fused_shared_experts)
    held = [layer.experts for layer in layers]
    routed = sum(experts * _expert_size(moe) for moe in held)
    shared = sum(moe.num_fused_shared_experts * _expert_size(moe) for moe in held)
    stage, stages = parallel.pp_rank, parallel.pp_size
    facts = Model(
        model_label(seams.call(seams.SERVING).served_model_name or runner.model_config.model_path),
        tuple(layer.number for layer in layers),
        experts,
        top_k,
        digests=("",) * len(layers),
        scoring=_scoring(config) if config else "softmax",
        corrected=any(map(_is_corrected, configs)),
        parameters=stated_parameters(runner.model, runner.model_config, held, stage, stages, routed, shared),
    )
    return with_digests(facts, runner, layers) if runner.startup_weight_load is None else facts


def with_digests(facts: Model, runner: Any, layers: list[SglangLayer]) -> Model:
    """Of the weights that the ModelRunner has now."""
    biases = {layer.number: layer.config and layer.config.correction_bias for layer in layers}
    weights = weight_digests(runner.model, runner.model_config, facts.experts, biases)
    return replace(facts, digests=read_digests(layers), weights=weights)


def read_digests(layers: list[SglangLayer]) -> tuple[str, ...]:
    return tuple(gate_digest(layer.gate) for layer in layers)


def ids_are_slots() -> bool:
    """SGLang may keep an expert under another number than its own."""
    moe = seams.call(seams.EXECUTION).moe
    return moe.ep_dispatch_algorithm is not None or moe.ep_num_redundant_experts > 0


def read_placement(model: Model) -> Placement | None:
    """From SGLang's copy on the host. None where one GPU, or every GPU, holds all experts under their own numbers."""
    devices, metadata = seams.call(seams.PARALLEL).moe_ep_size, seams.call(seams.LOCATIONS)
    if metadata is not None and (devices > 1 or ids_are_slots()):
        return Placement(metadata.physical_to_logical_map_cpu.numpy()[list(model.layers)], metadata.ep_size)
    return Placement.in_order(len(model.layers), model.experts, devices) if devices > 1 else None


def _logical_experts(moe: Any) -> int:
    if seams.LOCATIONS.exists and (metadata := seams.call(seams.LOCATIONS)):
        return int(metadata.num_logical_experts)
    paged = is_paged(moe.quant_method)  # Then the layer counts only its resident slots.
    return int(seams.PAGED_EXPERTS.of(moe.quant_method) if paged else moe._num_global_routed)


def _expert_size(moe: Any) -> int:
    matrices = 3 if moe.moe_runner_config.is_gated else 2
    return int(matrices * seams.HIDDEN_SIZE.of(moe) * moe.intermediate_size_per_partition * moe.moe_tp_size)


def _scoring(config: Any) -> str:
    if config.use_grouped_topk and config.correction_bias is not None:
        return "sigmoid"  # That router ignores `scoring_func`.
    return str(config.scoring_func) if config.scoring_func in LOG_SCORES else "softmax"


def _is_corrected(config: Any) -> bool:
    grouped = config.use_grouped_topk and config.num_expert_group > 1
    return grouped or config.correction_bias is not None or config.custom_routing_function is not None
