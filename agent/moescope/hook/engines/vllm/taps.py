"""What runs in each of vLLM's routed layers, perhaps inside a graph: the tap for its routes, and steering."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from moescope.hook.engines.vllm import seams
from moescope.hook.engines.vllm.layers import VllmLayer
from moescope.hook.engines.vllm.ranks import VllmRank
from moescope.hook.override import Method, override
from moescope.hook.recording.staging import Staging
from moescope.hook.steering.router import Steering

# Takes ids [T, k] and logits [T, E]. That of a recomputed layer ignores the ids, and every other needs them.
Tap = Callable[[Any, Any], None]


def slow_kernels() -> bool:
    return os.environ.get("MOESCOPE_SLOW_KERNELS") == "1"


def make_tap(
    staging: Staging, row: int, position: VllmRank, parallel: Any, fail: Callable[[Exception], None], recomputed: bool
) -> Tap:
    """Stages the rows of a layer that this rank owns. `parallel` is vLLM's ParallelConfig.

    Some passes take a recomputed layer through the router. Its logits are staged then too, and never its ids, so a
    pass through both the router and the kernel writes the same rows twice and counts them once.
    """
    if parallel.data_parallel_size == 1 and position.shards == 1 and not parallel.use_ubatching:
        return (lambda ids, logits: staging.write_logits(row, logits)) if recomputed else partial(staging.write, row)

    get_context, get_microbatch = seams.CONTEXT.target.value, seams.MICROBATCH.target.value
    get_start = seams.MICROBATCH_START.target.value if seams.MICROBATCH_START.exists else None
    first_size = 0

    def tap(ids: Any, logits: Any) -> None:
        nonlocal first_size
        # Replicas that replay graphs pad their batches to one size, so what holds at capture holds on replay.
        try:
            context = get_context()
            if context.dp_metadata is not None:
                batches = context.dp_metadata.num_tokens_across_dp_cpu.tolist()
            elif position.shards > 1:
                batches = [context.batch_descriptor.num_tokens]
            else:
                batches = [len(logits if recomputed else ids)]
            if get_start:
                offset = get_start()
            elif microbatch := get_microbatch():  # The first one has passed this layer already.
                offset = microbatch * first_size
            else:
                offset, first_size = 0, batches[position.replica]
            start = offset + position.share(batches[position.replica]).start
            if logits is not None:
                logits = logits[position.own_rows(len(logits), batches)]
            if recomputed:
                staging.write_logits(row, logits, start, sampled=not offset)
            else:
                staging.write(row, ids[position.own_rows(len(ids), batches)], logits, start, sampled=not offset)
        except Exception as error:
            fail(error)

    return tap


def hook_layer(layer: VllmLayer, row: int, tap: Tap | None, steering: Steering | None, recomputed: bool) -> None:
    """Adds the tap and the steering, where given, to the layer's routing."""
    if tap and takes_capture(layer):
        layer.source.capture_fn = lambda ids: tap(ids, None)
    if not layer.has_router:
        return
    runner = layer.runner
    # vLLM skips its fused decode paths if a capture_fn is set. All ranks must take one path, even without a tap.
    if (slow_kernels() or steering) and runner.router.capture_fn is None:
        runner.router.set_capture_fn(lambda ids: None)
    if tap or steering:
        # Even a monolithic kernel may take its ids from the router, under data parallelism.
        override(runner.router, seams.ROUTE.target.name, partial(_around_router, runner, row, tap, steering))
    tap = tap if recomputed else None
    if runner.is_monolithic and (tap or steering):
        override(runner.routed_experts, seams.KERNEL.target.name, partial(_around_kernel, row, tap, steering))


def takes_capture(layer: VllmLayer) -> bool:
    """Whether a layer without a runner may be asked for its ids, which can cost it a fused path."""
    return slow_kernels() and layer.source is not None and layer.source.capture_fn is None


def _around_router(runner: Any, row: int, tap: Tap | None, steering: Steering | None, original: Method) -> Method:
    route, experts = seams.ROUTE.target, runner.moe_config.num_logical_experts
    zero_experts = hasattr(runner.router, "zero_expert_type")

    def compute_routing(*args: Any, **kwargs: Any) -> Any:
        logits = route.argument("router_logits", args, kwargs)
        if steering is None:
            routes = original(*args, **kwargs)
        else:
            logits, biased = steering.shape(row, logits)
            args, kwargs = route.replaced("router_logits", biased, args, kwargs)
            weights, ids, *rest = original(*args, **kwargs)
            routes = steering.reweigh(row, weights, ids, logits, biased), ids, *rest
        if tap is not None:
            chosen: torch.Tensor = routes[1]
            if zero_experts:  # They do no work, and come back as expert 0 with no weight.
                chosen = chosen.masked_fill((chosen == 0) & (routes[0] == 0), experts)
            tap(chosen, logits)
        return routes

    return compute_routing


def _around_kernel(row: int, tap: Tap | None, steering: Steering | None, original: Method) -> Method:
    kernel = seams.KERNEL.target

    def forward_monolithic(*args: Any, **kwargs: Any) -> Any:
        logits = kernel.argument("router_logits", args, kwargs)
        if logits is not None:
            if steering is not None:
                logits, _ = steering.shape(row, logits)
                args, kwargs = kernel.replaced("router_logits", logits, args, kwargs)
            if tap is not None:
                tap(None, logits)
        return original(*args, **kwargs)

    return forward_monolithic
