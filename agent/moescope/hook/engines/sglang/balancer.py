"""Has SGLang's balancer move the experts to where the agent has planned them, and holds back its own policy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from moescope.hook.engines.sglang import seams
from moescope.hook.engines.sglang.layers import read_placement
from moescope.hook.engines.sglang.ranks import SglangRank
from moescope.hook.override import Method, intercept
from moescope.hook.placement.orders import ELASTIC, PIPELINE, Orders, refuse, shared_store
from moescope.hook.recording.recorder import Recorder

_REPLICAS = "each of its `--dp-size` replicas has a placement of its own"
_BLIND_ROUTERS = (
    "before SGLang 0.5.23, some models' routers follow a moved expert only with an all-to-all backend; "
    "serve with --moe-a2a-backend, or upgrade"
)
_DONE = object()


def follow_orders(runner: Any, position: SglangRank, recorder: Recorder) -> None:
    """For a ModelRunner. Without `--enable-eplb` it does nothing."""
    if runner.eplb_manager is None:
        return
    parallel = seams.call(seams.PARALLEL)
    refusals = (
        seams.call(seams.EXECUTION).moe.elastic_ep_backend and ELASTIC,
        parallel.pp_size > 1 and PIPELINE,
        position.replicas > 1 and _REPLICAS,
        not seams.FINDS_SLOTS.exists and seams.call(seams.ALL_TO_ALL).is_none() and _BLIND_ROUTERS,
    )
    if why := next(filter(None, refusals), ""):
        refuse(recorder, why)
    elif placement := read_placement(recorder.identity.model):
        groups = seams.call(seams.EXPERT_GROUPS, runner.model_config).num_groups or 1
        orders = Orders(recorder, shared_store(), placement, parallel.nnodes, groups)
        _StandIn(runner, recorder.identity.model.layers, orders).wrap(runner.eplb_manager)


class _StandIn:
    def __init__(self, runner: Any, layers: tuple[int, ...], orders: Orders) -> None:
        self._runner = runner
        self._layers = list(layers)
        self._orders = orders
        self._move: Iterator[None] | None = None  # SGLang's generator, which may take a pass for each chunk of layers
        self._moved = False

    def wrap(self, manager: Any) -> None:
        intercept(manager, seams.BALANCER_STEP.target.name, self._step)
        intercept(manager, seams.BALANCER_POLICY.target.name, self._locations)
        intercept(manager, seams.BALANCER_THRESHOLD.target.name, self._is_needed)

    def _step(self, original: Method, manager: Any, *args: Any, **kwargs: Any) -> Any:
        if self._moved:  # The hook has read the new placement at the start of this pass.
            self._moved = False
            self._orders.moved()
        if (order := self._orders.step(busy=self._move is not None)) and order.source:
            manager.reset_generator()  # A move of its own may stop between two chunks, since each layer is then whole.
            self._move = None if order.slots is None else manager.rebalance()
        if self._move is not None:
            if next(self._move, _DONE) is _DONE:
                self._move, self._moved = None, True
        elif not self._orders.in_force.source:
            return original(manager, *args, **kwargs)
        return None

    def _is_needed(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        return self._move is not None or original(*args, **kwargs)

    def _locations(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        if self._move is not None:
            try:
                table = seams.call(seams.LOCATIONS).physical_to_logical_map_cpu.clone()  # with rows for dense layers
                table[self._layers] = table.new_tensor(self._orders.in_force.slots)
                return seams.locations_of(self._runner, table)
            except Exception as error:
                self._orders.failed(error)
        return original(*args, **kwargs)
