"""What the agent has had from its peers. These are absent without the setting `peers`."""

from __future__ import annotations

from collections.abc import Iterator

from moescope.collectors.metric import ENGINE, Metric, Sample
from moescope.fleet.fleet import Fleet

ADDRESSES = Metric("moe_peer_addresses", "gauge", "Addresses that `peers` stands for, the agent's own too.", ENGINE)
ASKED = Metric(
    "moe_peer_requests_total", "counter", "Peers that were asked, as `answered` or `failed`.", (*ENGINE, "outcome")
)
INHERITED = Metric(
    "moe_inherited", "gauge", "1 if the `reference` or the `baseline` has come from a peer.", (*ENGINE, "item")
)


class PeersCollector:
    name = "peers"

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Sample]:
        for inheritance in self._fleet.inheritances:
            if inheritance.findings and not inheritance.member.engine.stale:
                labels = inheritance.member.engine.labels
                yield ADDRESSES(inheritance.findings.addresses, *labels)
                yield from (ASKED(inheritance.asked[outcome], *labels, outcome) for outcome in ("answered", "failed"))
                for item in ("reference", "baseline"):
                    yield INHERITED(int(bool(inheritance.origins.peer_of(item))), *labels, item)
