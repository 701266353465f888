"""One SGLang scheduler's hook: taps the layers, and bounds the steps at the model runner."""

from __future__ import annotations

from itertools import groupby
from typing import Any

import torch
from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule, get_serving

from moescope.hook.engines.sglang.layers import SglangLayer, describe, read_placement
from moescope.hook.engines.sglang.ranks import OwnRows, SglangRank, label
from moescope.hook.engines.sglang.steering import SglangSteering
from moescope.hook.facts import identify
from moescope.hook.recording.recorder import Recorder, Step
from moescope.hook.recording.staging import Staging
from moescope.routing.steps import DECODE, MIXED, PREFILL

FUSED = (
    "Their kernel keeps its choice of experts to itself, and watching never picks a slower one. To see them, serve "
    "with `--moe-runner-backend flashinfer_trtllm_routed` or `triton`, and without a fused gate or megakernel."
)
CONTEXT_PARALLEL = "Prompts are not counted under context parallelism, since their tokens have no one owner."

_GRAPH_TOKENS = 8192  # no decode graph is wider
_WARM_UP_TOKENS = 8


class SglangHook:
    """Make it after the model is loaded and before any graph is captured. No method raises."""

    def __init__(self, runner: Any, layers: list[SglangLayer]) -> None:
        self.runner = runner
        self.moved = True  # the experts, since the placement was last read
        self.steering: SglangSteering | None = None
        self._layers = layers
        self._position = at = SglangRank.here()
        self._device = device = torch.empty(0, device=runner.device).device
        model = describe(runner, layers)
        identity = identify(model, "sglang", [device], label(), rank=at.rank, ranks=at.ranks, home=at.home)
        placement = read_placement(model)
        self._slots = placement.slots.shape[1] if placement else None
        self._split_prompts = get_parallel().attn_cp_size > 1
        remedy = CONTEXT_PARALLEL if self._split_prompts else FUSED
        self.recorder = Recorder(identity, device, slots=self._slots, remedy=remedy)
        self._rows: OwnRows | None = None
        runs = (list(run) for gap, run in groupby(range(len(layers)), lambda row: layers[row].gap) if gap)
        self._gapped = [slice(rows[0], rows[-1] + 1) for rows in runs]  # runs of layers with the same gaps in their ids
        self._warm_up: str | None = "" if get_serving().skip_server_warmup else None
        with self.recorder.guard:
            self._follow_placement()
            if at.owns_tokens:
                captured = get_exec().graph.cuda_graph_config.prefill.bs or ()
                tokens = max(_GRAPH_TOKENS, get_schedule().chunked_prefill_size or 0, *captured)
                self._staging = Staging(self.recorder, tokens, device)
                self._rows = OwnRows(at, self._staging)
                self.recorder.unseen([layer.number for layer in layers if layer.router is None], FUSED)
            for row, layer in enumerate(layers):
                if layer.router is not None:  # A draft model's routers get no mark.
                    (layer.config or layer.router).moescope_row = row
            self.steering = SglangSteering(runner, layers, self.recorder, device)

    def tap(self, row: int, ids: torch.Tensor, logits: torch.Tensor | None) -> None:
        """It may run inside a graph."""
        if self._rows is not None:
            try:
                self._rows.stage(row, ids, logits)
            except Exception as error:
                self.recorder.fail(error)

    def replay(self, padded: int) -> None:
        if self._rows is not None:
            self._rows.replay(padded)

    def admit(self, request: Any) -> None:
        """The server warms up with an ordinary request, which only its place and its shape give away."""
        if self._warm_up is None and not request.rid.startswith(HEALTH_CHECK_RID_PREFIX):
            sampling = request.sampling_params
            self._warm_up = request.rid if (sampling.max_new_tokens, sampling.top_k) == (_WARM_UP_TOKENS, 1) else ""

    def begin(self, batch: Any) -> tuple[Step, int, int, torch.Tensor | None] | None:
        """The step, its phase, its tokens and their ids, read before SGLang pads the ForwardBatch in place."""
        with self.recorder.guard:
            self._follow_placement()
            mode, tokens = batch.forward_mode, batch.global_num_token_non_padded_cpu
            if self._rows is None or mode.is_idle() or not tokens or self._only_probes(batch.rids):
                return None
            self._rows.begin()
            staging = self._staging
            if tokens > staging.ids.shape[1]:  # Too long for any graph, so it can have buffers of its own.
                staging = Staging(self.recorder, tokens, self._device)
            if (step := staging.begin(tokens, timed=self._position.leads)) is None:
                return None
            self._rows.staging = staging
            phase = MIXED if mode.is_mixed() else DECODE if mode.is_decode() or mode.is_target_verify() else PREFILL
            return (step, phase, tokens, batch.input_ids)
        return None

    def end(self, step: Step, phase: int, tokens: int, inputs: torch.Tensor | None) -> None:
        with self.recorder.guard:
            assert self._rows is not None
            staging, self._rows.staging = self._rows.staging, self._staging
            share, counted, sampled = self._rows.end(tokens)
            if self._split_prompts and phase != DECODE:
                counted = sampled = 0
            for run in self._gapped:  # Here it takes a few kernels a step, rather than a few in every layer.
                ids = staging.ids[run, :counted]
                ids.copy_(self._layers[run.start].without_gaps(ids))
            inputs = None if inputs is None else inputs[share.start : share.stop]
            staging.end(step, phase, counted, sampled, scheduled=len(share), inputs=inputs)
            self._follow_placement()

    def _only_probes(self, requests: list[str] | None) -> bool:
        """An idle server answers each health probe with the same token, which would look like a collapsed router."""
        return bool(requests) and all(
            request == self._warm_up or request.startswith(HEALTH_CHECK_RID_PREFIX) for request in requests or ()
        )

    def _follow_placement(self) -> None:
        """SGLang's balancer moves experts at the end of a pass, whose ids still follow the old placement."""
        if self.moved:
            self.moved = False
            if (placement := read_placement(self.recorder.identity.model)) is None:
                return
            if placement.slots.shape[1] != self._slots:
                raise RuntimeError("elastic scaling changed the number of expert slots; restart to watch again")
            self.recorder.place(placement)
