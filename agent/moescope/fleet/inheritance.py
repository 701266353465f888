"""What one engine takes from its peers, and what it offers them."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import Future
from dataclasses import replace

from moescope.api.fleet import EngineCard, Item, Origin
from moescope.control.checks.targets import SERVERS
from moescope.control.loop import ControlLoop
from moescope.errors import MoescopeError
from moescope.fleet.member import Member
from moescope.fleet.origins import ITEMS, Origins
from moescope.fleet.peer import in_background
from moescope.fleet.search import PEERS_A_ROUND, Findings, Search
from moescope.fleet.search_timing import SearchTiming
from moescope.fleet.survey import name_of
from moescope.health.baseline import Baseline
from moescope.routing.check import Check
from moescope.routing.model import Model

_NAMES: dict[Item, str] = {"reference": "the reference check", "baseline": "the baseline", "freeze": "a freeze"}


class Inheritance:
    """Call it under the monitor's lock. It never waits for a peer."""

    def __init__(self, member: Member, control: ControlLoop, agent_id: str) -> None:
        self.member = member
        self.origins = Origins(control.monitor.state_dir, control.monitor.folder, member.engine.key)
        self.origins.follow(member.engine.model.router_fingerprint)
        self.findings: Findings | None = None  # of the latest round, without what it downloaded
        self.asked: Counter[str] = Counter()  # peers, by "answered" or "failed"
        self.others: dict[str, list[str]] = {}  # by model, the URLs of the sound peers that have answered last
        self._control, self._agent_id = control, agent_id
        self._timing: SearchTiming | None = None  # None while there are no peers to ask
        self._round: Future[Findings] | None = None
        self._subject: tuple[Model, tuple[str, ...], str | None] | None = None
        self._acceptances = 0
        self._starting = False

    def card(self) -> EngineCard:
        card, health = self.member.card(), self.member.engine.health
        has = {"reference": self._reference(), "baseline": health.trusted_baseline, "freeze": True}
        return replace(
            card,
            sound=card.running and not card.harmed and not self._starting,
            offers={item: self.origins.of(item) for item in ITEMS if has[item] is not None},
            inherited=[item for item in ITEMS if self.origins.peer_of(item)],
            pinned=health.baseline.pinned and not health.describe_baseline().file,
        )

    def offered_reference(self) -> Check:
        if not self.card().sound or (reference := self._reference()) is None:
            raise MoescopeError("this engine has no reference check that others should take")
        return reference

    def offered_baseline(self) -> Baseline:
        if not self.card().sound or (baseline := self.member.engine.health.trusted_baseline) is None:
            raise MoescopeError("this engine has no baseline that others should take")
        return baseline

    def tick(self, now: float, peers: tuple[str, ...], token: str | None) -> None:
        engine, checker = self.member.engine, self.member.loop.checker
        if (subject := (engine.model, peers, token)) != self._subject:
            self._subject, self._round, self.findings = subject, None, None
            self._timing = SearchTiming(now) if peers and token else None
            self.origins.follow(engine.model.router_fingerprint)
            if self._timing:
                self.origins.save()
        if checker.acceptances != self._acceptances:
            self._acceptances, self._round = checker.acceptances, None
            self.origins.accept(engine.model.fingerprint)
            self.origins.save()
        if self._timing and token:
            self._search(self._timing, now, peers, token)
        checker.held = self._starting = self._timing is not None and self._timing.is_starting(now)

    def _search(self, timing: SearchTiming, now: float, peers: tuple[str, ...], token: str) -> None:
        if self._round and self._round.done():
            finished, self._round, findings = self._round, None, None
            try:
                self._take(findings := finished.result())
            finally:
                timing.after(findings, all(map(self.origins.peer_of, self._wanted())), now)
        if self._round is None and now >= timing.due and not self.member.engine.stale:
            own = self._agent_id, self.card(), self.member.engine.model, self._wanted()
            unasked = self.findings.unasked if self.findings else []
            search = Search(peers, token, *own, unasked, timing.wait_seconds, self._control.monitor.folder.agent)
            self._round = in_background(search.run)

    def _wanted(self) -> dict[Item, Origin]:
        """What a person has given this agent stays."""
        engine = self.member.engine
        checked = engine.latest.identity.kind in SERVERS and not self._control.monitor.settings().check.reference
        wanted = {"reference": checked, "baseline": not engine.health.baseline.pinned, "freeze": True}
        return {item: self.origins.of(item) for item in ITEMS if wanted[item]}

    def _take(self, findings: Findings) -> None:
        self.findings = replace(findings, reference=None, baseline=None, decisions=[])
        self.asked.update(answered=len(findings.cards), failed=len(findings.failures))
        for url, card in findings.cards.items():
            for model in {engine.model for engine in card.engines if engine.sound}:
                self.others[model] = list(dict.fromkeys([url, *self.others.get(model, ())]))[:PEERS_A_ROUND]
        if findings.decisions:
            self.member.take(findings.decisions, from_command=False)
        taken = {item: donor for item, donor in findings.donors.items() if item in self._wanted()}
        for item, donor in taken.items():
            name = name_of(donor.url, donor.agent)
            if item == "reference" and findings.reference:
                self.member.loop.checker.adopt(findings.reference)
            elif item == "baseline" and findings.baseline:
                self.member.engine.health.adopt(findings.baseline)
            elif item == "freeze" and donor.agent.frozen:
                self._control.freeze(True)
            self.origins.take(item, donor.engine.offers[item], donor.heard, name)
            if item != "freeze" or donor.agent.frozen:
                self.member.loop.reconciler.note(item, "peer", "noted", f"took {_NAMES[item]} from {name}")
        if taken:
            self.origins.save()

    def _reference(self) -> Check | None:
        return self.member.loop.checker.reference
