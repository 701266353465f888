"""Faults inside a live vLLM or SGLang. Each is on while a file of its name is in the folder ENGINE_FAULTS."""

import os
import time
from pathlib import Path

import torch


def is_on(name):
    return Path(os.environ["ENGINE_FAULTS"], name).exists()


def spoil_ids(ids):
    """After a router's kernel, in every layer."""
    while is_on("hang") and torch.distributed.get_rank() == 1:
        time.sleep(0.05)
    if is_on("repeat"):
        ids[:, 1] = ids[:, 0]
    if is_on("shift"):
        ids ^= 4  # Distinct experts of one group of four stay so.


def slow_down():
    """After the experts' kernel, in every layer."""
    if is_on("slow") and torch.distributed.get_rank() == 1:
        time.sleep(0.03)


def spoil_positions(positions):
    if is_on("restart"):
        positions %= 32


def _after(owner, name, change):
    original = getattr(owner, name)

    def spoiled(*args, **kwargs):
        result = original(*args, **kwargs)
        change(result)
        return result

    setattr(owner, name, spoiled)


def in_vllm(runner):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.fused_moe.router import cpu_router

    _after(cpu_router.CPURouter, "_compute_routing", lambda routes: spoil_ids(routes[1]))
    _after(RoutedExperts, "forward_modular", lambda *_: slow_down())
    _after(type(runner), "prepare_inputs", lambda batch: spoil_positions(batch.positions))


def in_sglang():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def after(target, change):
        def spoiled(original, *args, **kwargs):
            result = original(*args, **kwargs)
            change(result[0])
            return result

        HookRegistry.register(f"sglang.srt.{target}", spoiled, HookType.AROUND)

    after("layers.moe.topk._post_process_topk_ids", spoil_ids)
    after("layers.moe.fused_moe_triton.layer.FusedMoE.run_moe_core", lambda _: slow_down())
    after("model_executor.forward_batch_info.compute_position", spoil_positions)
