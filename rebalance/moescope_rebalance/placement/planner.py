"""The placement planner: groups to nodes, then replicas and experts to each node's devices."""

from __future__ import annotations

import math

import numpy as np

from moescope.errors import MoescopeError
from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope_rebalance.placement.groups import fresh_homes, members, node_loads, revised_homes
from moescope_rebalance.placement.packing import bin_loads, fill, lookup, replicate, tally, trim
from moescope_rebalance.placement.swaps import EVEN, level, pack
from moescope_rebalance.placement.topology import Topology
from moescope_rebalance.placement.verdict import Plan

MAX_WORK = 1 << 29  # layers x slots x slots, which the time to plan grows with
TOLERANCE = 0.003  # how far above a fresh greedy packing's peak a revised placement may stay
HEAVY_REPLICA = 0.6  # of a device's load: below this, a replica does not justify taking another's slot


def plan(
    loads: Array,
    devices: int,
    slots: int | None = None,
    *,
    nodes: int = 1,
    groups: int = 1,
    current: Placement | None = None,
    fresh: bool = False,
) -> Plan:
    """A placement for `loads` [L, E], in routes per expert. No device holds an expert twice.

    Without `current` it is as balanced as the planner can make it, and is compared with the engines' default. With
    `current` it is as balanced as the engines' own planners would make it, in few moves, unless it is to be `fresh`.
    """
    loads = np.asarray(loads, np.float64)
    if loads.ndim != 2 or not (np.isfinite(loads) & (loads >= 0)).all():
        raise MoescopeError("a load is a table of layers by experts, with finite counts of 0 or more")
    if not loads.any():
        raise MoescopeError("the load has no routes to plan for: send the model some traffic first")
    layers, experts = loads.shape
    if current is not None:
        _check(current, layers, experts, devices)
        if slots is None and current.slots.shape[1] >= experts:
            slots = current.slots.shape[1]
    topology = Topology.of(experts, devices, slots, nodes, groups)
    if layers * topology.slots**2 > MAX_WORK:
        most = math.isqrt(MAX_WORK // layers)
        raise MoescopeError(f"a plan for {layers} layers can have up to {most} slots, not {topology.slots}")
    old = current or topology.default(layers, experts)
    new = _fresh(loads, topology) if current is None or fresh else _revised(loads, topology, current)
    if old.slots.shape == new.slots.shape:
        no_worse = old.device_load(loads).max(axis=1) <= new.device_load(loads).max(axis=1) * (1 + EVEN)
        keep = no_worse & topology.allows(old, experts)
        new = Placement(np.where(keep[:, None], old.slots, new.slots), devices)
    return Plan.of(loads, old, new)


def _check(current: Placement, layers: int, experts: int, devices: int) -> None:
    if devices < 1 or current.devices != devices or current.slots.shape[1] % devices:
        raise MoescopeError(f"the current placement is not for {devices} devices: fix --devices or plan afresh")
    if len(current.slots) != layers:
        raise MoescopeError(f"the current placement has {len(current.slots)} layers and the load has {layers}")
    if current.slots.min() < -1 or current.slots.max() >= experts or not tally(current.slots, experts).all():
        raise MoescopeError(f"the current placement must hold experts 0 to {experts - 1} in each layer, and no others")


def _fresh(loads: Array, topology: Topology) -> Placement:
    homes = fresh_homes(loads, topology)
    _, bins = pack(node_loads(loads, homes), *topology.node_shape)
    return Placement(lookup(members(homes, loads.shape[1]), bins).reshape(len(loads), -1), topology.devices)


def _revised(loads: Array, topology: Topology, current: Placement) -> Placement:
    (layers, experts), (count, size) = loads.shape, topology.node_shape
    old = current.slots.reshape(layers, topology.devices, -1).astype(np.int64)
    old = np.pad(old, ((0, 0), (0, 0), (0, max(size - old.shape[2], 0))), constant_values=-1)[:, :, :size]
    homes, enough = revised_homes(loads, topology, old)
    load, own = node_loads(loads, homes), members(homes, experts)
    target = enough.repeat(topology.domains) * (1 + TOLERANCE)
    # From here on a row is one node of one layer. It numbers its own experts, and any other's slot is empty.
    numbers = np.full((len(own), experts), -1)
    np.put_along_axis(numbers, own, np.arange(own.shape[1]), axis=1)
    old = lookup(numbers, old.reshape(len(own), count, size), -1)
    have = tally(old, own.shape[1])
    settled = have.all(axis=1) & (bin_loads(load / np.maximum(have, 1), old).max(axis=1) <= target)
    replicas = replicate(load, count * size, count, have, np.where(settled, np.inf, HEAVY_REPLICA * target))
    weight = load / replicas
    kept = trim(weight, old, replicas)
    bins = level(weight, fill(weight, kept, replicas), target, kept < 0)
    return Placement(lookup(own, bins).reshape(layers, -1), topology.devices)
