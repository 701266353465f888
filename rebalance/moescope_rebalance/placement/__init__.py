"""Expert placement: which device should hold which expert, and whether getting there is worth the copies."""

from moescope_rebalance.placement.planner import plan
from moescope_rebalance.placement.topology import Topology
from moescope_rebalance.placement.verdict import Plan

__all__ = ["Plan", "Topology", "plan"]
