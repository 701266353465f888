"""One SGLang scheduler's hook: taps the layers, and bounds the steps at the model runner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch

from moescope.exchange.checks import PREFIX
from moescope.hook.engines.sglang import seams
from moescope.hook.engines.sglang.balancer import follow_orders
from moescope.hook.engines.sglang.checks import checkable, checks_in
from moescope.hook.engines.sglang.layers import SglangLayer, describe, ids_are_slots, read_placement, with_digests
from moescope.hook.engines.sglang.paging import PagedExperts, is_paged
from moescope.hook.engines.sglang.ranks import OwnRows, SglangRank, label
from moescope.hook.engines.sglang.rules import route_limits, routing_rule
from moescope.hook.engines.sglang.steering import FUSED, SglangSteering, refuse_everything
from moescope.hook.facts import identify
from moescope.hook.override import override
from moescope.hook.recording.checks import CheckRows
from moescope.hook.recording.excerpts import Positions
from moescope.hook.recording.recomputation import RoutingRule
from moescope.hook.recording.recorder import Recorder, Step
from moescope.hook.recording.signatures import signatures
from moescope.hook.recording.staging import Staging
from moescope.routing.steps import DECODE, MIXED, PREFILL

UNSEEN = (
    "They choose their experts out of the hook's reach, or in a kernel whose rule it does not know. To see them, serve "
    "with `--moe-runner-backend flashinfer_trtllm_routed` or `triton`, and without a fused gate or megakernel."
)
CONTEXT_PARALLEL = "Prompts are not counted under context parallelism, since their tokens have no one owner."

_GRAPH_TOKENS = 8192  # no decode graph is wider
_WARM_UP_TOKENS = 8
_CACHE = "the paged experts' hits"


class _Begun(NamedTuple):
    """What is read of a batch before SGLang pads it in place."""

    step: Step | None = None  # None if the pass is only timed
    phase: int = MIXED
    tokens: int = 0
    inputs: torch.Tensor | None = None
    checks: Sequence[CheckRows] = ()
    positions: Positions | None = None


class SglangHook:
    """Make it after the model is loaded and before any graph is captured. No method raises."""

    def __init__(self, runner: Any, layers: list[SglangLayer], absent: Mapping[str, str]) -> None:
        """`absent` says why this release cannot have some of seams.PARTS."""
        self.runner = runner
        self.moved = True  # the experts, since the placement was last read
        self.reloaded = runner.startup_weight_load is not None  # the weights, since their digests were taken
        self.rows: OwnRows | None = None  # None if this rank owns no tokens
        self.steering: SglangSteering | None = None
        self._layers = layers
        self._reloads = 0
        self._is_paged = all(is_paged(layer.experts.quant_method) for layer in layers)
        self._paged: PagedExperts | None = None
        self._position = at = SglangRank.here(runner)
        self._device = device = torch.empty(0, device=runner.device).device
        self._probe_prefix = seams.PROBE_PREFIX.target.value
        self._warm_up: str | None = "" if seams.call(seams.SERVING).skip_server_warmup else None
        parallel = seams.call(seams.PARALLEL)
        self._split_prompts = parallel.attn_cp_size > 1
        self._rules: dict[int, RoutingRule] = {}
        runs = (list(run) for gap, run in groupby(range(len(layers)), lambda row: layers[row].gap) if gap)
        self._gapped = [slice(rows[0], rows[-1] + 1) for rows in runs]  # runs of layers with the same gaps in their ids
        model, absent, self._slots = describe(runner, layers), dict(absent), None
        try:
            if "placement" not in absent and (placement := read_placement(model)):
                self._slots = placement.slots.shape[1]
        except Exception as error:
            absent["placement"] = f"{type(error).__name__}: {error}"
        # Where counts would be wrong without a part, there are none.
        for part, needed in (("placement", ids_are_slots()), ("microbatches", seams.call(seams.OVERLAPS))):
            if needed and part in absent:
                raise LookupError(f"counting needs the {part} here, but {absent[part]}")
        for row, layer in enumerate(layers):
            layer.mark(row)
        peers = {"replica": at.replica * at.groups + at.group, "lockstep": at.replica}
        identity = identify(model, "sglang", [device], label(), rank=at.rank, ranks=at.ranks, home=at.home, **peers)
        remedy = CONTEXT_PARALLEL if self._split_prompts else UNSEEN
        limits = [route_limits(layer, runner.model_config) for layer in layers]
        first_stage = parallel.pp_rank == 0
        self.recorder = Recorder(
            identity, device, slots=self._slots, remedy=remedy, limits=limits, first_stage=first_stage
        )
        for part, why in absent.items():
            self.recorder.without(part, why)
        self._wants_logits = self._has("logits")
        with self.recorder.guard:
            self._follow_placement()
            if at.owns_tokens:
                self._prepare_counting()
        # Under plain tensor parallelism each rank has the same work in the experts, and waits for no other there.
        if layers[-1].experts.moe_tp_size > 1 and parallel.moe_ep_size == 1 and not seams.is_scattered():
            with self.recorder.optional("the experts' time"):
                override(layers[-1].experts, "run_moe_core", self.recorder.time_experts)
        if self._has("placement") and self._has("live placement"):
            with self.recorder.optional("live placement"):
                follow_orders(runner, at, self.recorder)
        if self._has("steering"):
            with self.recorder.optional("steering"):
                self.steering = SglangSteering(runner, layers, self.recorder, at, device)
        if self.steering is None:
            refuse_everything(self.recorder)

    def tap(self, row: int, output: Any, *, logits: bool = True) -> None:
        """`output` is a StandardTopKOutput. It may run inside a graph."""
        if self.rows is not None:
            try:
                self.rows.stage(row, output.topk_ids, output.router_logits if logits and self._wants_logits else None)
            except Exception as error:
                self.recorder.fail(error)

    def tap_logits(self, row: int, logits: torch.Tensor) -> None:
        """As `tap`, where the kernel is left to choose. If ids follow in the same pass, they count instead."""
        if self.rows is not None and row in self._rules:
            try:
                self.rows.stage(row, None, logits)
            except Exception as error:
                self.recorder.fail(error)

    def bypassed(self) -> None:
        """A layer has chosen its experts without `select_experts`."""
        if self.steering:
            self.steering.refuse(FUSED)

    def report_checkable(self, *, reloaded: bool = False) -> None:
        """Call it only once the scheduler has taken its memory."""
        self._reloads += reloaded
        if self._has("checks"):
            with self.recorder.optional("checks"):
                self.recorder.reports.checkable = checkable(self.runner, self._position, self._device, self._reloads)

    def admit(self, request: Any) -> None:
        """The server warms up with an ordinary request, which only its place and its shape give away."""
        if self._warm_up is None:
            with self.recorder.optional("warm-up detection"):
                if not request.rid.startswith((self._probe_prefix, PREFIX)):
                    shape = request.sampling_params.max_new_tokens, request.sampling_params.top_k
                    self._warm_up = request.rid if shape == (_WARM_UP_TOKENS, 1) else ""

    def begin(self, batch: Any) -> _Begun:
        """Before the pass over a ForwardBatch. `end` takes what it gives."""
        with self.recorder.guard:
            self._follow_placement()
            self._follow_weights()
            mode, probing = batch.forward_mode, self._only_probes(batch.rids)
            tokens = 0 if mode.is_idle() else seams.TOKENS.of(batch) or 0
            checking = probing or PREFIX in "".join(batch.rids or ())
            self.recorder.enter(tokens, int(batch.seq_lens_sum or 0), checking=checking)
            if self.rows is None:
                return _Begun()
            self.rows.begin(batch)
            if probing or not tokens:
                return _Begun()
            staging, checks = self._staging, self._checks(batch, tokens)
            if tokens > staging.ids.shape[1]:  # Too long for any graph, so it can have buffers of its own.
                staging = Staging(self.recorder, tokens, self._device, rules=self._rules)
            phase = self._phase(mode)
            step = staging.begin(tokens, tokens * (phase != DECODE), timed=self._position.leads, checking=bool(checks))
            if step is None:
                return _Begun()
            self.rows.staging = staging
            if self._is_paged and not checks:
                self._read_residents()
            # A prompt that came as vectors has made-up ids.
            inputs = batch.input_ids if batch.input_embeds is None else signatures(batch.input_embeds)
            return _Begun(step, phase, tokens, inputs, checks, self._positions(batch, phase, tokens))
        return _Begun()

    def end(
        self,
        step: Step | None,
        phase: int,
        tokens: int,
        inputs: torch.Tensor | None,
        checks: Sequence[CheckRows],
        positions: Positions | None,
    ) -> None:
        self.recorder.leave()
        if step is None:
            return
        with self.recorder.guard:
            assert self.rows is not None
            staging, self.rows.staging = self.rows.staging, self._staging
            share, counted, sampled = self.rows.end(tokens)
            if self._split_prompts and phase != DECODE:
                counted = sampled = 0
            for run in self._gapped:  # Here it takes a few kernels a step, rather than a few in every layer.
                ids = staging.written_ids(counted)[run]
                ids.copy_(self._layers[run.start].without_gaps(ids))
            inputs = None if inputs is None else inputs[share.start : share.stop]
            checks = [check.within(share, 0) for check in checks]
            in_order = counted == len(share)
            if not in_order:
                checks = [check._replace(position=None) for check in checks]
            sampled = sampled if self._wants_logits else 0
            known: dict[str, Any] = {"scheduled": len(share), "inputs": inputs, "positions": positions}
            if self._paged and not checks and self._has(_CACHE):
                with self.recorder.optional(_CACHE):
                    known["cache"] = self._paged.end(staging.written_ids(counted))
            staging.end(step, phase, counted, sampled, checks=checks, first_row=0 if in_order else None, **known)
            self._follow_placement()

    def _read_residents(self) -> None:
        if self._has(_CACHE):
            with self.recorder.optional(_CACHE):
                if self._paged is None:
                    methods = [layer.experts.quant_method for layer in self._layers]
                    self._paged = PagedExperts(methods, self.recorder.identity.model.experts, self._device)
                    self.recorder.reports.cache = self._paged.status()
                self._paged.begin()

    def _positions(self, batch: Any, phase: int, tokens: int) -> Positions | None:
        """Those of a batch of prompts. Rotary ones for images are kept apart from them, and drafts form trees."""
        if phase != DECODE and self._position.shard == 0 and self._has("phase"):
            with self.recorder.optional("positions"):
                lengths, drafts = batch.extend_seq_lens_cpu, getattr(batch.spec_info, "positions", None)
                if lengths is not None and sum(lengths) == tokens and batch.positions is not None and drafts is None:
                    # A copy, since scoring several items at once rewrites them in place, on purpose.
                    return Positions(batch.positions[:tokens].clone(), list(accumulate(lengths)))
        return None

    def _checks(self, batch: Any, tokens: int) -> list[CheckRows]:
        if PREFIX in "".join(batch.rids or ()) and self._has("checks"):
            with self.recorder.optional("checks"):
                checks = checks_in(batch, tokens)
                if any(check.position == 0 for check in checks):  # Free memory changes as the engine serves.
                    self.report_checkable()
                return checks
        return []

    def _has(self, part: str) -> bool:
        return part not in self.recorder.reports.unavailable

    def _prepare_counting(self) -> None:
        unseen = [layer.number for layer in self._layers if layer.router is None]
        # A kernel sends a token to the slot that has its logit's number, so it cannot route among redundant experts.
        if self._has("recomputation") and self._slots in (None, self.recorder.identity.model.experts):
            with self.recorder.optional("recomputation"):
                rules = {row: routing_rule(layer) for row, layer in enumerate(self._layers) if layer.routes_in_kernel}
                self._rules = {row: rule for row, rule in rules.items() if rule}
        execution = seams.call(seams.EXECUTION)
        captured = execution.graph.cuda_graph_config.prefill.bs or ()
        tokens = max(_GRAPH_TOKENS, seams.call(seams.SCHEDULE).chunked_prefill_size or 0, *captured)
        replayed = self._device.type != "cpu" or execution.graph.enable_torch_compile
        # Under symmetric memory SGLang routes inside a pool that must stay the same on all ranks.
        defers = not execution.comm.enable_symm_mem
        self._staging = Staging(
            self.recorder, tokens, self._device, replayed=replayed, defers=defers, rules=self._rules
        )
        self.rows = OwnRows(self._position, self._staging)
        self.recorder.unseen(unseen, UNSEEN)  # A layer without a rule may yet give ids, so it is named if it does not.

    def _phase(self, mode: Any) -> int:
        if not self._has("phase") or mode.is_mixed():
            return MIXED
        return DECODE if mode.is_decode() or mode.is_target_verify() else PREFILL

    def _only_probes(self, requests: list[str] | None) -> bool:
        """An idle server answers each health probe with the same token, which would look like a collapsed router."""
        return bool(requests) and all(
            request == self._warm_up or request.startswith(self._probe_prefix) for request in requests or ()
        )

    def _follow_placement(self) -> None:
        """SGLang's balancer moves experts at the end of a pass, whose ids still follow the old placement."""
        if self.moved:
            self.moved = False
            if not self._has("placement") or (placement := read_placement(self.recorder.identity.model)) is None:
                return
            if placement.slots.shape[1] != self._slots:
                raise RuntimeError("elastic scaling changed the number of expert slots; restart to watch again")
            self.recorder.place(placement)

    def _follow_weights(self) -> None:
        """Weights may come in hundreds of calls, so the routers are read once, before the first step that uses them."""
        if self.reloaded:
            self.reloaded = False
            with self.recorder.optional("reload detection"):
                self.recorder.relabel(with_digests(self.recorder.identity.model, self.runner, self._layers))
