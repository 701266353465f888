"""The SGLang plugin: its wrappers, through SGLang's own registry.

Each takes any arguments and calls the original once with the same ones, unless steering has to change one. None raises.
"""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable
from typing import Any

from moescope.exchange.folder import Folder
from moescope.exchange.tuning import TuningUpdate
from moescope.hook.engines import stand_aside
from moescope.hook.engines.loading import sample_loads
from moescope.hook.engines.sglang import seams
from moescope.hook.engines.sglang.checks import announce_server
from moescope.hook.engines.sglang.hook import SglangHook
from moescope.hook.engines.sglang.layers import find_layers
from moescope.hook.gpu_reader import start_gpu_reader
from moescope.hook.seams import Seam, missing

log = logging.getLogger("moescope")

Original = Callable[..., Any]

_STARTED = time.monotonic()  # The agent may write a schedule once any rank has loaded, long before the first step.
_hook: SglangHook | None = None  # A process holds one scheduler, and so one target model.
_absent: dict[str, str] = {}  # why this release cannot have a part


def install() -> None:
    start_gpu_reader(Folder.at())
    announce_server()
    # Checking a seam imports it. The launcher must not do that before it has read its arguments, and it spawns the
    # schedulers, which load plugins again.
    if "sglang.srt.managers.scheduler" not in sys.modules:
        return
    _absent.update({part: why for part, needed in seams.PARTS.items() if (why := missing(needed))})
    if "counting" in _absent:
        _stand_aside(_absent["counting"])
        return
    usable = {seam for part, needed in seams.PARTS.items() if part not in _absent for seam in needed}
    for seam, wrapper in WRAPPERS.items():
        if seam in usable or (seam is seams.RESCALE and seam.exists):
            seams.call(seams.REGISTER, seam.target.path, wrapper, seams.AROUND.target.value)


def _stand_aside(why: str) -> None:
    stand_aside("SGLang", getattr(sys.modules["sglang"], "__version__", ""), seams.SUPPORTED, why)


def _initialize(original: Original, *args: Any, **kwargs: Any) -> Any:
    global _hook
    result = original(*args, **kwargs)
    try:
        if not (runner := args[0]).is_draft_worker:
            with seams.model_context(runner):
                if layers := find_layers(runner.model):
                    _hook = SglangHook(runner, layers, _absent)
                elif seams.call(seams.PARALLEL).pp_size == 1:  # Otherwise another stage may have some.
                    _stand_aside("its model has no FusedMoE layer")
    except Exception as error:
        log.debug("moescope: cannot tap this SGLang", exc_info=True)
        _stand_aside(f"the hook could not start ({type(error).__name__}: {error})")
    return result


def _new_model(original: Original, *args: Any, **kwargs: Any) -> Any:
    model = original(*args, **kwargs)
    sample_loads(model, seams.NEW_MODEL.target.argument("model_config", args, kwargs))
    return model


