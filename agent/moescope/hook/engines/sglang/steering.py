"""Steering in SGLang: around its router, and through the broadcast that brings every rank the same requests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

from moescope.exchange.tuning import ScheduleReader, TuningUpdate, address_of
from moescope.hook.engines.sglang import seams
from moescope.hook.engines.sglang.layers import SglangLayer
from moescope.hook.engines.sglang.paging import NO_RESIZING, is_paged
from moescope.hook.engines.sglang.ranks import SglangRank
from moescope.hook.recording.recorder import Guard, Recorder
from moescope.hook.steering.router import Steering, armed
from moescope.hook.steering.tuner import Tuner
from moescope.routing.actions import CACHE_SIZE, PAUSED, ROUTER_ACTIONS
from moescope.routing.tuning import Tuning

NO_COMMON_CHANNEL = (
    "its attention groups route each other's tokens but share no broadcast, so they cannot switch on the same step; "
    "serve with --moe-a2a-backend, or without --enable-dp-attention-local-control-broadcast or SGLANG_RUST_SERVER"
)
FUSED = "some layers choose their experts inside a fused kernel; serve with --moe-runner-backend triton to steer"
UNARMED_RANKS = (
    "not every rank is armed alike; install moescope and set MOESCOPE_DIR and MOESCOPE_STEERING on every node"
)


class SglangSteering:
    """One rank's part. Make it before graphs are captured, and `start` it after. Call its methods under its `guard`.

    Where routing can change, the ranks that share a broadcast switch together: the first of them reads the schedule and
    sends each update. Elsewhere each rank reads it itself, since a pause or a dry run need not start on the same step.
    """

    def __init__(
        self, runner: Any, layers: list[SglangLayer], recorder: Recorder, position: SglangRank, device: torch.device
    ) -> None:
        self.guard = Guard(self._give_up)
        self.together = False  # updates come with the requests
        self.namespace = ""  # of the prefix cache, so that no request reuses KV computed under another tuning
        self._runner = runner
        self._layers = layers
        self._recorder = recorder
        self._model = recorder.identity.model
        self._device = device
        self._reader: ScheduleReader | None = None
        self._tuner: Tuner | None = None
        self._update = TuningUpdate("", Tuning())  # the latest
        parallel = seams.call(seams.PARALLEL)
        local = position.groups > 1 and parallel.enable_dp_attention_local_control_broadcast
        self._peers = position.ranks // position.replicas  # Each replica has its own store, and its own broadcast.
        self._sends = position.leads and parallel.attn_cp_rank == 0 and (local or parallel.attn_dp_rank == 0)
        fused = any(layer.router is None or layer.routes_in_kernel for layer in layers)
        fused = fused or (seams.MEGA_GATE.exists and seams.MEGA_GATE.target.value.get())
        self._refusal = FUSED if fused else NO_COMMON_CHANNEL if local and position.gathered else ""
        self._reported = ""  # the refusal that the tuner has
        self._steering = None
        if armed() and not self._refusal:
            self._steering = Steering(self._model, device, self._select, armed())
            distributed_c10d._get_default_store().add(self._armed_key(position.rank % self._peers), 1)

    def start(self, since: float) -> None:
        # A rank without the plugin would stop at a message that it does not know, and an unarmed one would route
        # differently. The ranks have met in collectives since they said that they are armed, so all find the same.
        if self._steering:
            self.together = distributed_c10d._get_default_store().check([*map(self._armed_key, range(self._peers))])
            if not self.together:
                self.refuse(UNARMED_RANKS)
        if self._sends or not self.together:
            self._reader = ScheduleReader(self._recorder.folder, address_of(*self._recorder.identity.key), since=since)
        self._new_tuner()

    def refuse(self, why: str) -> None:
        """Stops steering before the next step. It may run inside a graph."""
        self._refusal = self._refusal or why

    def outgoing(self) -> TuningUpdate | None:
        """Call it before each broadcast of requests. Returns what has to go with them."""
        if self._refusal != self._reported:
            self._new_tuner()
        update = self._reader.poll() if self._reader else None
        if update is None or self.together:
            return update
        self.apply(update)
        return None

    def apply(self, update: TuningUpdate) -> None:
        self._update = update
        if self.together:  # Even if this rank refuses it, since all must find the same prefixes in their caches.
            routing = update.tuning.only(*ROUTER_ACTIONS)
            self.namespace = f"moescope-{routing.digest}" if routing.actions else ""
        self._tune(update)

    def route(self, row: int, select: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call of `select_experts`, steered. It may run inside a graph."""
        if (steering := self._steering) is None or not steering.running[row]:
            return select(*args, **kwargs)
        target, tempered = seams.SELECT.target, None
        try:
            logits = target.argument("router_logits", args, kwargs)
            kwargs = seams.finish_logits(logits, kwargs)
            tempered, biased = steering.shape(row, logits)
            args, kwargs = target.replaced("router_logits", biased, args, kwargs)
        except Exception as error:  # Ranks that route the same tokens have the same shapes, so they all stop together.
            self._give_up(error)
        output = select(*args, **kwargs)
        if tempered is None or "bias" not in steering.running[row]:
            return output
        try:
            weights, ids = (part[:, : self._model.top_k] for part in (output.topk_weights, output.topk_ids))
            mapped = target.argument("expert_location_dispatch_info", args, kwargs) is not None
            weights.copy_(steering.reweigh(row, weights, self._logical(row, ids, mapped=mapped), tempered, biased))
            # Some routers add a packed copy of the weights, which would still be biased.
            return seams.call(seams.OUTPUT, output.topk_weights, output.topk_ids, tempered)
        except Exception as error:
            self._give_up(error)
            return output

    def _armed_key(self, rank: int) -> str:
        return f"moescope/{self._steering and self._steering.actions}/{rank}"

    def _give_up(self, error: Exception) -> None:
        self.refuse(f"steering has failed in this engine ({type(error).__name__}: {error})"[:500])

    def _new_tuner(self) -> None:
        """One that has the present refusal. What the old one had put in force is undone."""
        self._reported = refusal = self._refusal
        if refusal and self._steering:
            self._recorder.without("steering", refusal)
            self._tune(TuningUpdate("", Tuning()))  # Captured graphs go on reading its buffers.
            self._steering.running[:] = [()] * len(self._layers)
        refusals = dict.fromkeys(ROUTER_ACTIONS, refusal) if refusal else {}
        if is_paged(self._layers[0].experts.quant_method):
            refusals[CACHE_SIZE.name] = NO_RESIZING
        self._tuner = Tuner(
            self._recorder,
            self._steering,
            select=self._select if any(layer.config for layer in self._layers) else None,
            refusals=refusals,
            reads_schedule=self._reader is not None,
        )
        if self._update.id:
            self._tune(self._update)

    def _tune(self, update: TuningUpdate) -> None:
        if self._tuner is None:
            return
        # With the overlap scheduler, a step may be running on its own stream. Neither wait holds up the host.
        streams = self._device.type != "cpu" and self.together
        if streams:
            ours, theirs = torch.get_device_module(self._device).current_stream(), self._runner.forward_stream
            ours.wait_stream(theirs)
        self._tuner.apply(update, self._runner.forward_pass_id + 1)
        if streams:
            theirs.wait_stream(ours)

    def _logical(self, row: int, ids: Tensor, *, mapped: bool) -> Tensor:
        ids = self._layers[row].without_gaps(ids)
        if not mapped:
            return ids
        # SGLang's balancer rewrites this map in place, so a graph follows it.
        logical = seams.call(seams.LOCATIONS).physical_to_logical_map[self._layers[row].number]
        return torch.where(ids < 0, ids, logical[ids.long().clamp(0, len(logical) - 1)])

    def _select(self, row: int, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's router with logical ids, kept from SGLang's own balancer and its capture of routes."""
        config = replace(  # A copy has no mark, so the hook lets it through.
            seams.without_shared_experts(self._layers[row].config),
            top_k=self._model.top_k,
            torch_native=True,
            apply_routed_scaling_factor_on_output=False,  # Only ratios matter, and not every router can apply it.
            allow_routed_experts_capture=False,
        )
        with seams.call(seams.OWN_RECORDER).disable_this_region():
            output = seams.SELECT.target.value(hidden_states=logits, router_logits=logits, topk_config=config)
        return output.topk_weights, output.topk_ids


def refuse_everything(recorder: Recorder) -> None:
    """For a rank that has no steering part, and so reads no schedule."""
    why = f"steering does not work in this SGLang: {recorder.reports.unavailable['steering']}"
    Tuner(recorder, refusals=dict.fromkeys((*ROUTER_ACTIONS, PAUSED.name, "dry_run"), why))
