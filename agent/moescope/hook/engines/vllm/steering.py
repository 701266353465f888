"""Steering in vLLM. The scheduler reads the agent's schedule, and sends each update with the first batch under it.

Every tensor- and pipeline-parallel worker gets that batch, so all switch on the same step and none waits for another.
Each data-parallel replica has a scheduler and a prefix cache of its own, routes its own tokens, and switches by itself.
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
from moescope.hook.engines.vllm import seams
from moescope.hook.engines.vllm.layers import VllmLayer, has_standard_router
from moescope.hook.engines.vllm.ranks import label
from moescope.hook.facts import model_label
from moescope.hook.override import Method, call_after, override
from moescope.hook.recording.recorder import Recorder
from moescope.hook.seams import MissingSeam
from moescope.hook.steering.router import Steering, armed
from moescope.hook.steering.tuner import Tuner
from moescope.routing.actions import ROUTER_ACTIONS

log = logging.getLogger("moescope")

_SAME_STEP = "cannot switch on the same step, and ranks that route one token differently corrupt the output"
_LAUNCHER = f"under an external launcher each rank has its own scheduler, so they {_SAME_STEP}"
_GATHERED = f"with this MoE kernel every data-parallel replica routes the tokens of all, but replicas {_SAME_STEP}"
_OWN_ROUTING = "this model does not choose its experts from the logits alone, through one of vLLM's standard routers"
_MONOKERNEL = "--monokernel routes decode steps inside its own kernels; serve without it to steer"
_MONOLITHIC = (
    "this MoE kernel mixes by the logits that it chooses by; for a bias, serve with `--moe-backend triton`, "
    "or for MXFP4 weights `--moe-backend marlin`"
)


def carry_updates() -> None:
    """Makes every scheduler of this process send updates to its workers. If it cannot, they say so."""
    if seams.lacking(*seams.UPDATES):
        return
    since = time.monotonic()

    @warn_on_error("this vLLM cannot be steered or paused")
    def follow_schedule(scheduler: Any, *_: Any, **__: Any) -> None:
        config = scheduler.vllm_config
        reader = ScheduleReader(Folder.at(), _address(config), since=since)
        steerable = bool(armed()) and not _repeats_scheduler(config)
        override(scheduler, seams.SCHEDULE.target.name, functools.partial(_with_updates, reader, steerable))

    call_after(seams.SCHEDULER.target.owner, seams.SCHEDULER.target.name, follow_schedule)


def update_of(scheduler_output: Any) -> TuningUpdate | None:
    return getattr(scheduler_output, "moescope_update", None)


def _with_updates(reader: ScheduleReader, steerable: bool, original: Method) -> Method:
    def schedule(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        update = reader.poll()
        if update is None:
            return original(scheduler, *args, **kwargs)
        if update.reroutes and steerable:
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
    recorder: Recorder, layers: list[VllmLayer], config: Any, device: torch.device, *, graphs: bool, leads: bool
) -> tuple[Tuner, Steering | None]:
    """A worker's tuner, and the steering that its layers are to apply, if any. Call it before they are wrapped."""
    select, steering, address = functools.partial(route_sample, layers), None, _address(config)
    try:
        refusals = _refusals(layers, config)
        if actions := [action for action in armed() if action not in refusals]:
            steering = Steering(recorder.identity.model, device, select, actions, graphs=graphs)
    except Exception as error:
        why = str(error) if isinstance(error, MissingSeam) else repr(error)
        recorder.without("steering", why)
        pause = ("paused",) if seams.lacking(*seams.UPDATES) else ()
        refusals = dict.fromkeys((*ROUTER_ACTIONS, "dry_run", *pause), why)
    tuner = Tuner(recorder, steering, select=select, refusals=refusals, address=address, reads_schedule=leads)
    return tuner, steering


def route_sample(layers: list[VllmLayer], row: int, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights and ids that the layer's own router gives these logits, outside any step."""
    router, moe = layers[row].runner.router, layers[row].runner.moe_config
    route = getattr(type(router), seams.ROUTE_SAMPLE.target.name)  # The class's method has no hook around it.
    routes = []
    # Some routers call compiled functions, and a sample's shape would have them compile again while requests wait.
    with torch.compiler.set_stance("force_eager"):
        for rows in logits.to(moe.router_logits_dtype).split(moe.max_num_tokens):
            parts = route(
                router,
                hidden_states=rows.new_zeros(1, moe.hidden_dim, dtype=moe.in_dtype).expand(len(rows), -1),
                router_logits=rows.contiguous(),
                indices_type=torch.int32,
                input_ids=rows.new_zeros(len(rows), dtype=torch.int32),
            )
            routes.append([part.clone() for part in parts[:2]])  # Some hand out a buffer that the next call reuses.
    weights, ids = map(torch.cat, zip(*routes, strict=True))
    return weights, ids


def _address(config: Any) -> str:
    """From the config alone, since the scheduler's process holds no model."""
    model = config.model_config
    return address_of(model_label(model.served_model_name), label(config.parallel_config), model.get_num_experts())


def _refusals(layers: list[VllmLayer], config: Any) -> dict[str, str]:
    """Raises MissingSeam."""
    monolithic = any(layer.runner and layer.runner.is_monolithic for layer in layers)
    if why := seams.lacking(*seams.UPDATES, *seams.STEERING, *([seams.KERNEL] if monolithic else [])):
        raise MissingSeam(f"this vLLM cannot be steered, since {why}")
    if not all(layer.has_router and has_standard_router(layer.runner) for layer in layers):
        return dict.fromkeys((*ROUTER_ACTIONS, "dry_run"), _OWN_ROUTING)
    if _repeats_scheduler(config):
        return dict.fromkeys(ROUTER_ACTIONS, _LAUNCHER)
    if config.parallel_config.data_parallel_size > 1 and any(each.runner.do_naive_dispatch_combine for each in layers):
        return dict.fromkeys(ROUTER_ACTIONS, _GATHERED)
    if seams.uses_monokernel(config):
        return dict.fromkeys(ROUTER_ACTIONS, _MONOKERNEL)
    return {"bias": _MONOLITHIC} if monolithic else {}


def _repeats_scheduler(config: Any) -> bool:
    """Whether the ranks of one replica each run a scheduler of their own."""
    parallel = config.parallel_config
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size * parallel.prefill_context_parallel_size
    return bool(parallel.distributed_executor_backend == "external_launcher" and ranks > 1)
