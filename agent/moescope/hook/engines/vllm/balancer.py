"""Has vLLM's balancer move the experts to where the agent has planned them, in place of what its own policy says."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import torch

from moescope.hook.engines.vllm import seams
from moescope.hook.override import Method, intercept
from moescope.hook.placement.orders import ELASTIC, PIPELINE, Orders, refuse, shared_store
from moescope.hook.recording.recorder import Recorder
from moescope.routing.placement import Placement

_STATIC = "its `--eplb-config` has `rebalance` off, so it has no buffers to move experts through"


def follow_orders(balancer: Any, served: Any, rows: list[int], placement: Placement, recorder: Recorder) -> None:
    """`balancer` is the EplbState. `served` is its state of the served model, in which the layers have `rows`."""
    if lacking := seams.lacking(*seams.BALANCER):
        refuse(recorder, f"this vLLM's balancer is out of reach, since {lacking}")
        return
    parallel = balancer.parallel_config
    refusals = (
        not seams.rebalances(parallel) and _STATIC,
        parallel.enable_fault_tolerance and ELASTIC,
        parallel.pipeline_parallel_size > 1 and PIPELINE,
    )
    if why := next(filter(None, refusals), ""):
        refuse(recorder, why)
        return
    nodes, groups = seams.NODE_COUNT.target.value(), served.model.num_expert_groups or 1
    _StandIn(served, rows, Orders(recorder, shared_store(), placement, nodes, groups)).wrap(balancer)


class _StandIn:
    """An order waits while a rearrangement is in progress, so vLLM's thread finds the same one on every rank."""

    def __init__(self, served: Any, rows: list[int], orders: Orders) -> None:
        self._served = served
        self._rows = rows
        self._orders = orders
        self._moving = False  # the rearrangement is for an order, and not one that vLLM has scheduled

    def wrap(self, balancer: Any) -> None:
        intercept(balancer, seams.BALANCER_STEP.target.name, self._step)
        intercept(balancer, seams.REARRANGE.target.name, self._rearrange)
        # In async mode the policy itself is a copy in a subprocess, so its caller is wrapped.
        target = seams.ASYNC_POLICY.target
        original = target.value

        @functools.wraps(original)
        def run_policy(*args: Any, **kwargs: Any) -> Any:
            state, old = (target.argument(name, args, kwargs) for name in seams.ASYNC_POLICY.takes)
            return original(*args, **kwargs) if (table := self._table(state, old)) is None else table

        setattr(target.owner, target.name, run_policy)

    def _step(self, original: Method, balancer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(balancer, *args, **kwargs)
        if seams.BALANCER_STEP.target.argument("is_profile", (balancer, *args), kwargs):
            return result
        busy = any(state.rebalanced for state in balancer.model_states.values())
        if self._moving and not busy:
            self._moving = False
            self._orders.moved()
        if (order := self._orders.step(busy=busy)) and order.slots is not None:
            self._moving = True
            balancer.expert_rearrangement_step = 0
            balancer.rearrange()
        return result

    def _rearrange(self, original: Method, balancer: Any, *args: Any, **kwargs: Any) -> Any:
        if balancer.is_async or not self._orders.in_force.source:
            return original(balancer, *args, **kwargs)
        policy, states = balancer.policy, iter(balancer.model_states.values())

        def rebalance_experts(*given: Any) -> Any:
            """It is called for each model in turn, and in every release the old table comes last."""
            table = self._table(next(states), given[-1])
            return policy.rebalance_experts(*given) if table is None else table

        balancer.policy = SimpleNamespace(rebalance_experts=rebalance_experts)
        try:
            return original(balancer, *args, **kwargs)
        finally:
            balancer.policy = policy

    def _table(self, state: Any, old: torch.Tensor) -> torch.Tensor | None:
        """The model's next table of experts [layers, slots], or None to leave that to vLLM's policy."""
        order = self._orders.in_force
        # A draft model stays with that policy, but vLLM has recorded its load only ahead of a scheduled rearrangement.
        if not order.source or (state is not self._served and not self._moving):
            return None
        try:
            table = old.clone()
            if state is self._served and self._moving:
                table[self._rows] = table.new_tensor(order.slots)
        except Exception as error:
            self._orders.failed(error)
            return None
        return table
