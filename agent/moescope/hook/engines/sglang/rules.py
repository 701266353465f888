"""What a layer may choose, and the rule by which its kernel chooses, worked out from what SGLang gives that kernel."""

from typing import Any

from moescope.hook.engines.sglang import seams
from moescope.hook.engines.sglang.layers import SglangLayer
from moescope.hook.recording.recomputation import RoutingRule
from moescope.routing.audit import RouteLimits

# FlashInfer's routing methods, with "" for the kernel's default. Given neither a bias nor groups, each of them takes
# the k largest logits, and they differ only in the weights.
_BY_LOGITS = ("", "Default", "Renormalize", "RenormalizeNaive", "TopK", "Llama4", "Sigmoid", "SigmoidRenorm")


def route_limits(layer: SglangLayer, model_config: Any) -> RouteLimits | None:
    """None for a layer that looks its choice up by the token's id."""
    if (config := layer.config) is None:
        return None
    null_experts = bool(getattr(model_config.hf_text_config, "zero_expert_num", 0))
    if config.use_grouped_topk and config.num_expert_group and config.topk_group:
        return RouteLimits(config.num_expert_group, config.topk_group, null_experts)
    return RouteLimits(null_experts=null_experts)


def routing_rule(layer: SglangLayer) -> RoutingRule | None:
    """For a layer that routes in its kernel. None where its rule is not known."""
    config, output_format = layer.config, seams.output_format(layer.router)
    if layer.shared_slots:  # The kernel is told a k that includes them.
        return None
    if output_format == "TRITON_KERNEL":  # It is given only the logits and k.
        return RoutingRule()
    if output_format != "BYPASSED":
        return None
    method = _method(layer)
    groups, chosen = config.num_expert_group or 1, config.topk_group or 1
    if config.correction_bias is None:  # No kernel is given the model's own routing function, such as Llama 4's.
        return RoutingRule() if chosen >= groups and method in (*_BY_LOGITS, "DeepSeekV3") else None
    # Whatever the config says, this method scores with a sigmoid.
    return RoutingRule("sigmoid", config.correction_bias, groups, chosen) if method == "DeepSeekV3" else None


def _method(layer: SglangLayer) -> str:
    if seams.backend(layer.config) == "flashinfer_mxfp4":  # Its kernels ignore the layer's method.
        method = seams.MXFP4_METHOD.of(layer.experts.quant_method, None)
    else:
        method = layer.experts.routing_method_type
    return "" if method is None else str(method.name)
