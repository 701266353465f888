"""Placements for samples of the load [S, L, E]. They lower the load of each sample's own busiest device."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope_rebalance.placement import steady
from moescope_rebalance.placement.groups import bins_of, fresh_homes, members, placement_of
from moescope_rebalance.placement.moments import Moments
from moescope_rebalance.placement.packing import filled
from moescope_rebalance.placement.separate import separate
from moescope_rebalance.placement.topology import Topology
from moescope_rebalance.placement.verdict import copies

# What a copy must gain; see `separate`. The first gets most of a fresh plan's gain for a fraction of its copies. The
# second applies only if the engines' own planners would still do better.
PRICES = (0.15, 0.025)
PEAK_DEVIATIONS = 2  # about how many standard deviations the busiest device lies above the mean one
_TIE_BREAK = 2.0**-40  # of a layer's routes. NumPy sorts equal numbers in an order that depends on the CPU.


def fresh(samples: Array, topology: Topology) -> Placement:
    """As balanced as it can be made: each layer takes the best of a plan for the mean and those for the samples."""
    moments = _moments(samples)
    homes = fresh_homes(moments.mean, topology)
    best = _better(steady.fresh(moments.mean, topology), _placed(moments, homes, topology), samples)
    if topology.domains > 1:
        homes = separate(moments.grouped(topology.groups), homes)
        best = _better(best, _placed(moments, homes, topology), samples)
    return best


def revised(samples: Array, topology: Topology, current: Placement) -> Placement:
    """As balanced as the engines' own planners would make it, and beyond that for as long as the copies pay."""
    moments, experts = _moments(samples), samples.shape[2]
    enough = steady.greedy(moments.mean, topology).peak(samples)
    best = steady.revised(moments.mean, topology, current, moments.risen())
    for price in PRICES:
        best = _better(best, _swapped(moments, best, current, topology, price), samples)
        if best.peak(samples).sum() <= enough.sum():
            break
    if current.slots.shape != best.slots.shape:
        return best
    # That began by levelling the mean, where a placement made for samples is uneven on purpose. Swaps alone may do.
    near = current.where(topology.allows(current, experts), best)
    near = _better(near, _swapped(moments, near, current, topology, PRICES[0]), samples)
    peak, even = near.peak(samples), samples.sum(axis=(0, 2)) / topology.devices
    more_copies = copies(current, best).mean(axis=1) - copies(current, near).mean(axis=1)
    pays = peak - best.peak(samples) > PEAK_DEVIATIONS * PRICES[0] * more_copies * even
    behind = (peak > enough) & (peak.sum() > enough.sum()) & (peak > best.peak(samples))
    return best.where(pays | behind, near)


def _moments(samples: Array) -> Moments:
    moments = Moments.of(samples)
    return replace(moments, mean=moments.mean + _TIE_BREAK * np.sqrt(np.arange(samples.shape[2]) + 1))


def _placed(moments: Moments, homes: Array, topology: Topology) -> Placement:
    """Replicates and packs each node's experts, with the groups in `homes`."""
    own = members(homes, moments.mean.shape[1])
    nodes = moments.take(own)
    return placement_of(own, separate(nodes, filled(nodes.mean, *topology.node_shape, nodes.risen())), topology)


def _swapped(moments: Moments, start: Placement, current: Placement, topology: Topology, price: float) -> Placement:
    """`start` after the swaps within its nodes that are worth `price` for each expert that `current` must copy."""
    layers, experts = moments.mean.shape
    own = np.array([np.unique(node) for node in start.slots.reshape(layers * topology.domains, -1)])
    bins, held = (bins_of(side.slots.reshape(layers, side.devices, -1), own, experts) for side in (start, current))
    return placement_of(own, separate(moments.take(own), bins, held, price), topology)


def _better(first: Placement, second: Placement, samples: Array) -> Placement:
    return first.where(first.peak(samples) <= second.peak(samples), second)
