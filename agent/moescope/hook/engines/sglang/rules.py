"""The rule by which a layer's kernel chooses experts, worked out from what SGLang gives that kernel."""

from moescope.hook.engines.sglang import seams
from moescope.hook.engines.sglang.layers import SglangLayer
from moescope.hook.recording.recomputation import RoutingRule

# FlashInfer's routing methods, with "" for the kernel's default. Given neither a bias nor groups, each of them takes
# the k largest logits, and they differ only in the weights.
_BY_LOGITS = ("", "Default", "Renormalize", "RenormalizeNaive", "TopK", "Llama4", "Sigmoid", "SigmoidRenorm")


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
