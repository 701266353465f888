"""One vLLM worker's hook: it taps the layers, and bounds each step at the model runner."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

import moescope
from moescope.exchange.checks import PREFIX
from moescope.hook.engines.vllm import seams
from moescope.hook.engines.vllm.batches import V1Batches, V2Batches
from moescope.hook.engines.vllm.checks import checkable
from moescope.hook.engines.vllm.layers import VllmLayer, describe, is_opaque, with_digests
from moescope.hook.engines.vllm.placement import follow_placement
from moescope.hook.engines.vllm.ranks import VllmRank, label
from moescope.hook.engines.vllm.rules import limits_of, rule_of
from moescope.hook.engines.vllm.steering import make_tuner, update_of
from moescope.hook.engines.vllm.taps import Tap, hook_layer, make_tap, slow_kernels, takes_capture
from moescope.hook.facts import identify
from moescope.hook.override import Method, intercept, override
from moescope.hook.placement.orders import ELASTIC, refuse
from moescope.hook.recording.checks import CheckRows
from moescope.hook.recording.recomputation import RoutingRule
from moescope.hook.recording.recorder import Recorder, Step
from moescope.hook.recording.staging import Staging
from moescope.hook.steering.router import armed
from moescope.hook.steering.tuner import Tuner
from moescope.routing.steps import DECODE, MIXED

FUSED = (
    "A fused path skips their router, and watching never picks a slower one unasked. "
    "Set MOESCOPE_SLOW_KERNELS=1 to allow that, and serve without `--monokernel`."
)
NO_RULE = (
    "Their kernel routes by itself, and moescope cannot work out its choice. "
    "Serve with `--moe-backend triton`, or for MXFP4 weights `--moe-backend marlin`."
)
UNKNOWN = f"moescope does not know these layers. It supports vLLM {seams.SUPPORTED}; look for a newer moescope."
CONTEXT_PARALLEL = "Under prefill context parallelism tokens have no one owner. Serve without it to watch them."


class VllmHook:
    """It is made before anything is compiled or captured, and records only after warm-up."""

    def __init__(self, worker: Any, layers: list[VllmLayer]) -> None:
        """If it raises, nothing has been patched."""
        config, runners = worker.vllm_config, [layer.runner for layer in layers if layer.runner]
        self._layers = layers
        self._parallel = parallel = config.parallel_config
        moe = runners[0].moe_config.moe_parallel_config if runners else None
        self._position = at = VllmRank.of(parallel, worker.rank, moe)
        model = describe(worker.get_model(), config.model_config, layers, at.stage, at.stages)
        # Data-parallel replicas share their experts, so all ranks are in lockstep.
        position = {"rank": at.rank, "ranks": at.ranks, "home": at.home, "replica": at.replica}
        identity = identify(model, "vllm", [worker.device], label(parallel), **position)
        limits = [limits_of(layer) for layer in layers]
        recorder = Recorder(identity, worker.device, remedy=FUSED, limits=limits, first_stage=at.stage == 0)
        self.recorder = recorder
        self._optional_phase, self._optional_logits = recorder.optional("phase"), recorder.optional("logits")
        self._staging: Staging | None = None
        self._tuner: Tuner | None = None
        self._warm = False
        self._steps = self._reloads = 0
        self._worker = worker
        self._device = moe.ep_rank if moe and moe.use_ep else None  # in the placement
        with recorder.guard:
            self._hook_layers(config, worker.device)
            runner = worker.model_runner
            self._batches = V1Batches(runner) if seams.is_v1(runner) else V2Batches(runner, parallel.use_ubatching)
            intercept(worker, seams.WARM_UP.target.name, self._warm_up_unrecorded)
            override(runner, seams.EXECUTE.target.name, self._recorded)
        with recorder.optional("placement"):
            # Elastic scaling changes the devices under a running engine, so its placement is not followed.
            if len(runners) == len(layers) and not parallel.enable_elastic_ep:
                follow_placement(runners, worker.model_runner.eplb_state if parallel.enable_eplb else None, recorder)
        if parallel.enable_elastic_ep:
            refuse(recorder, ELASTIC)
        # Under plain tensor parallelism each rank has the same work in the experts, and waits for no other there.
        alone = parallel.data_parallel_size == parallel.prefill_context_parallel_size == at.shards == 1
        if alone and parallel.tensor_parallel_size > 1 and moe and not moe.use_ep:
            with recorder.optional("the experts' time"):
                kernel = "forward_monolithic" if runners[-1].is_monolithic else "forward_modular"
                override(runners[-1].routed_experts, kernel, recorder.time_experts)
        with recorder.optional("the last heartbeat"):
            intercept(worker, "shutdown", self._close_then_shut_down)
        with recorder.optional("reloads"):
            for seam in seams.RELOADS:
                intercept(worker, seam.target.name, self._reload_then_relabel)

    def _hook_layers(self, config: Any, device: torch.device) -> None:
        compilation, recorder, position, layers = config.compilation_config, self.recorder, self._position, self._layers
        replayed = bool(compilation.mode or compilation.cudagraph_mode)
        tuner, steering = make_tuner(recorder, layers, config, device, graphs=replayed, leads=position.leads)
        taps: list[Tap | None] = [None] * len(layers)
        rules: dict[int, RoutingRule] = {}
        if position.owns_tokens:
            most = max(config.scheduler_config.max_num_batched_tokens, compilation.max_cudagraph_capture_size or 0)
            if self._parallel.prefill_context_parallel_size > 1:
                recorder.unseen([layer.number for layer in layers], CONTEXT_PARALLEL)
                self._staging = Staging(recorder, most, device, replayed=replayed)
            else:
                rules = self._find_rules()
                self._report_unseen(rules)
                self._staging = Staging(recorder, most, device, replayed=replayed, rules=rules)
                for row in range(len(layers)):
                    taps[row] = make_tap(self._staging, row, position, self._parallel, recorder.fail, row in rules)
        if not all(map(is_opaque, layers)):
            # Part of the key of vLLM's compile cache, so that a graph with other taps, or none, is never reused.
            key = repr((moescope.__version__, armed(), slow_kernels()))
            seams.CACHE_KEY.target.value["MOESCOPE_TAPS"] = lambda: key
        for row, layer in enumerate(layers):
            hook_layer(layer, row, taps[row], steering, row in rules)
        self._tuner = tuner  # Updates are accepted only once every layer is wrapped.

    def _find_rules(self) -> dict[int, RoutingRule]:
        """By row, for the layers whose kernel routes by itself."""
        rules = {}
        for row, layer in enumerate(self._layers):
            if layer.has_router and layer.runner.is_monolithic:
                with self.recorder.optional("recomputation"):
                    if why := seams.lacking(*seams.RECOMPUTATION):
                        self.recorder.without("recomputation", f"this vLLM's kernels are out of reach, since {why}")
                    elif rule := rule_of(layer.runner):
                        rules[row] = rule
        return rules

    def _report_unseen(self, rules: dict[int, RoutingRule]) -> None:
        unseen: dict[str, list[int]] = {NO_RULE: [], FUSED: [], UNKNOWN: []}
        for row, layer in enumerate(self._layers):
            if not layer.has_router and not takes_capture(layer):
                unseen[UNKNOWN if layer.source is None else FUSED].append(layer.number)
            elif layer.has_router and layer.runner.is_monolithic and row not in rules:
                unseen[NO_RULE].append(layer.number)
        for remedy, numbers in unseen.items():
            self.recorder.unseen(numbers, remedy)

    def _warm_up_unrecorded(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        # Warm-up sends made-up requests down the path of real ones.
        self._warm = False
        try:
            return original(*args, **kwargs)
        finally:
            self._warm = True
            self._report_checkable()

    def _close_then_shut_down(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        # A worker may end without running its exit handlers, and would then seem to have been killed.
        self.recorder.abandon()
        self.recorder.publish_soon()
        return original(*args, **kwargs)

    def _report_checkable(self) -> None:
        with self.recorder.optional("checks"):
            self.recorder.reports.checkable = checkable(self._worker, self._position, self._device, self._reloads)

    def _reload_then_relabel(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._reloads += 1
        self._report_checkable()
        with self.recorder.optional("reloads"):
            if (model := self.recorder.identity.model).digests:
                served, config = self._worker.get_model(), self._worker.vllm_config.model_config
                self.recorder.relabel(with_digests(model, served, config, self._layers))
        return result

    def _recorded(self, original: Method) -> Method:
        execute = seams.EXECUTE.target

        def execute_model(*args: Any, **kwargs: Any) -> Any:
            begun, returned = None, False
            # An idle data-parallel replica keeps in step with the others by dummy runs.
            if self._warm and execute.argument("dummy_run", args, kwargs):
                self.recorder.enter(0)
            elif self._warm:
                begun = self._begin(execute.argument("scheduler_output", args, kwargs))
            try:
                output, returned = original(*args, **kwargs), True
            finally:
                self.recorder.leave(timed=returned)
            if begun is not None:
                with self.recorder.guard:
                    self._end(*begun)
            return output

        return execute_model

    def _begin(self, scheduled: Any) -> tuple[Staging, Step, int, Mapping[str, int] | None] | None:
        with self.recorder.guard:
            if (update := update_of(scheduled)) and self._tuner:
                self._tuner.apply(update, self._steps)
            if tokens := scheduled.total_num_scheduled_tokens:
                self._steps += 1
                requests = getattr(scheduled, "num_scheduled_tokens", ())
                checking = PREFIX in "".join(requests)
                self.recorder.enter(tokens, checking=checking)
                # A request that is decoding has one token and its drafts.
                drafts = sum(map(len, getattr(scheduled, "scheduled_spec_decode_tokens", {}).values()))
                of_prompts = tokens - len(requests) - drafts
                if self._staging and (
                    step := self._staging.begin(tokens, of_prompts, timed=self._position.leads, checking=checking)
                ):
                    return self._staging, step, tokens, scheduled.num_scheduled_tokens if checking else None
        return None

    def _end(self, staging: Staging, step: Step, tokens: int, requests: Mapping[str, int] | None) -> None:
        """`requests` are the tokens scheduled for each, if one of them is a check."""
        # What holds if the runner's batch cannot be read. No row of the logits is then known to be a real token's.
        phase, own, sampled, inputs = MIXED, self._position.share(tokens), range(0), None
        with self._optional_logits:
            if (rows := self._batches.rows(tokens)) is None:
                return
            tokens = rows.tokens
            sampled = own = self._position.share(rows.padded)
            if rows.microbatched:
                sampled = self._position.share(rows.padded // self._parallel.num_ubatches)
            own = range(own.start, min(own.stop, tokens))
            inputs = rows.inputs[own.start : own.stop]
        with self._optional_phase:
            phase = self._batches.phase(checking=bool(requests))
        checks: list[CheckRows] = []
        if requests:
            with self.recorder.optional("checks"):
                checks = [check.within(own, own.start) for check in self._batches.checks(requests)]
            if any(check.position == 0 for check in checks):  # Free memory changes as the engine serves.
                self._report_checkable()
        known: dict[str, Any] = {"scheduled": len(own), "inputs": inputs, "first_row": own.start}
        if phase != DECODE and self._position.shard == 0 and self._parallel.prefill_context_parallel_size == 1:
            with self.recorder.optional("positions"):
                known["positions"] = self._batches.positions(tokens)
        staging.end(step, phase, tokens, len(sampled), start=sampled.start, checks=checks, **known)
