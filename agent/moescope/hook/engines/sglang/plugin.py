"""The SGLang plugin: its hooks, through SGLang's own registry. Each calls the original once, and none raises."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from moescope.exchange.tuning import TuningUpdate
from moescope.hook.engines.sglang.unwatched import UnwatchedEngine

if TYPE_CHECKING:
    from moescope.hook.engines.sglang.hook import SglangHook

log = logging.getLogger("moescope")

Original = Callable[..., Any]

_STARTED = time.monotonic()  # The agent may write a schedule once any rank has loaded, long before the first step.
_hook: SglangHook | None = None  # A process holds one scheduler, and so one target model.
_unwatched: UnwatchedEngine | None = None


def install() -> None:
    # SGLang imports each hook's target at once. The launcher must not do that before it has read its arguments, and
    # it spawns the schedulers, which load plugins again.
    if "sglang.srt.managers.scheduler" not in sys.modules:
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for target, hook in HOOKS.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _initialize(original: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    global _hook, _unwatched
    result = original(runner, *args, **kwargs)
    if not getattr(runner, "is_draft_worker", False):
        try:
            _hook = _new_hook(runner)
        except Exception as error:
            log.debug("moescope: cannot tap this SGLang", exc_info=True)
            _unwatched = UnwatchedEngine.of(runner, error)
    return result


def _new_hook(runner: Any) -> SglangHook:
    from sglang.srt.plugins.hook_registry import HookRegistry

    from moescope.hook.engines.sglang.hook import SglangHook
    from moescope.hook.engines.sglang.layers import find_layers

    # SGLang only logs a hook that fails to apply, and half of them would give wrong counts.
    if missing := [target for target in HOOKS if f"sglang.srt.{target}" not in HookRegistry._patched]:
        raise LookupError(f"it has no {', '.join(missing)}")
    with runner.model_context():  # A draft model may have other backends.
        if not (layers := find_layers(runner.model)):
            raise LookupError("the model has no FusedMoE layer")
        return SglangHook(runner, layers)


def _forward(original: Original, runner: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Warm-up passes and graph captures do not come through here."""
    if _unwatched and runner is _unwatched.runner:
        _unwatched.miss(forward_batch)
    step = _hook and runner is _hook.runner and _hook.begin(forward_batch)
    output = original(runner, forward_batch, *args, **kwargs)
    if _hook and step:
        _hook.end(*step)
    return output


def _fill_graph_inputs(original: Original, *args: Any, **kwargs: Any) -> Any:
    if _hook:
        _hook.replay(kwargs.get("padded_num_tokens", 0))
    return original(*args, **kwargs)


def _select_experts(original: Original, hidden_states: Any, router_logits: Any, topk_config: Any, **known: Any) -> Any:
    row = getattr(topk_config, "moescope_row", None)
    if row is None or _hook is None or _hook.steering is None:
        return original(hidden_states, router_logits, topk_config, **known)
    output = _hook.steering.route(row, original, hidden_states, router_logits, topk_config=topk_config, **known)
    _hook.tap(row, output.topk_ids, output.router_logits)
    return output


def _precomputed(
    original: Original, topk_weights: Any, topk_ids: Any, topk_config: Any, *args: Any, **kwargs: Any
) -> Any:
    output = original(topk_weights, topk_ids, topk_config, *args, **kwargs)
    if _hook and _hook.steering and (row := getattr(topk_config, "moescope_row", None)) is not None:
        _hook.steering.bypassed()
        _hook.tap(row, output.topk_ids, None)
    return output


def _hashed(original: Original, router: Any, *args: Any, **kwargs: Any) -> Any:
    output = original(router, *args, **kwargs)
    # Waterfill has renumbered the ids by now.
    if _hook and (row := getattr(router, "moescope_row", None)) is not None and not router.enable_waterfill:
        _hook.tap(row, output.topk_ids, None)
    return output


def _move_experts(original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _hook:
        _hook.moved = True
    return result


def _start(original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _hook and _hook.steering:
        with _hook.recorder.guard:
            _hook.steering.start(_STARTED)
    return result


def _broadcast(original: Original, receiver: Any, recv_reqs: Any, local_reqs: Any = None) -> Any:
    if _hook and _hook.steering:
        with _hook.recorder.guard:
            if update := _hook.steering.outgoing():
                local_reqs = [*(local_reqs or ()), update]
    return original(receiver, recv_reqs, local_reqs)


def _process(original: Original, scheduler: Any, recv_req: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(recv_req, TuningUpdate):
        return original(scheduler, recv_req, *args, **kwargs)
    if _hook and _hook.steering:
        with _hook.recorder.guard:
            _hook.steering.apply(recv_req)
    return None


def _generate(original: Original, scheduler: Any, recv_req: Any, *args: Any, **kwargs: Any) -> Any:
    if _hook:
        with _hook.recorder.guard:
            _hook.admit(recv_req)
    if not (_hook and _hook.steering and _hook.steering.namespace):
        return original(scheduler, recv_req, *args, **kwargs)
    theirs = recv_req.extra_key
    recv_req.extra_key = f"{theirs or ''}|{_hook.steering.namespace}"
    try:
        return original(scheduler, recv_req, *args, **kwargs)
    finally:
        recv_req.extra_key = theirs  # The same object goes on to the next pipeline stage.


HOOKS: dict[str, Original] = {
    "model_executor.model_runner.ModelRunner.initialize": _initialize,
    "model_executor.model_runner.ModelRunner.forward": _forward,
    "model_executor.cuda_graph_buffer_registry.CudaGraphBufferRegistry.fill_from": _fill_graph_inputs,
    "layers.moe.topk.select_experts": _select_experts,
    "layers.moe.topk.build_precomputed_topk_output": _precomputed,
    "layers.moe.hash_topk.HashTopK.forward": _hashed,
    "eplb.expert_location.ExpertLocationMetadata.update": _move_experts,
    "eplb.expert_location.ExpertLocationMetadata.adopt_scaled_in_place": _move_experts,
    "eplb.expert_location.set_global_expert_location_metadata": _move_experts,
    "managers.scheduler.Scheduler.__init__": _start,
    "managers.scheduler_components.request_receiver.SchedulerRequestReceiver._broadcast_reqs_across_ranks": _broadcast,
    "managers.scheduler.Scheduler._process_input_request": _process,
    "managers.scheduler.Scheduler.handle_generate_request": _generate,
}
