"""What `propose` and `verify` answer, for every action."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from moescope.routing.steps import Array

_ENOUGH_OF_PREDICTION = 1 / 3


@dataclass(frozen=True)
class Proposal:
    value: Array | float  # for the router's actions, of every layer
    reason: str
    before: float = math.nan  # the signal that the action is meant to move
    predicted: float = math.nan
    rows: Array | None = None  # [L] bool: the layers that it is for
    moved: float = math.nan  # the share of routing weight that `value` moves
    at_budget: bool = False  # more is to be had, but only beyond the budget
    withdraws: bool = False  # it only goes towards neutral, so it needs no verification and is never rolled back


@dataclass(frozen=True)
class NoChange:
    reason: str
    at_budget: bool = False
    moved: float = math.nan  # the share of routing weight that the value in force moves


class Verification(NamedTuple):
    worked: bool
    text: str


def delivered(predicted: float, measured: float) -> bool:
    """Whether an action's measured gain bears out the predicted one. A gain that is not known does not."""
    return measured >= _ENOUGH_OF_PREDICTION * predicted


def verify_fall(proposal: Proposal, after: float, what: str) -> Verification:
    """For an action that is to lower the share of routes that do `what`."""
    if math.isnan(after):
        return Verification(False, "there was no traffic to measure its effect on")
    worked = delivered(proposal.before - proposal.predicted, proposal.before - after)
    return Verification(worked, f"{after:.1%} of routes {what}, against {proposal.before:.1%} before")
