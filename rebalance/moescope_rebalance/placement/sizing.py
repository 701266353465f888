"""What a deployment of each size would get from placement, and from offloading, on traffic that came later."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from moescope.errors import MoescopeError
from moescope.routing.cache import MissCurve
from moescope.routing.placement import Placement
from moescope.routing.steps import MIXED, Steps
from moescope_rebalance.placement.planner import check_work, plan
from moescope_rebalance.placement.topology import Topology
from moescope_rebalance.placement.traffic import Traffic, Trial
from moescope_rebalance.placement.verdict import balance

SPARE_SHARES = (0, 1 / 8, 1 / 4)  # of the experts. DeepSeek serves 256 with 32 and with 64 spare slots.
RESIDENT_SHARES = (1 / 4, 1 / 2, 3 / 4, 7 / 8)
PERIODS = 4  # of the later traffic, with a chance to rebalance between them. Each costs two plans.
_USUAL_SIZES = 4  # powers of two, up to the number of devices that leaves each of them `_USUAL_EXPERTS`
_USUAL_EXPERTS = 4


@dataclass(frozen=True)
class Outlook:
    in_order: float  # balancedness with the experts in order and no spare slots, which is the same for any slots
    static: float  # with one plan, from the earlier traffic
    rebalanced: float | None  # with that plan revised as the later traffic goes by, if there is enough of that
    copies: float | None  # experts, in the mean of the chances to rebalance
    busiest: float  # the share of a layer's routes on its busiest device, with the one plan


def topologies(
    layers: int,
    experts: int,
    devices: Sequence[int] | None = None,
    spares: Sequence[int] | None = None,
    node_devices: int | None = None,
    groups: int = 1,
) -> list[Topology]:
    """Each number of devices with each number of spare slots, rounded up to what the devices can share equally."""
    if node_devices is not None and node_devices < 1:
        raise MoescopeError(f"--node-devices must be 1 or more, not {node_devices}")
    usual = [1 << power for power in range(1, max(experts // _USUAL_EXPERTS, 2).bit_length())][-_USUAL_SIZES:]
    found = []
    for count in devices or usual:
        nodes, rest = divmod(count, node_devices) if node_devices and count > node_devices else (1, 0)
        if rest:
            raise MoescopeError(f"{count} GPUs do not fill machines of {node_devices}; see --devices")
        smallest = Topology.of(experts, count, None, nodes, groups)
        room = experts // smallest.domains * count - experts  # with more, a device would hold an expert twice
        for spare in spares or [int(experts * share) for share in SPARE_SHARES]:
            found.append(Topology.of(experts, count, -(-(experts + min(spare, room)) // count) * count, nodes, groups))
            check_work(layers, found[-1].slots)
    return list(dict.fromkeys(found))


def outlook(topology: Topology, earlier: Traffic, later: Traffic | None) -> Outlook:
    """Without `later`, the plan is scored on the traffic that it was made from.

    To rebalance is to do after each period what `rebalance plan --current` advises for that period's traffic.
    """
    planner = partial(
        plan, devices=topology.devices, slots=topology.slots, nodes=topology.nodes, groups=topology.groups
    )
    current, steps = planner(earlier.samples()).placement, (later or earlier).steps()
    _, layers, experts = steps.shape
    in_order, static = balance(Placement.in_order(layers, experts, topology.devices), steps), balance(current, steps)
    rebalanced = copies = None
    if periods := _periods(later):
        peaks, moves = current.peak(periods[0].steps()).sum(), 0
        for past, period in pairwise(periods):
            trial = Trial.of(partial(planner, current=current), past)
            if trial.judged.worthwhile:
                current, moves = trial.seen.placement, moves + trial.seen.moves
            peaks += current.peak(period.steps()).sum()
        rebalanced, copies = float(steps.sum() / topology.devices / peaks), moves / (len(periods) - 1)
    return Outlook(in_order, static, rebalanced, copies, 1 / (static * topology.devices))


def _periods(later: Traffic | None) -> list[Traffic]:
    """Two or more, or none. Where it can, a period has two steps of a series, so that a revision can be judged."""
    if later is None or (longest := max(map(len, later.series))) < 2:
        return []
    return later.split(min(max(longest // 2, 2), PERIODS))


def misses(earlier: Traffic, later: Traffic) -> dict[int, float]:
    """For each size of an expert cache, the share of the `later` routes that miss it once `earlier` has warmed it."""
    _, _, layers, experts = earlier.series[0].shape
    curve = MissCurve(layers, experts, window=1)
    for traffic in (earlier, later):
        counts = traffic.steps()
        # Routes stand in for tokens, by which the cache's policy only weighs steps against each other.
        curve.feed(Steps(counts, counts.sum(axis=2), np.full(len(counts), MIXED), np.ones(len(counts), np.int32)))
    ratios = curve.ratios()
    return {size: float(ratios[size]) for size in (max(int(experts * share), 1) for share in RESIDENT_SHARES)}
