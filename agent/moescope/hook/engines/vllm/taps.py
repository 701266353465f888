"""What runs in each of vLLM's routed layers, perhaps inside a graph: the tap for its ids, and steering."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from moescope.hook.engines.vllm.layers import VllmLayer
from moescope.hook.engines.vllm.ranks import VllmRank
from moescope.hook.override import Method, override
from moescope.hook.recording.staging import Staging
from moescope.hook.steering.router import Steering

Tap = Callable[[torch.Tensor, torch.Tensor | None], None]  # ids [T, k], logits [T, E]

FUSED = (
    "Their kernel keeps its choice of experts to itself, and watching never picks a slower one unasked. "
    "Set MOESCOPE_SLOW_KERNELS=1 to allow that, or else serve with `--moe-backend triton` and without `--monokernel`."
)


def slow_kernels() -> bool:
    return os.environ.get("MOESCOPE_SLOW_KERNELS") == "1"


def make_tap(staging: Staging, row: int, position: VllmRank, config: Any, fail: Callable[[Exception], None]) -> Tap:
    """Stages the rows of a layer that this rank owns. `config` is the VllmConfig."""
    if config.parallel_config.data_parallel_size == 1 and position.shards == 1:
        return partial(staging.write, row)

    from vllm.forward_context import get_forward_context
    from vllm.v1.worker.ubatching import dbo_current_ubatch_token_offset

    def tap(ids: torch.Tensor, logits: torch.Tensor | None) -> None:
        # Replicas that replay graphs pad their batches to one size, so what holds at capture holds on replay.
        try:
            context = get_forward_context()
            if context.dp_metadata is None:
                batches = [context.batch_descriptor.num_tokens]
            else:
                batches = context.dp_metadata.num_tokens_across_dp_cpu.tolist()
            microbatch = dbo_current_ubatch_token_offset()
            start = microbatch + position.share(batches[position.replica]).start
            if logits is not None:
                logits = logits[position.own_rows(len(logits), batches)]
            staging.write(row, ids[position.own_rows(len(ids), batches)], logits, start, sampled=not microbatch)
        except Exception as error:
            fail(error)

    return tap


def hook_layer(layer: VllmLayer, row: int, tap: Tap | None, steering: Steering | None, config: Any) -> bool:
    """Adds the tap and the steering, where given, to the layer's routing. False if its ids are out of reach."""
    slow = slow_kernels()
    if tap and slow and layer.source is not None and layer.source.capture_fn is None:
        layer.source.capture_fn = lambda ids: tap(ids, None)
        return True
    runner = layer.runner
    if runner is None or not hasattr(runner.router, "_compute_routing"):
        return False
    # vLLM skips its fused decode paths if a capture_fn is set. All ranks must take one path, even without a tap.
    if (slow or steering) and runner.router.capture_fn is None:
        runner.router.set_capture_fn(lambda ids: None)
    if tap or steering:
        # Even a monolithic kernel takes its ids from the router under data parallelism.
        override(runner.router, "_compute_routing", partial(_around_router, runner, row, tap, steering))
    if not runner.is_monolithic:
        return True
    tap = tap if tap and _give_sink(runner, slow, config.kernel_config.monokernel) else None
    if tap or steering:
        override(runner.routed_experts, "forward_monolithic", partial(_around_kernel, row, tap, steering))
    return tap is not None


def _around_router(runner: Any, row: int, tap: Tap | None, steering: Steering | None, original: Method) -> Method:
    experts = runner.moe_config.num_logical_experts
    zero_experts = hasattr(runner.router, "zero_expert_type")

    def compute_routing(self: Any, hidden_states: Any, router_logits: Any, *args: Any, **kwargs: Any) -> Any:
        logits, biased = (router_logits, router_logits) if steering is None else steering.shape(row, router_logits)
        weights, ids = original(self, hidden_states, biased, *args, **kwargs)
        if steering is not None:
            weights = steering.reweigh(row, weights, ids, logits, biased)
        if tap is not None:
            # Zero experts do no work, and come back as expert 0 with no weight.
            chosen = ids.masked_fill((ids == 0) & (weights == 0), experts) if zero_experts else ids
            # The transformers backend routes by itself, and passes the chosen weights in place of logits.
            tap(chosen, logits if logits is not None and logits.shape[-1] >= experts else None)
        return weights, ids

    return compute_routing


def _give_sink(runner: Any, slow: bool, monokernel: bool) -> bool:
    """A monolithic kernel routes by itself. Most can write their ids to a sink on the way."""
    from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsSink

    experts = runner.routed_experts
    if experts.routing_sink is None:
        kernel = getattr(getattr(experts.quant_method, "moe_kernel", None), "fused_experts", None)
        if kernel is None or not kernel.supports_routing_replay_capture():
            return False
        # With a sink, this one gives up its fused routing; and some of the monokernels refuse to run.
        old_triton = getattr(sys.modules[type(kernel).__module__], "triton_kernels_version", "") == "3.5.1"
        if monokernel or (old_triton and runner.expert_map is None and not slow):
            return False
        experts.routing_sink = RoutedExpertsSink(kernel.moe_config, lambda ids: None)
    return True


def _around_kernel(row: int, tap: Tap | None, steering: Steering | None, original: Method) -> Method:
    def forward_monolithic(self: Any, x: Any, router_logits: Any = None, *args: Any, **kwargs: Any) -> Any:
        if steering is not None:
            router_logits, _ = steering.shape(row, router_logits)
        if tap is None:
            return original(self, x, router_logits, *args, **kwargs)
        # vLLM's own capture may have replaced the sink since, and needs its callback too.
        sink, theirs = self.routing_sink, self.routing_sink.capture_fn
        sink.capture_fn = lambda ids: (theirs(ids), tap(ids, router_logits))
        try:
            return original(self, x, router_logits, *args, **kwargs)
        finally:
            sink.capture_fn = theirs

    return forward_monolithic
