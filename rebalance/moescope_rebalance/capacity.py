"""The capacity factor of an engine that drops routes."""

from moescope.routing.measures import layer_mean
from moescope.routing.steps import Array
from moescope_rebalance.decision import NoChange, Proposal, Verification, verify_fall


def propose(
    factor: float | None, dropped: Array, experts: int, *, tolerated: float, step: float, limit: float
) -> Proposal | NoChange:
    """One step up from `factor`, if some layer's share of `dropped` [L] routes is beyond the `tolerated` one."""
    if factor is None or not (dropped > tolerated).any():
        return NoChange("few routes are dropped now")
    if factor >= limit:
        return NoChange(f"the capacity factor is at its limit of {limit:g}")
    new, before = round(min(factor * step, limit), 3), layer_mean(dropped)
    saved = min(before, (new - factor) / experts)  # Even if all of the overflow is on one expert, this much of it fits.
    return Proposal(new, f"against {before:.1%} dropped", before, before - saved)


def verify(proposal: Proposal, dropped: float) -> Verification:
    return verify_fall(proposal, dropped, "are dropped")
