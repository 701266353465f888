"""The routes under /api/v1/placement."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BalancerStatus:
    refusal: str  # why the agent cannot have the engine move its experts
    nodes: int
    groups: int  # the router's, of which the engine's own policy keeps each on one node


@dataclass(frozen=True)
class PlacementRequest:
    __pydantic_config__ = {"extra": "forbid", "strict": True}  # noqa: RUF012

    slots: list[list[int]]  # [L, slots] the logical expert in each slot of each routed layer
