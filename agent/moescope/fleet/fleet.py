"""An agent's dealings with its peers."""

from __future__ import annotations

import secrets
import socket
from collections import deque

from moescope.api.fleet import Card, Order, Survey
from moescope.control.loop import ControlLoop
from moescope.errors import MoescopeError
from moescope.exchange.rank import EngineKey
from moescope.fleet.member import Member
from moescope.fleet.peer import TIMEOUT_SECONDS
from moescope.fleet.survey import survey
from moescope.fleet.waves import Waves
from moescope.monitor.engine import Engine
from moescope.settings.live import LiveSettings

_REMEMBERED_COMMANDS = 8
_NO_TOKEN = "`peers` is set, but peers need a shared token; give each the same `token` or `token_file`"


class Fleet:
    """Call it under the monitor's lock, unless a method says otherwise. Under the lock it never waits for a peer."""

    def __init__(self, control: ControlLoop, settings: LiveSettings, url: str, local_token: str) -> None:
        self._control, self._settings, self._url, self._local_token = control, settings, url, local_token
        self._id = secrets.token_hex(8)
        self._members: dict[EngineKey, Member] = {}
        self._commands: deque[Waves] = deque()

    @property
    def note(self) -> str:
        """It is no problem, since a pod's Secret may come later than its settings."""
        return _NO_TOKEN if self._settings().peers and not self._settings.token else ""

    def of(self, engine: Engine) -> Member:
        if engine.key not in self._members:
            self._members[engine.key] = Member(engine, self._control)
        member = self._members[engine.key]
        member.engine = engine
        return member

    def tick(self, now: float) -> None:
        self._members = {engine.key: self.of(engine) for engine in self._control.monitor.engines}
        for member in self._members.values():
            member.tick(now)

    def card(self) -> Card:
        engines = [self.of(engine).card() for engine in self._control.monitor.engines]
        return Card(self._id, socket.gethostname(), self._control.frozen_by_hand, engines)

    def survey(self) -> Survey:
        """It waits for every peer, so hold no lock."""
        if self.note:
            raise MoescopeError(self.note)
        return survey(self._settings().peers, self._settings.token or self._local_token, self._url)

    def start(self, order: Order) -> Waves:
        settings, token = self._settings(), self._settings.token
        if not (settings.peers and token):
            raise MoescopeError(self.note or "this agent knows no others; set `peers`, or leave out --all")
        self._commands.append(
            waves := Waves(order, settings.peers, token, settings.controller.lease_seconds, self._url)
        )
        if len(self._commands) > _REMEMBERED_COMMANDS:
            self._commands.popleft().cancel("too many later commands have come")
        return waves

    def command(self, id: str) -> Waves:
        for waves in self._commands:
            if waves.id == id:
                return waves
        raise MoescopeError("the agent does not know this command, perhaps after a restart")

    def cancel_commands(self) -> None:
        """It waits for the peers to undo them, so hold no lock."""
        for waves in list(self._commands):
            waves.cancel("the agent that carried it out was stopped", TIMEOUT_SECONDS)

    def close(self) -> None:
        for member in self._members.values():
            member.undo_trial("the agent stopped")
