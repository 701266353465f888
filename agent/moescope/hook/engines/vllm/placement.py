"""Which of vLLM's experts sit on which GPU, at the start and after each move by its balancer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from moescope.hook.engines.vllm import seams
from moescope.hook.engines.vllm.balancer import follow_orders
from moescope.hook.override import call_after
from moescope.hook.recording.recorder import Recorder
from moescope.hook.seams import Target
from moescope.routing.placement import Placement


def follow_placement(runners: Sequence[Any], balancer: Any, recorder: Recorder) -> None:
    """For these MoERunners. `balancer` is vLLM's EplbState, if it has one."""
    config = runners[0].moe_config
    devices, experts = config.moe_parallel_config.ep_size, config.num_logical_experts
    if devices == 1 or config.num_experts < experts:  # In the second case, constants stand in for some experts.
        return
    if balancer is None:
        placement = Placement.in_order(len(runners), experts, devices)
        if runners[0].expert_placement_strategy == "round_robin":
            dealt = np.arange(placement.slots.shape[1]).reshape(-1, devices).T.ravel()
            placement = Placement(np.tile(np.where(dealt < experts, dealt, -1), (len(runners), 1)), devices)
        recorder.place(placement)
        return
    if why := seams.lacking(*seams.PLACEMENT):
        recorder.without("placement", f"this vLLM's balancer cannot be followed, since {why}")
        return
    for state in balancer.model_states.values():
        if runners[0] in (balanced := list(state.model.moe_layers)):
            rows = [balanced.index(runner) for runner in runners]
            placement = _follow_moves(state, rows, devices, recorder)
            with recorder.optional("live placement"):
                follow_orders(balancer, state, rows, placement, recorder)
            return
    recorder.without("placement", "vLLM's balancer does not list the served model's layers")


def _follow_moves(state: Any, rows: list[int], devices: int, recorder: Recorder) -> Placement:
    """Returns the placement at the start."""
    slots = state.physical_to_logical_map.cpu().numpy().copy()
    recorder.place(first := Placement(slots[rows], devices))

    def committed(commit: Target, *args: Any, **kwargs: Any) -> None:
        # A draft model has a state of its own. After a move that was missed, the table is no longer known.
        if all(each is not state for each in (*args, *kwargs.values())) or "placement" in recorder.reports.unavailable:
            return
        placement = None
        with recorder.optional("placement"):
            layer = commit.argument("layer", args, kwargs, slice(None))
            # The new map is still on the host here, so reading it waits for nothing.
            slots[layer] = commit.argument("new_physical_to_logical_map", args, kwargs).tolist()
            placement = Placement(slots[rows], devices)
        recorder.place(placement)

    for seam in seams.COMMITS:
        call_after(seam.target.owner, seam.target.name, partial(committed, seam.target))
    return first
