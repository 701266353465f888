"""Steering in vLLM. The scheduler reads the agent's schedule, and sends each update with the first batch under it.

Every tensor- and pipeline-parallel worker gets that batch, so all switch on the same step and none waits for another.
"""

from __future__ import annotations

import functools
import logging
import secrets
import time
from typing import Any

import torch

from moescope.exchange.folder import Folder
from moescope.exchange.tuning import ScheduleReader, TuningUpdate, address_of
from moescope.hook.engines import warn_on_error
from moescope.hook.engines.vllm.layers import VllmLayer
from moescope.hook.engines.vllm.ranks import label
from moescope.hook.facts import model_label
from moescope.hook.override import Method, call_after, override
from moescope.hook.recording.recorder import Recorder
from moescope.hook.steering.router import Steering, armed
from moescope.hook.steering.tuner import Tuner
from moescope.routing.actions import ROUTER_ACTIONS

log = logging.getLogger("moescope")

_SCHEDULERS = (
    "under data parallelism (or an external launcher) the ranks have separate schedulers, so they cannot switch on "
    "the same step, and ranks that route differently corrupt the output"
)
_OWN_ROUTING = "this model does not choose its experts from the logits alone, through one of vLLM's standard routers"
_MONOKERNEL = "--monokernel routes decode steps inside its own kernels; serve without it to steer"
_MONOLITHIC = "this MoE kernel mixes by the logits that it chooses by; serve with `--moe-backend triton` for a bias"


def carry_updates() -> None:
    """Makes every scheduler of this process send updates to its workers."""
    from vllm.v1.core.sched.scheduler import Scheduler

    since = time.monotonic()

    @warn_on_error("this vLLM cannot be steered or paused")
    def follow_schedule(scheduler: Any, *_: Any, **__: Any) -> None:
        config = scheduler.vllm_config
        reader = ScheduleReader(Folder.at(), _address(config), since=since)
        override(scheduler, "schedule", functools.partial(_with_updates, reader, not _has_several_schedulers(config)))

    call_after(Scheduler, "__init__", follow_schedule)


def update_of(scheduler_output: Any) -> TuningUpdate | None:
    return getattr(scheduler_output, "moescope_update", None)


def _with_updates(reader: ScheduleReader, steerable: bool, original: Method) -> Method:
    def schedule(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        update = reader.poll()
        if update is None:
            return original(scheduler, *args, **kwargs)
        if update.reroutes and steerable and armed():
            with warn_on_error("the prefix cache keeps what was computed under the old tuning"):
                _forget_prefixes(scheduler)
        output = original(scheduler, *args, **kwargs)
        try:
            output.moescope_update = update
        except AttributeError:
            log.warning("moescope: this vLLM's batches cannot carry an update, so the change stays pending")
        return output

    return schedule


def _forget_prefixes(scheduler: Any) -> None:
    """Keeps new requests from reusing KV of the old tuning. vLLM's own reset would preempt the running ones."""
    if scheduler.connector is not None:  # It has blocks on loan under their hashes, and a store of its own.
        log.warning("moescope: with a KV connector, cached prefixes keep what was computed under the old tuning")
        return
    if not scheduler.cache_config.enable_prefix_caching:
        return
    cache = scheduler.kv_cache_manager
    cache.evict_blocks(set(range(cache.block_pool.num_gpu_blocks)))
    for request in scheduler.running:
        # What these go on to compute builds on the old KV, so it is cached under hashes that nothing will ask for.
        request.cache_salt = secrets.token_hex(16)
        request.block_hashes.clear()
        request.update_block_hashes()


def make_tuner(
    recorder: Recorder, layers: list[VllmLayer], config: Any, device: torch.device, *, graphs: bool
) -> tuple[Tuner, Steering | None]:
    """A worker's tuner, and the steering that its layers are to apply, if any. Call it before they are wrapped."""
    refusals = _refusals(layers, config)

    def select(row: int, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        runner = layers[row].runner
        router, moe = runner.router, runner.moe_config
        routes = []
        for rows in logits.to(moe.router_logits_dtype).split(moe.max_num_tokens):
            states = rows.new_zeros(1, moe.hidden_dim, dtype=moe.in_dtype).expand(len(rows), -1)
            tokens = rows.new_zeros(len(rows), dtype=torch.int32)
            # The class's method is the router without the hook. Some hand out a buffer that the next call reuses.
            parts = type(router)._compute_routing(router, states, rows.contiguous(), torch.int32, input_ids=tokens)
            routes.append([part.clone() for part in parts])
        weights, ids = map(torch.cat, zip(*routes, strict=True))
        return weights, ids

    actions = [action for action in armed() if action not in refusals]
    steering = Steering(recorder.identity.model, device, select, actions, graphs=graphs) if actions else None
    return Tuner(recorder, steering, select=select, refusals=refusals, address=_address(config)), steering


def _address(config: Any) -> str:
    """From the config alone, since the scheduler's process holds no model."""
    model = config.model_config
    return address_of(model_label(model.served_model_name), label(config.parallel_config), model.get_num_experts())


def _refusals(layers: list[VllmLayer], config: Any) -> dict[str, str]:
    if not all(layer.runner and _is_standard(layer.runner.router) for layer in layers):
        return dict.fromkeys((*ROUTER_ACTIONS, "dry_run"), _OWN_ROUTING)
    if _has_several_schedulers(config):
        return dict.fromkeys(ROUTER_ACTIONS, _SCHEDULERS)
    if config.kernel_config.monokernel:
        return dict.fromkeys(ROUTER_ACTIONS, _MONOKERNEL)
    return {"bias": _MONOLITHIC} if any(layer.runner.is_monolithic for layer in layers) else {}


def _has_several_schedulers(config: Any) -> bool:
    parallel = config.parallel_config
    launched = parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1
    return bool(launched or parallel.data_parallel_size > 1 or parallel.enable_elastic_ep)


def _is_standard(router: Any) -> bool:
    """Whether it goes by one logit for each routed expert, and by nothing else that a sample would lack."""
    custom = getattr(router, "custom_routing_function", None)
    return (
        type(router).__module__.startswith("vllm.model_executor.layers.fused_moe.router.")
        and hasattr(router, "_compute_routing")
        and type(router).__name__ not in ("ZeroExpertRouter", "RoutingSimulatorRouter")
        and not getattr(router, "has_shared_expert_gate", False)
        and ".transformers." not in getattr(getattr(custom, "func", custom), "__module__", "")
    )
