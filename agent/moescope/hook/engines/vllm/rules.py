"""What a layer may choose, and the rule by which a monolithic kernel chooses, read from what vLLM hands to it."""

from __future__ import annotations

from typing import Any

from moescope.hook.engines.vllm.layers import VllmLayer, has_standard_router
from moescope.hook.recording.recomputation import RoutingRule
from moescope.routing.audit import RouteLimits

# Names in vLLM's RoutingMethodType. These take the k largest logits, and differ only in the weights that they give.
_LARGEST = ("Default", "Renormalize", "RenormalizeNaive", "TopK", "Llama4", "Sigmoid", "SigmoidRenorm")
# These add a correction to a score. Only the first has groups.
_SCORING = {"DeepSeekV3": "sigmoid", "MiniMax2": "sigmoid", "DeepseekV4": "sqrtsoftplus"}


def limits_of(layer: VllmLayer) -> RouteLimits | None:
    """None for a layer that looks its choice up by the token's id."""
    if not layer.has_router:
        return RouteLimits(null_experts=True)  # Nothing is known about its ids but that they differ.
    router = layer.runner.router
    if getattr(router, "_hash_indices_table", None) is not None:
        return None
    # Only a router that heeds groups has these, but for the CPU's, which serves every kind of layer.
    groups, chosen = getattr(router, "num_expert_group", None), getattr(router, "topk_group", None)
    if groups and chosen and getattr(router, "use_grouped_topk", True) and has_standard_router(layer.runner):
        return RouteLimits(groups, chosen) if groups < layer.runner.moe_config.num_logical_experts else RouteLimits()
    return RouteLimits(null_experts=hasattr(router, "zero_expert_type"))


def rule_of(runner: Any) -> RoutingRule | None:
    """For a MoERunner. None unless the rule is certain."""
    router, experts, method = runner.router, runner.routed_experts, runner.moe_config.routing_method.name
    # DeepSeek-V4 routes some layers by the token's id, and gives the tokens of an image another correction.
    by_token = any(getattr(router, name, None) is not None for name in ("_hash_indices_table", "bias_vl"))
    if by_token or not has_standard_router(runner):
        return None
    correction, groups = experts.e_score_correction_bias, experts.num_expert_group or 1
    if groups > 1:  # Under any other method, some kernels heed the groups and others do not.
        size, rest = divmod(runner.moe_config.num_logical_experts, groups)
        known = method == "DeepSeekV3" and correction is not None and size > 1 and not rest
        return RoutingRule("sigmoid", correction, groups, experts.topk_group) if known else None
    if method in _SCORING:
        return RoutingRule(_SCORING[method], correction)
    return RoutingRule() if method in _LARGEST and correction is None else None
