"""Asks a few peers at a time for what an engine can take from them. Each round has a thread of its own."""

from __future__ import annotations

import random
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from moescope.api.fleet import Card, Decision, Decisions, EngineCard, Item, Origin
from moescope.fleet.addresses import resolve
from moescope.fleet.decisions import on_our_clock
from moescope.fleet.donors import Donor, choose, donors_in
from moescope.fleet.peer import Peer, ask_each
from moescope.formats import read_load_document
from moescope.formats.check import read_check
from moescope.health.baseline import Baseline
from moescope.routing.check import Check
from moescope.routing.model import Model

PEERS_A_ROUND = 4  # whatever the size of the fleet; a small one is asked whole
_DOWNLOAD_SECONDS = 20.0  # for a megabyte, from an agent that has a quarter of a CPU

T = TypeVar("T")


@dataclass
class Findings:
    addresses: int  # that `peers` stands for
    unasked: list[str]  # URLs, in the order in which to go on
    cards: dict[str, Card]  # of the others that have answered
    failures: dict[str, str]  # why the rest have not
    timed_out: bool  # some of those may only be slow
    donors: dict[Item, Donor] = field(default_factory=dict)  # of the items that were taken
    reference: Check | None = None
    baseline: Baseline | None = None
    decisions: list[Decision] = field(default_factory=list)


@dataclass(frozen=True)
class Search:
    """All that one round needs, so that it can run while the agent goes on."""

    peers: Sequence[str]
    token: str
    own_id: str
    own: EngineCard
    model: Model
    wanted: Mapping[Item, Origin]  # the items that may be replaced, with where ours come from
    unasked: Sequence[str]
    seconds: float  # to wait for the peers' cards
    scratch: Path  # a folder that the agent can write to

    def run(self) -> Findings:
        urls, unresolved = resolve(self.peers)
        known = set(urls)
        queue = [url for url in self.unasked if url in known] or random.sample(urls, len(urls))
        began = time.monotonic()
        answers, failures = ask_each(queue[:PEERS_A_ROUND], self._card, self.seconds)
        timed_out = bool(failures) and time.monotonic() - began >= self.seconds
        cards = {url: card for url, (card, _) in answers.items() if card.id != self.own_id}
        donors, unasked = list(donors_in(answers, self.own_id, self.own)), queue[PEERS_A_ROUND:]
        if not donors:  # Among many pods of other models, those that know one of ours save a long search.
            hinted = {url for card in cards.values() for url in card.others.get(self.own.model, ())}
            unasked.sort(key=lambda url: url not in hinted)
        findings = Findings(len(urls), unasked, cards, unresolved | failures, timed_out)
        self._download(donors, findings)
        return findings

    def _card(self, url: str) -> tuple[Card, float]:
        return Peer(url, self.token).call("GET", "fleet/card", Card, timeout=self.seconds), time.time()

    def _download(self, donors: list[Donor], findings: Findings) -> None:
        """What fails here is tried again in a later round."""
        chosen = {item: donor for item, ours in self.wanted.items() if (donor := choose(item, ours, self.own, donors))}
        informed = [donor for donor in donors if set(donor.engine.decisions) - set(self.own.decisions)]
        downloads: dict[str, Donor] = {item: donor for item, donor in chosen.items() if item != "freeze"}
        if informed:
            downloads["decisions"] = max(informed, key=lambda donor: max(donor.engine.decisions))
        fetch = {"reference": self._reference, "baseline": self._baseline, "decisions": self._decisions}
        got: dict[str, Any]
        got, failures = ask_each(downloads, lambda what: fetch[what](downloads[what]), _DOWNLOAD_SECONDS)
        findings.failures |= {downloads[what].url: why for what, why in failures.items()}
        findings.donors = {item: donor for item, donor in chosen.items() if item not in failures}
        findings.reference, findings.baseline = got.get("reference"), got.get("baseline")
        findings.decisions = got.get("decisions", [])

    def _reference(self, donor: Donor) -> Check:
        with tempfile.NamedTemporaryFile(dir=self.scratch, suffix=".npz") as file:
            file.write(self._get(donor, "reference", bytes))
            file.flush()
            return read_check(Path(file.name))

    def _baseline(self, donor: Donor) -> Baseline:
        baseline = Baseline.of(read_load_document(self._get(donor, "baseline", dict[str, Any])), self.model)
        # A person pins a baseline for one set of routers. Others must be free to learn their own.
        return replace(baseline, pinned=donor.engine.pinned and donor.engine.routers == self.own.routers)

    def _decisions(self, donor: Donor) -> list[Decision]:
        return on_our_clock(self._get(donor, "decisions", Decisions))

    def _get(self, donor: Donor, what: str, kind: type[T]) -> T:
        labels = {"model": donor.engine.model, "engine": donor.engine.engine}
        return Peer(donor.url, self.token).call("GET", f"fleet/{what}", kind, timeout=_DOWNLOAD_SECONDS, **labels)
