"""The running engine's part in `rebalance plan`: where its experts are, and having it move them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from moescope.api.control import JobStatus
from moescope.api.placement import BalancerStatus
from moescope.api.status import PlacementStatus
from moescope.cli.client import Client
from moescope.cli.rebalance import author_of, follow_job
from moescope.errors import MoescopeError
from moescope.formats.plans import Layout
from moescope.routing.placement import Placement


@dataclass(frozen=True)
class LiveEngine:
    client: Client
    layout: Layout | None
    partial: bool
    balancer: BalancerStatus

    @classmethod
    def of(cls, client: Client) -> LiveEngine:
        now = client.call("GET", "placement", PlacementStatus)
        layout = Layout.of(dict(zip(now.layers, now.slots, strict=True)), now.devices) if now.slots else None
        try:
            balancer = client.call("GET", "placement/balancer", BalancerStatus)
        except MoescopeError as error:
            balancer = BalancerStatus(f"its agent may be of an earlier release ({error})", 1, 1)
        return cls(client, layout, now.partial, balancer)

    def check_movable(self) -> None:
        if self.balancer.refusal or self.layout is None:
            raise MoescopeError(f"cannot move the experts: {self.balancer.refusal or 'their placement is not known'}")

    def check_fits(self, layers: tuple[int, ...], experts: int) -> None:
        """For a load from elsewhere than this engine's agent."""
        assert self.layout is not None
        own = tuple(self.layout.rows), int(max(map(max, self.layout.rows.values()))) + 1
        if (layers, experts) != own:
            theirs, ours = (
                f"{len(each)} layers from {each[0]}, of {n} experts" for each, n in ((layers, experts), own)
            )
            raise MoescopeError(f"the load has {theirs}, and the engine {ours}; see --dense-layers and --experts")

    def apply(self, placement: Placement, reason: str, wait: float, say: Callable[[str], None]) -> JobStatus:
        request = {"slots": placement.slots.tolist()}
        job = self.client.call("POST", "placement", JobStatus, request, **vars(author_of(reason)))
        return follow_job(self.client, job, wait, say)