def _forward(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Warm-up passes and graph captures do not come through here."""
    if _hook is None or args[0] is not _hook.runner:
        return original(*args, **kwargs)
    begun = _hook.begin(seams.FORWARD.target.argument("forward_batch", args, kwargs))
    try:
        output = original(*args, **kwargs)
    except BaseException:
        _hook.recorder.leave(timed=False)
        raise
    _hook.end(*begun)
    return output


def _fill_graph_inputs(original: Original, *args: Any, **kwargs: Any) -> Any:
    if _hook and _hook.rows:
        argument = seams.FILL.target.argument
        with _hook.recorder.guard:
            _hook.rows.fill(argument("forward_batch", args, kwargs), argument("padded_num_tokens", args, kwargs))
    return original(*args, **kwargs)


def _select_experts(original: Original, *args: Any, **kwargs: Any) -> Any:
    row = getattr(seams.SELECT.target.argument("topk_config", args, kwargs), "moescope_row", None)
    if row is None or _hook is None:
        return original(*args, **kwargs)
    output = _hook.steering.route(row, original, args, kwargs) if _hook.steering else original(*args, **kwargs)
    _hook.tap(row, output)
    return output


def _route_on_gpu(original: Original, *args: Any, **kwargs: Any) -> Any:
    output = original(*args, **kwargs)
    if _hook and not hasattr(output, "topk_ids"):  # Then it has not called `select_experts`.
        row = getattr(getattr(args[0], "topk_config", None), "moescope_row", None)
        if row is not None:
            _hook.bypassed()
            _hook.tap_logits(row, seams.GPU_ROUTE.target.argument("router_logits", args, kwargs))
    return output


def _precompute(original: Original, *args: Any, **kwargs: Any) -> Any:
    output = original(*args, **kwargs)
    row = getattr(seams.PRECOMPUTE.target.argument("topk_config", args, kwargs), "moescope_row", None)
    if _hook and row is not None:
        _hook.bypassed()
        _hook.tap(row, output, logits=False)
    return output


def _hash(original: Original, *args: Any, **kwargs: Any) -> Any:
    output = original(*args, **kwargs)
    if _hook and (row := getattr(args[0], "moescope_row", None)) is not None:
        _hook.tap(row, output, logits=False)
    return output


def _new_stages(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Under two-batch overlap, each microbatch has an executor that takes it through the layers in stages."""
    result = original(*args, **kwargs)
    if _hook:
        try:
            batch = seams.NEW_STAGES.target.argument("inputs", args, kwargs)["forward_batch"]
            args[0].moescope_tokens = batch.tbo_parent_token_range
        except Exception as error:
            _hook.recorder.fail(error)
    return result


def _run_stage(original: Original, *args: Any, **kwargs: Any) -> Any:
    if _hook is None or (rows := _hook.rows) is None:
        return original(*args, **kwargs)
    rows.microbatch = getattr(args[0], "moescope_tokens", None)
    try:
        return original(*args, **kwargs)
    finally:
        rows.microbatch = None


def _move_experts(original: Original, *args: Any, **kwargs: Any) -> Any:
    if _hook:
        _hook.moved = True
    return original(*args, **kwargs)


def _reload(original: Original, *args: Any, **kwargs: Any) -> Any:
    if _hook:
        _hook.reloaded = True
        _hook.report_checkable(reloaded=True)
    return original(*args, **kwargs)


def _start(original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _hook:
        _hook.report_checkable()
    if _hook and _hook.steering:
        with _hook.steering.guard:
            _hook.steering.start(_STARTED)
    return result


def _broadcast(original: Original, *args: Any, **kwargs: Any) -> Any:
    if _hook and _hook.steering:
        with _hook.steering.guard:
            if update := _hook.steering.outgoing():
                target = seams.BROADCAST.target
                requests = [*target.argument("recv_reqs", args, kwargs), update]
                args, kwargs = target.replaced("recv_reqs", requests, args, kwargs)
    return original(*args, **kwargs)


def _process(original: Original, *args: Any, **kwargs: Any) -> Any:
    if _hook and _hook.steering and _hook.steering.together:
        with _hook.steering.guard:
            requests = seams.PROCESS.target.argument("recv_reqs", args, kwargs)
            if updates := [request for request in requests if isinstance(request, TuningUpdate)]:
                # The caller's list keeps them, and goes on to the next pipeline stage.
                others = [request for request in requests if not isinstance(request, TuningUpdate)]
                args, kwargs = seams.PROCESS.target.replaced("recv_reqs", others, args, kwargs)
                _hook.steering.apply(updates[-1])
    return original(*args, **kwargs)


def _generate(original: Original, *args: Any, **kwargs: Any) -> Any:
    request, renamed = seams.GENERATE.target.argument("recv_req", args, kwargs), False
    if _hook:
        _hook.admit(request)
    if _hook and _hook.steering and _hook.steering.namespace:
        with _hook.steering.guard:
            theirs = request.extra_key
            request.extra_key, renamed = f"{theirs or ''}|{_hook.steering.namespace}", True
    try:
        return original(*args, **kwargs)
    finally:
        if renamed:
            request.extra_key = theirs  # The same object goes on to the next pipeline stage.


WRAPPERS: dict[Seam, Original] = {
    seams.INITIALIZE: _initialize,
    seams.NEW_MODEL: _new_model,
    seams.FORWARD: _forward,
    seams.FILL: _fill_graph_inputs,
    seams.SELECT: _select_experts,
    seams.GPU_ROUTE: _route_on_gpu,
    seams.PRECOMPUTE: _precompute,
    seams.HASH: _hash,
    seams.NEW_STAGES: _new_stages,
    seams.RUN_STAGE: _run_stage,
    seams.MOVE: _move_experts,
    seams.RESCALE: _move_experts,
    seams.SET_LOCATIONS: _move_experts,
    seams.RELOAD: _reload,
    seams.START: _start,
    seams.BROADCAST: _broadcast,
    seams.PROCESS: _process,
    seams.GENERATE: _generate,
}
