"""Steering in SGLang: around its router, and through the broadcast that brings every rank the same requests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.environ import envs
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe import topk
from sglang.srt.runtime_context import get_parallel
from torch import Tensor
from torch.distributed import distributed_c10d

from moescope.exchange.tuning import ScheduleReader, TuningUpdate
from moescope.hook.engines.sglang.layers import SglangLayer
from moescope.hook.recording.recorder import Recorder
from moescope.hook.steering.router import Steering, armed
from moescope.hook.steering.tuner import Tuner
from moescope.routing.actions import ROUTER_ACTIONS

DATA_PARALLEL = (
    "under data parallelism SGLang's schedulers share no order of steps, so they cannot switch together; "
    "serve without --dp-size and --attn-dp-size to steer"
)
FUSED = "some layers choose their experts inside a fused kernel; serve with --moe-runner-backend triton to steer"
UNARMED_RANKS = (
    "not every rank is armed alike; install moescope and set MOESCOPE_DIR and MOESCOPE_STEERING on every node"
)


class SglangSteering:
    """One rank's part. Make it before graphs are captured, and `start` it after.

    Where routing can change, the first rank reads the schedule and broadcasts each update. Elsewhere each rank reads it
    itself, since a pause or a dry run need not start on the same step in all ranks.
    """

    def __init__(self, runner: Any, layers: list[SglangLayer], recorder: Recorder, device: torch.device) -> None:
        self._refusal = _refusal(layers)
        self.namespace = ""  # of the prefix cache, so that no request reuses KV computed under another tuning
        self._runner = runner
        self._layers = layers
        self._recorder = recorder
        self._model = recorder.identity.model
        self._device = device
        self._reader: ScheduleReader | None = None
        self._steering = None
        if armed() and not self._refusal:
            self._steering = Steering(self._model, device, self._select, armed())
            distributed_c10d._get_default_store().add(self._armed_key(recorder.identity.rank), 1)

    def start(self, since: float) -> None:
        identity = self._recorder.identity
        # A rank without the plugin would stop at a message that it does not know, and an unarmed one would route
        # differently. The ranks have met in collectives since they said that they are armed, so all find the same.
        keys = [self._armed_key(rank) for rank in range(identity.ranks)]
        if self._steering and not distributed_c10d._get_default_store().check(keys):
            self._refusal = UNARMED_RANKS
        refusals = dict.fromkeys(ROUTER_ACTIONS, self._refusal) if self._refusal else None
        select = self._select if any(layer.config for layer in self._layers) else None
        self._tuner = Tuner(self._recorder, self._steering, select=select, refusals=refusals)
        self._together = self._steering is not None and not self._refusal
        if identity.rank == 0 or not self._together:
            self._reader = ScheduleReader(self._recorder.folder, self._tuner.address, since=since)

    def outgoing(self) -> TuningUpdate | None:
        """Call it before each broadcast of requests. Returns what has to go with them."""
        update = self._reader.poll() if self._reader else None
        if update is None or self._together:
            return update
        self.apply(update)
        return None

    def apply(self, update: TuningUpdate) -> None:
        # With the overlap scheduler, a step may be running on its own stream. Neither wait holds up the host.
        streams = self._device.type != "cpu" and self._together
        if streams:
            ours, theirs = torch.get_device_module(self._device).current_stream(), self._runner.forward_stream
            ours.wait_stream(theirs)
        self._tuner.apply(update, self._runner.forward_pass_id + 1)
        if streams:
            theirs.wait_stream(ours)
        routing = self._tuner.tuning.only(*ROUTER_ACTIONS)
        self.namespace = f"moescope-{routing.digest}" if routing.actions else ""

    def bypassed(self) -> None:
        """Some pass has chosen experts without `route`. Graph captures show that on every rank, before `start`."""
        self._refusal = self._refusal or FUSED

    def route(self, row: int, select: Callable[..., Any], hidden: Tensor, logits: Tensor, **known: Any) -> Any:
        """`select_experts`, steered. It may run inside a graph."""
        if (steering := self._steering) is None:
            return select(hidden, logits, **known)
        if (partials := known.pop("router_logits_partials", None)) is not None:
            topk.rocm_router_reduce_partials(partials, logits)
        tempered = biased = logits
        try:
            tempered, biased = steering.shape(row, logits)
        except Exception as error:  # Every rank has the same shapes, so all of them stop steering together.
            self._give_up(steering, row, error)
        output = select(hidden, biased, **known)
        if "bias" not in steering.running[row]:
            return output
        try:
            weights, ids = (part[:, : self._model.top_k] for part in (output.topk_weights, output.topk_ids))
            ids = self._logical(row, ids, mapped=known.get("expert_location_dispatch_info") is not None)
            weights.copy_(steering.reweigh(row, weights, ids, tempered, biased))
        except Exception as error:
            self._give_up(steering, row, error)
        # Some routers add a packed copy of the weights, which would still be biased.
        return topk.StandardTopKOutput(output.topk_weights, output.topk_ids, tempered)

    def _armed_key(self, rank: int) -> str:
        return f"moescope/{self._steering and self._steering.actions}/{rank}"

    def _give_up(self, steering: Steering, row: int, error: Exception) -> None:
        steering.running[row] = ()
        self._refusal = f"this model's router cannot be steered ({type(error).__name__})"
        self._recorder.fail(error)

    def _logical(self, row: int, ids: Tensor, *, mapped: bool) -> Tensor:
        ids = self._layers[row].without_gaps(ids)
        if not mapped:
            return ids
        # SGLang's balancer rewrites this map in place, so a graph follows it.
        logical = get_global_expert_location_metadata().physical_to_logical_map[self._layers[row].number]
        return torch.where(ids < 0, ids, logical[ids.long().clamp(0, len(logical) - 1)])

    def _select(self, row: int, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's router with logical ids, kept from SGLang's own balancer and its capture of routes."""
        config = replace(  # A copy has no mark, so the hook lets it through.
            self._layers[row].config,
            top_k=self._model.top_k,
            shared_experts=SharedExpertsConfig(),
            torch_native=True,
            allow_routed_experts_capture=False,
        )
        with get_global_expert_distribution_recorder().disable_this_region():
            output = topk.select_experts(logits, logits, config)
        return output.topk_weights, output.topk_ids


def _refusal(layers: list[SglangLayer]) -> str:
    if get_parallel().num_dp_ranks > 1:
        return DATA_PARALLEL
    fused = (
        layer.router is None or (layer.config and layer.config.output_format == topk.TopKOutputFormat.BYPASSED)
        for layer in layers
    )
    return FUSED if any(fused) or envs.SGLANG_OPT_DEEPGEMM_MEGA_GATE.get() else ""
