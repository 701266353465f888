"""Whether a running engine should move its experts."""

from __future__ import annotations

from functools import partial

from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope_rebalance.placement.planner import plan
from moescope_rebalance.placement.traffic import Traffic, Trial
from moescope_rebalance.placement.verdict import Plan

MIN_SAMPLES = 32  # Half are held out, and the error of a mean of fewer is itself too uncertain to act on unasked.


def review(samples: Array, current: Placement, nodes: int, groups: int) -> Plan:
    """A revision of `current` for samples [S, L, E], oldest first, with its figures on the later half of them."""
    planner = partial(plan, devices=current.devices, nodes=nodes, groups=groups, current=current)
    return Trial.of(planner, Traffic((samples[:, None],))).judged
