"""Which node holds which groups of experts. `homes` [L, nodes, groups per node] names them."""

from __future__ import annotations

import numpy as np

from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope_rebalance.placement.packing import bin_loads, fill, greedy_peak, lookup, tally
from moescope_rebalance.placement.swaps import level, pack
from moescope_rebalance.placement.topology import Topology


def members(homes: Array, experts: int) -> Array:
    """The experts of each node. -> [L x nodes, E / nodes]"""
    size = experts // homes[0].size
    return np.asarray(homes[..., None] * size + np.arange(size)).reshape(-1, homes.shape[2] * size)


def bins_of(slots: Array, own: Array, experts: int) -> Array:
    """Each expert's place among its node's `own`, or -1 if it is another's. [L, D, s] -> [L x nodes, D / nodes, s]"""
    numbers = np.full((len(own), experts), -1)
    np.put_along_axis(numbers, own, np.arange(own.shape[1]), axis=1)
    return lookup(numbers, slots.reshape(len(own), -1, slots.shape[2]), -1)


def placement_of(own: Array, bins: Array, topology: Topology) -> Placement:
    """The inverse of `bins_of`."""
    return Placement(lookup(own, bins).reshape(-1, topology.slots), topology.devices)


def node_loads(loads: Array, homes: Array) -> Array:
    """The load of each expert, arranged by the node that holds it. [L, E] -> [L x nodes, E / nodes]"""
    held = members(homes, loads.shape[1])
    return lookup(loads, held.reshape(len(loads), -1)).reshape(held.shape)


def expected_peak(loads: Array, homes: Array, topology: Topology) -> Array:
    """The load of each layer's busiest device, were every node packed greedily. -> [L]"""
    return np.asarray(greedy_peak(node_loads(loads, homes), *topology.node_shape).reshape(len(loads), -1).max(axis=1))


def fresh_homes(loads: Array, topology: Topology) -> Array:
    """For each layer, the better of a greedy packing of the groups and that packing levelled."""
    packed = packed_homes(loads, topology)
    if topology.domains == 1:
        return packed
    # With few slots on a device, more even nodes can still mean a busier device.
    levelled = level(_group_loads(loads, topology), packed, np.zeros(len(loads)))
    better = expected_peak(loads, levelled, topology) < expected_peak(loads, packed, topology)
    return np.where(better[:, None, None], levelled, packed)


def revised_homes(loads: Array, topology: Topology, old: Array, tolerance: float) -> tuple[Array, Array]:
    """Homes near those of the placement `old` [L, D, s], and the device load [L] that is good enough for each layer.

    Moving a group copies many experts, so only the layers that gain the most for each copy do it, until the
    layers' summed peaks are within `tolerance` of a fresh packing's.
    """
    packed = packed_homes(loads, topology)
    reference = expected_peak(loads, packed, topology)
    if topology.domains == 1:
        return packed, reference
    (layers, experts), weight = loads.shape, _group_loads(loads, topology)
    held = tally(old.reshape(layers * topology.nodes, -1), experts) > 0
    held = held.reshape(layers, topology.nodes, topology.groups, -1).sum(axis=3)
    kept = _nearest(held)
    swapped = level(weight, kept, bin_loads(weight, packed).max(axis=1), np.zeros(kept.shape, bool))
    options = np.stack([kept, swapped, _matched(packed, held)])
    peaks = np.stack([_reachable_peak(loads, homes, topology) for homes in options])
    staying = np.take_along_axis(held[None], options, axis=3).sum(axis=(2, 3))
    choice, every = np.zeros(layers, np.int64), np.arange(layers)
    while peaks[choice, every].sum() > reference.sum() * (1 + tolerance):
        worth = (peaks[choice, every] - peaks) / np.maximum(staying[choice, every] - staying, 1)
        if worth.max() <= 0:
            break
        option, layer = np.unravel_index(worth.argmax(), worth.shape)
        choice[layer] = option
    return options[choice, every], peaks[choice, every]


def _reachable_peak(loads: Array, homes: Array, topology: Topology) -> Array:
    """The peak [L] that a few swaps within nodes can reach, taken as halfway from the greedy peak to the best."""
    best = bin_loads(*pack(node_loads(loads, homes), *topology.node_shape)).reshape(len(loads), -1).max(axis=1)
    return np.asarray((best + expected_peak(loads, homes, topology)) / 2)


def _group_loads(loads: Array, topology: Topology) -> Array:
    return np.asarray(loads.reshape(len(loads), topology.groups, -1).sum(axis=2))


def packed_homes(loads: Array, topology: Topology) -> Array:
    """The groups, heaviest first, each on the lightest node with room, as the engines' planners put them."""
    if topology.domains == 1:
        return np.zeros((len(loads), 1, 1), np.int64)
    weight = _group_loads(loads, topology)
    empty = np.full((len(loads), topology.nodes, topology.groups // topology.nodes), -1)
    return fill(weight, empty, np.ones(weight.shape, np.int64))


def _nearest(held: Array) -> Array:
    """Shares N groups, or sets of groups, equally among the nodes, largest `held` [L, nodes, N] first. -> homes"""
    layers, nodes, things = held.shape
    every, held = np.arange(layers), held.copy()
    homes = np.full((layers, nodes, things // nodes), -1)
    for _ in range(things):
        node, thing = np.divmod(held.reshape(layers, -1).argmax(axis=1), things)
        homes[every, node, homes[every, node].argmin(axis=1)] = thing
        held[every, :, thing] = -1
        held[homes[:, :, -1] >= 0] = -1
    return homes


def _matched(homes: Array, held: Array) -> Array:
    """The same sets of groups, each on the node that has the most of it. `held` is experts, [L, nodes, groups]."""
    overlap = np.take_along_axis(held[:, :, None], homes[:, None], axis=3).sum(axis=3)
    return np.take_along_axis(homes, _nearest(overlap), axis=1)
