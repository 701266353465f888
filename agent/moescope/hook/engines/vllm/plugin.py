"""The vLLM plugin: follows each worker from loading through warm-up, then bounds its steps at the model runner."""

from __future__ import annotations

import logging
from typing import Any

import torch

import moescope
from moescope.hook.engines import warn_on_error
from moescope.hook.engines.vllm.layers import VllmLayer, describe, find_layers
from moescope.hook.engines.vllm.ranks import VllmRank, follow_placement, label
from moescope.hook.engines.vllm.steering import carry_updates, make_tuner, update_of
from moescope.hook.engines.vllm.taps import FUSED, Tap, hook_layer, make_tap, slow_kernels
from moescope.hook.facts import identify
from moescope.hook.override import Method, call_after, intercept, override
from moescope.hook.recording.recorder import Recorder, Step
from moescope.hook.recording.staging import Staging
from moescope.hook.steering.router import armed
from moescope.hook.steering.tuner import Tuner
from moescope.routing.steps import DECODE, MIXED, PREFILL

log = logging.getLogger("moescope")

UNKNOWN = "moescope does not know these layers in this vLLM. It is written for vLLM 0.36; look for a newer moescope."
CONTEXT_PARALLEL = "Under prefill context parallelism tokens have no one owner. Serve without it to watch them."
_UNWATCHED = "cannot watch this vLLM; it runs unwatched"


def install() -> None:
    """Runs in each of vLLM's processes. In a worker, that is while the wrapper makes it, before `init_device`."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    @warn_on_error(_UNWATCHED)
    def follow_loading(wrapper: Any, *_: Any, **__: Any) -> None:
        intercept(wrapper.worker, "load_model", _load_then_hook)

    call_after(WorkerWrapperBase, "init_device", follow_loading)
    carry_updates()


def _load_then_hook(original: Method, worker: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(worker, *args, **kwargs)
    with warn_on_error(_UNWATCHED):
        if worker.device.type not in ("cuda", "cpu"):  # There, every step would wait for the copy of its counts.
            log.warning("moescope: cannot watch a vLLM on %s devices; it runs unwatched", worker.device.type)
        elif layers := find_layers(worker.get_model(), worker.vllm_config):
            worker.moescope = VllmHook(worker, layers)
        else:
            log.warning("moescope: this worker holds no Mixture-of-Experts layers that it recognises")
    return result


class VllmHook:
    """One worker's hook. It is made before anything is compiled or captured, and records only after warm-up."""

    def __init__(self, worker: Any, layers: list[VllmLayer]) -> None:
        config, runners = worker.vllm_config, [layer.runner for layer in layers if layer.runner]
        self._parallel = parallel = config.parallel_config
        moe = runners[0].moe_config.moe_parallel_config if runners else None
        self._position = at = VllmRank.of(parallel, worker.rank, moe)
        model = describe(worker.get_model(), config.model_config, layers, at.stage, at.stages)
        identity = identify(model, "vllm", [worker.device], label(parallel), rank=at.rank, ranks=at.ranks, home=at.home)
        self.recorder = Recorder(identity, worker.device, remedy=FUSED)
        self._staging: Staging | None = None
        self._tuner: Tuner | None = None
        self._warm = False
        self._steps = 0
        with self.recorder.guard:
            _key_compiled_graphs()
            intercept(worker, "compile_or_warm_up_model", self._warm_up_unrecorded)
            override(worker.model_runner, "execute_model", self._recorded)
            self._hook_layers(layers, config, worker.device)
            # Elastic scaling changes the devices under a running engine, so its placement is not followed.
            if len(runners) == len(layers) and not getattr(parallel, "enable_elastic_ep", False):
                follow_placement(runners, getattr(worker.model_runner, "eplb_state", None), self.recorder.place)

    def _hook_layers(self, layers: list[VllmLayer], config: Any, device: torch.device) -> None:
        compilation, recorder, position = config.compilation_config, self.recorder, self._position
        replayed = bool(compilation.mode or compilation.cudagraph_mode)
        tuner, steering = make_tuner(recorder, layers, config, device, graphs=replayed)
        taps: list[Tap | None] = [None] * len(layers)
        if position.owns_tokens:
            most = max(config.scheduler_config.max_num_batched_tokens, compilation.max_cudagraph_capture_size or 0)
            self._staging = Staging(recorder, most, device, replayed=replayed)
            if self._parallel.prefill_context_parallel_size > 1:
                recorder.unseen([layer.number for layer in layers], CONTEXT_PARALLEL)
            else:
                taps = [make_tap(self._staging, row, position, config, recorder.fail) for row in range(len(layers))]
        reached = [hook_layer(layer, row, taps[row], steering, config) for row, layer in enumerate(layers)]
        unseen = [layer for layer, tap, seen in zip(layers, taps, reached, strict=True) if tap and not seen]
        fused = all(layer.source or (layer.runner and layer.runner.is_monolithic) for layer in unseen)
        recorder.unseen([layer.number for layer in unseen], FUSED if fused else UNKNOWN)
        self._tuner = tuner  # Updates are accepted only once every layer is wrapped.

    def _warm_up_unrecorded(self, original: Method, worker: Any, *args: Any, **kwargs: Any) -> Any:
        # Warm-up sends made-up requests down the path of real ones.
        self._warm = False
        try:
            return original(worker, *args, **kwargs)
        finally:
            self._warm = True

    def _recorded(self, original: Method) -> Method:
        def execute_model(runner: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            # An idle data-parallel replica keeps in step with the others by dummy runs.
            step = self._begin(scheduler_output) if self._warm and not kwargs.get("dummy_run") else None
            output = original(runner, scheduler_output, *args, **kwargs)
            if step is not None:
                self._end(step, runner)
            return output

        return execute_model

    def _begin(self, scheduled: Any) -> Step | None:
        with self.recorder.guard:
            if (update := update_of(scheduled)) and self._tuner:
                self._tuner.apply(update, self._steps)
            if tokens := scheduled.total_num_scheduled_tokens:
                self._steps += 1
                if self._staging is not None:
                    return self._staging.begin(tokens, timed=self._position.leads)
        return None

    def _end(self, step: Step, runner: Any) -> None:
        with self.recorder.guard:
            state = runner.execute_model_state
            if state is None or self._staging is None:  # The language model did not run.
                return
            batch = state.input_batch
            tokens, padded = batch.num_tokens, batch.num_tokens_after_padding
            phase = DECODE if not batch.has_prefill else PREFILL if batch.is_prefilling_np.all() else MIXED
            sampled = own = self._position.share(padded)
            if self._parallel.use_ubatching and state.attn_metadata is None:  # Each microbatch had its own.
                sampled = self._position.share(padded // self._parallel.num_ubatches)
            inputs = batch.input_ids[own.start : min(own.stop, tokens)]
            self._staging.end(
                step, phase, tokens, len(sampled), start=sampled.start, scheduled=len(inputs), inputs=inputs
            )


def _key_compiled_graphs() -> None:
    """Adds to the key of vLLM's cache of compiled graphs, so that a graph with other taps, or none, is never reused."""
    from vllm import envs

    envs.environment_variables["MOESCOPE_TAPS"] = lambda: repr((moescope.__version__, armed(), slow_kernels()))
