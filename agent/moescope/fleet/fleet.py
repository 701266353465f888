"""An agent's dealings with its peers."""

from __future__ import annotations

import secrets
import socket

from moescope.api.fleet import Card, FleetRequest, Survey
from moescope.control.loop import ControlLoop
from moescope.control.recent import RecentWork
from moescope.errors import MoescopeError
from moescope.exchange.rank import EngineKey
from moescope.fleet.inheritance import Inheritance
from moescope.fleet.member import Member
from moescope.fleet.peer import TIMEOUT_SECONDS
from moescope.fleet.survey import name_of, survey
from moescope.fleet.targets import listed
from moescope.fleet.waves import Waves
from moescope.monitor.engine import Engine
from moescope.settings.live import LiveSettings

_REMEMBERED_COMMANDS = 8
_NO_PEERS = "this agent knows no others; set `peers`, or leave out --all"
_NO_TOKEN = "`peers` is set, but peers need a shared token; give each the same `token` or `token_file`"


class Fleet:
    """Call it under the monitor's lock, unless a method says otherwise. Under the lock it never waits for a peer."""

    def __init__(self, control: ControlLoop, settings: LiveSettings, url: str, local_token: str) -> None:
        self._control, self._settings, self._url, self._local_token = control, settings, url, local_token
        self._id = secrets.token_hex(8)
        self._inheritances: dict[EngineKey, Inheritance] = {}
        self.commands = RecentWork[Waves](
            _REMEMBERED_COMMANDS,
            displaced="too many later commands have come",
            unknown="the agent does not know this command, perhaps after a restart",
        )

    @property
    def inheritances(self) -> list[Inheritance]:
        return [self.inheritance(engine) for engine in self._control.monitor.engines]

    @property
    def notes(self) -> list[str]:
        """These are no problems: a pod's Secret may come later than its settings, and a first pod has no peers."""
        if self._lacks_token:
            return [_NO_TOKEN]
        lone = [
            inheritance.findings
            for inheritance in self._inheritances.values()
            if inheritance.findings and not inheritance.asked["answered"]
        ]
        failures = {name_of(url): why for findings in lone for url, why in findings.failures.items()}
        return [f"No peer has answered yet; {listed(failures)}."] if failures else []

    def inheritance(self, engine: Engine) -> Inheritance:
        if engine.key not in self._inheritances:
            self._inheritances[engine.key] = Inheritance(Member(engine, self._control), self._control, self._id)
        inheritance = self._inheritances[engine.key]
        inheritance.member.engine = engine
        return inheritance

    def member(self, engine: Engine) -> Member:
        return self.inheritance(engine).member

    def tick(self, now: float) -> None:
        self._inheritances = {inheritance.member.engine.key: inheritance for inheritance in self.inheritances}
        for inheritance in self._inheritances.values():
            inheritance.member.tick(now)
            inheritance.tick(now, self._settings().peers, self._settings.token)

    def card(self) -> Card:
        others: dict[str, list[str]] = {}
        for inheritance in self._inheritances.values():
            others |= inheritance.others
        engines = [inheritance.card() for inheritance in self.inheritances]
        return Card(self._id, socket.gethostname(), self._control.frozen_by_hand, engines, others)

    def survey(self) -> Survey:
        """It waits for every peer, so hold no lock."""
        if self._lacks_token:
            raise MoescopeError(_NO_TOKEN)
        return survey(self._settings().peers, self._settings.token or self._local_token, self._url)

    def start(self, order: FleetRequest) -> Waves:
        settings, token = self._settings(), self._settings.token
        if not (settings.peers and token):
            raise MoescopeError(_NO_TOKEN if settings.peers else _NO_PEERS)
        return self.commands.add(Waves(order, settings.peers, token, settings.controller.lease_seconds, self._url))

    def cancel_commands(self) -> None:
        """It waits for the peers to undo them, so hold no lock."""
        for waves in self.commands:
            waves.cancel("the agent that carried it out was stopped", TIMEOUT_SECONDS)

    def close(self) -> None:
        for inheritance in self._inheritances.values():
            inheritance.member.undo_trial("the agent stopped")

    @property
    def _lacks_token(self) -> bool:
        return bool(self._settings().peers and not self._settings.token)
