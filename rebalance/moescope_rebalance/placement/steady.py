"""Placements for one load [L, E]: groups to nodes, then replicas and experts to each node's devices."""

from __future__ import annotations

import numpy as np

from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope_rebalance.placement.groups import (
    bins_of,
    fresh_homes,
    members,
    node_loads,
    packed_homes,
    placement_of,
    revised_homes,
)
from moescope_rebalance.placement.packing import bin_loads, fill, filled, replicate, tally, trim
from moescope_rebalance.placement.swaps import level, pack
from moescope_rebalance.placement.topology import Topology

TOLERANCE = 0.003  # how far above a fresh greedy packing's peak a revised placement may stay
GROUP_TOLERANCE = 0.002  # the same before groups move, for a load that does not vary
HEAVY_REPLICA = 0.6  # of a device's load: below this, a replica does not justify taking another's slot
HEAVY_RISEN_REPLICA = 0.3  # the same where the load varies, since swaps cannot even out what one expert does


def fresh(loads: Array, topology: Topology) -> Placement:
    """As balanced as it can be made."""
    homes = fresh_homes(loads, topology)
    _, bins = pack(node_loads(loads, homes), *topology.node_shape)
    return placement_of(members(homes, loads.shape[1]), bins, topology)


def greedy(loads: Array, topology: Topology) -> Placement:
    """Heaviest first at each stage and with no swaps, as the engines' planners work."""
    homes = packed_homes(loads, topology)
    bins = filled(node_loads(loads, homes), *topology.node_shape)
    return placement_of(members(homes, loads.shape[1]), bins, topology)


def revised(loads: Array, topology: Topology, current: Placement, risen: Array | None = None) -> Placement:
    """As balanced as the engines' own planners would make it, in few moves from `current`.

    Where `loads` is the mean of a load that varies, `risen` [L, E] is each expert's load when it is high.
    """
    (layers, experts), (count, size) = loads.shape, topology.node_shape
    old = current.slots.reshape(layers, topology.devices, -1).astype(np.int64)
    old = np.pad(old, ((0, 0), (0, 0), (0, max(size - old.shape[2], 0))), constant_values=-1)[:, :, :size]
    homes, enough = revised_homes(loads, topology, old, GROUP_TOLERANCE if risen is None else 0)
    load, own = node_loads(loads, homes), members(homes, experts)
    target = enough.repeat(topology.domains) * (1 + TOLERANCE)
    # From here on a row is one node of one layer.
    old = bins_of(old, own, experts)
    have = tally(old, own.shape[1])
    settled = have.all(axis=1) & (bin_loads(load / np.maximum(have, 1), old).max(axis=1) <= target)
    claims, heavy = (load, HEAVY_REPLICA) if risen is None else (node_loads(risen, homes), HEAVY_RISEN_REPLICA)
    replicas = replicate(claims, count * size, count, have, np.where(settled, np.inf, heavy * target))
    weight = load / replicas
    kept = trim(weight, old, replicas)
    bins = level(weight, fill(weight, kept, replicas), target, kept < 0)
    return placement_of(own, bins, topology)
