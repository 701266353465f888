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

# What a copy must gain; see `separate`. The first gets most of a fresh plan's gain for a fraction of its copies. The
# others are tried in turn only while the engines' own planners would still do better.
PRICES = (0.15, 0.075, 0.04, 0.02)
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
    moments, (_, layers, experts) = _moments(samples), samples.shape
    enough = steady.greedy(moments.mean, topology).peak(samples)
    best = steady.revised(moments.mean, topology, current, moments.risen())
    if current.slots.shape == best.slots.shape:
        # A placement made for samples is uneven in the mean on purpose, and levelling that would undo it.
        peak = current.peak(samples)
        good = (peak <= enough) | (peak.sum() <= enough.sum())
        best = current.where(good & topology.allows(current, experts), best)
    own = np.array([np.unique(node) for node in best.slots.reshape(layers * topology.domains, -1)])
    nodes, held = moments.take(own), bins_of(current.slots.reshape(layers, topology.devices, -1), own, experts)
    for price in PRICES:
        bins = bins_of(best.slots.reshape(layers, topology.devices, -1), own, experts)
        best = _better(best, placement_of(own, separate(nodes, bins, held, price), topology), samples)
        if best.peak(samples).sum() <= enough.sum():
            break
    return best


def _moments(samples: Array) -> Moments:
    moments = Moments.of(samples)
    return replace(moments, mean=moments.mean + _TIE_BREAK * np.sqrt(np.arange(samples.shape[2]) + 1))


def _placed(moments: Moments, homes: Array, topology: Topology) -> Placement:
    """Replicates and packs each node's experts, with the groups in `homes`."""
    own = members(homes, moments.mean.shape[1])
    nodes = moments.take(own)
    return placement_of(own, separate(nodes, filled(nodes.mean, *topology.node_shape, nodes.risen())), topology)


def _better(first: Placement, second: Placement, samples: Array) -> Placement:
    return first.where(first.peak(samples) <= second.peak(samples), second)
