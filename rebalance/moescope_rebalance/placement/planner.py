"""The placement planner's entry: it checks the request, and plans for one load or for samples of it."""

from __future__ import annotations

import math

import numpy as np

from moescope.errors import MoescopeError
from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope_rebalance.placement import steady, varying
from moescope_rebalance.placement.packing import tally
from moescope_rebalance.placement.swaps import EVEN
from moescope_rebalance.placement.topology import Topology
from moescope_rebalance.placement.verdict import Plan

MAX_WORK = 1 << 29  # layers x slots x slots, which the time to plan grows with
MAX_VARYING_WORK = 1 << 27  # the same for a plan from samples, which takes longer
MAX_VARYING_SLOTS = 2048  # such a plan keeps tables of slots x slots in memory


def plan(
    loads: Array,
    devices: int,
    slots: int | None = None,
    *,
    nodes: int = 1,
    groups: int = 1,
    current: Placement | None = None,
    fresh: bool = False,
    engine: str | None = None,
) -> Plan:
    """A placement for one load [L, E] or for samples of it [S, L, E], in routes. No device holds an expert twice.

    Without `current` it is as balanced as the planner can make it, and is compared with what `engine` starts with. With
    `current` it is at least as balanced as the engines' own planners would make it, in few moves, unless it is to be
    `fresh`. The same arguments always give the same placement.
    """
    samples = _samples(loads)
    _, layers, experts = samples.shape
    if current is not None:
        _check(current, layers, experts, devices)
        if slots is None and current.slots.shape[1] >= experts:
            slots = current.slots.shape[1]
    topology = Topology.of(experts, devices, slots, nodes, groups)
    check_work(layers, topology.slots)
    by_sample = len(samples) > 1 and topology.slots <= most_varying_slots(layers)
    method, load = (varying, samples) if by_sample else (steady, samples.sum(axis=0))
    new = method.fresh(load, topology) if current is None or fresh else method.revised(load, topology, current)
    old = current or Placement.at_start(layers, experts, devices, topology.slots, engine)
    if old.slots.shape == new.slots.shape:
        no_worse = old.peak(samples) <= new.peak(samples) * (1 + EVEN)
        new = old.where(no_worse & topology.allows(old, experts), new)
    return Plan.of(samples, old, new)


def check_work(layers: int, slots: int) -> None:
    if slots > (most := math.isqrt(MAX_WORK // layers)):
        raise MoescopeError(f"a plan for {layers} layers can have up to {most} slots, not {slots}")


def most_varying_slots(layers: int) -> int:
    """Beyond this many slots, a plan is made for the sum of the samples."""
    return min(math.isqrt(MAX_VARYING_WORK // layers), MAX_VARYING_SLOTS)


def _samples(loads: Array) -> Array:
    """Those that have routes. -> float64 [S, L, E]"""
    loads = np.asarray(loads, np.float64)
    if loads.ndim not in (2, 3) or not (np.isfinite(loads) & (loads >= 0)).all():
        raise MoescopeError("a load is a table of layers by experts, with finite counts of 0 or more")
    if not loads.any():
        raise MoescopeError("the load has no routes to plan for: send the model some traffic first")
    samples = loads.reshape(-1, *loads.shape[-2:])
    return np.asarray(samples[samples.any(axis=(1, 2))])


def _check(current: Placement, layers: int, experts: int, devices: int) -> None:
    if devices < 1 or current.devices != devices or current.slots.shape[1] % devices:
        raise MoescopeError(f"the current placement is not for {devices} devices: fix --devices or plan afresh")
    if len(current.slots) != layers:
        raise MoescopeError(f"the current placement has {len(current.slots)} layers and the load has {layers}")
    if current.slots.min() < -1 or current.slots.max() >= experts or not tally(current.slots, experts).all():
        raise MoescopeError(f"the current placement must hold experts 0 to {experts - 1} in each layer, and no others")
