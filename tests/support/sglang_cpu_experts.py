"""An SGLang plugin for the tests, with what its plain CPU path lacks for expert and data parallelism."""

import torch


def install():
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1
    torch.cpu.empty_cache = lambda: None  # The balancer calls it.
    HookRegistry.register("sglang.srt.layers.moe.fused_moe_native.moe_forward_native", local_experts, HookType.REPLACE)
    # That collective needs NCCL. Without it, SGLang reduces the whole batch and then takes each group's rows.
    HookRegistry.register("sglang.srt.layers.moe.utils.should_use_dp_reduce_scatterv", lambda: False, HookType.REPLACE)


def local_experts(layer, x, topk_output, moe_runner_config):
    """SGLang's own rejects the id -1, which stands for another rank's expert."""
    output = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
        gate, up = (x @ gate_up.T).chunk(2, -1)
        weight = (topk_output.topk_weights * (topk_output.topk_ids == expert)).sum(-1, keepdim=True)
        output += weight * ((torch.nn.functional.silu(gate) * up) @ down.T)
    return output
