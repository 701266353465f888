"""The placement planner: groups to nodes, then replicas and experts to each node's devices."""

from __future__ import annotations

import numpy as np

from moescope.errors import MoescopeError
from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope_rebalance.placement.packing import fill, level, lookup, peak, replicate, tally, trim
from moescope_rebalance.placement.topology import MAX_CELLS, Topology
from moescope_rebalance.placement.verdict import Plan

TOLERANCE = 0.003  # how far above a fresh greedy packing's peak a revised placement may stay
HEAVY_REPLICA = 0.5  # of a device's load: below this, a replica does not justify taking another's slot


def plan(
    loads: Array,
    devices: int,
    slots: int | None = None,
    *,
    nodes: int = 1,
    groups: int = 1,
    current: Placement | None = None,
) -> Plan:
    """A placement for `loads` [L, E], in routes per expert. No device holds an expert twice.

    Without `current` it is as balanced as the planner can make it, and is compared with the engines' default. With
    `current` it is as balanced as the engines' own planners would make it, in few moves.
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
    if loads.size * devices > MAX_CELLS:
        raise MoescopeError(f"layers x experts x devices must be at most {MAX_CELLS:,}: plan fewer layers at once")
    table = _fresh(loads, topology) if current is None else _revised(loads, topology, current)
    new = Placement(table.reshape(layers, -1), devices)
    return Plan.of(loads, current or topology.default(layers, experts), new)


def _check(current: Placement, layers: int, experts: int, devices: int) -> None:
    if current.devices != devices or current.slots.shape[1] % devices:
        raise MoescopeError(f"the current placement is not for {devices} devices: fix --devices or plan afresh")
    if len(current.slots) != layers:
        raise MoescopeError(f"the current placement has {len(current.slots)} layers and the load has {layers}")
    if current.slots.min() < -1 or current.slots.max() >= experts or not tally(current.slots, experts).all():
        raise MoescopeError(f"the current placement must hold experts 0 to {experts - 1} in each layer, and no others")


def _fresh(loads: Array, topology: Topology) -> Array:
    layers, nodes = len(loads), topology.domains
    members = np.tile(np.arange(loads.shape[1]), (layers, 1, 1))
    if nodes > 1:
        weight = loads.reshape(layers, topology.groups, -1).sum(axis=2)
        _, homes = _greedy(weight, nodes, topology.groups // nodes)
        members = _members(level(weight, homes, np.zeros(layers)), loads.shape[1])
    load = lookup(loads, members).reshape(layers * nodes, -1)
    weight, bins = _greedy(load, topology.devices // nodes, topology.slots // topology.devices)
    bins = level(weight, bins, load.sum(axis=1) / bins.shape[1] * 1.0001)
    return lookup(members.reshape(layers * nodes, -1), bins)


def _revised(loads: Array, topology: Topology, current: Placement) -> Array:
    (layers, experts), nodes = loads.shape, topology.domains
    count, size = topology.devices // nodes, topology.slots // topology.devices
    old = current.slots.reshape(layers * nodes, count, -1).astype(np.int64)
    old = np.pad(old, ((0, 0), (0, 0), (0, max(size - old.shape[2], 0))), constant_values=-1)[:, :, :size]
    members = np.tile(np.arange(experts), (layers, 1, 1))
    if nodes > 1:
        weight = loads.reshape(layers, topology.groups, -1).sum(axis=2)
        held = tally(old, experts).reshape(layers, nodes, topology.groups, -1).astype(bool).sum(axis=3)
        target = peak(*_greedy(weight, nodes, topology.groups // nodes)) * (1 + TOLERANCE)
        members = _members(level(weight, _homes(held), target), experts)
    load = lookup(loads, members).reshape(layers * nodes, -1)
    members = members.reshape(layers * nodes, -1)
    local = np.full((layers * nodes, experts), -1)
    np.put_along_axis(local, members, np.arange(members.shape[1]), axis=1)
    old = lookup(local, old, -1)
    target = (peak(*_greedy(load, count, size)) * (1 + TOLERANCE)).reshape(layers, nodes).max(axis=1).repeat(nodes)
    copies = replicate(load, count * size, count, tally(old, load.shape[1]), HEAVY_REPLICA * target)
    weight = load / copies
    return lookup(members, level(weight, fill(weight, trim(weight, old, copies), copies), target))


def _greedy(load: Array, count: int, size: int) -> tuple[Array, Array]:
    copies = replicate(load, count * size, count)
    return load / copies, fill(load / copies, np.full((len(load), count, size), -1), copies)


def _members(homes: Array, experts: int) -> Array:
    size = experts // homes[0].size
    return np.asarray(homes[..., None] * size + np.arange(size)).reshape(*homes.shape[:2], -1)


def _homes(held: Array) -> Array:
    layers, nodes, groups = held.shape
    rows, held = np.arange(layers), held.copy()
    homes = np.full((layers, nodes, groups // nodes), -1)
    for _ in range(groups):
        node, group = np.divmod(held.reshape(layers, -1).argmax(axis=1), groups)
        homes[rows, node, homes[rows, node].argmin(axis=1)] = group
        held[rows, :, group] = -1
        held[homes[:, :, -1] >= 0] = -1
    return homes
