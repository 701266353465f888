"""How a command with `--all` reaches the fleet: through one agent, or else by itself."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from moescope.api.control import LEASE_SECONDS
from moescope.api.fleet import CommandStatus, FleetRequest, Survey
from moescope.cli.client import Client, shared_token
from moescope.errors import MoescopeError
from moescope.fleet.peer import TIMEOUT_SECONDS, NoAnswer, Peer
from moescope.fleet.survey import survey
from moescope.fleet.waves import Waves
from moescope.http import checked_peer

_NO_TOKEN = "--all needs the token; run as the agent's user with --dir, or set MOESCOPE_TOKEN"
_AGENT_SECONDS = 6 * TIMEOUT_SECONDS  # It may wait for a name server, and then twice for its peers.

T = TypeVar("T")


class Running(Protocol):
    """A `rebalance --all` that is under way."""

    def progress(self) -> CommandStatus: ...

    def cancel(self, why: str) -> None: ...


@dataclass
class ThroughAgent:
    """The agent asks its peers, so a laptop needs to reach only that one."""

    agent: Peer
    id: str = ""

    def survey(self) -> Survey:
        return self._call("POST", "fleet/survey", Survey)

    def start(self, order: FleetRequest) -> Running:
        self.id = self._call("POST", "fleet/commands", CommandStatus, order).id
        return self

    def progress(self) -> CommandStatus:
        return self._call("POST", f"fleet/commands/{self.id}", CommandStatus)

    def cancel(self, why: str) -> None:
        self._call("DELETE", f"fleet/commands/{self.id}", object)

    def _call(self, method: str, route: str, kind: type[T], body: object = None) -> T:
        try:
            return self.agent.call(method, route, kind, body, timeout=_AGENT_SECONDS)
        except NoAnswer as error:
            raise NoAnswer(f"the agent at {self.agent.url}: {error}") from None


@dataclass
class Directly:
    peers: list[str]
    token: str

    def survey(self) -> Survey:
        return survey(self.peers, self.token)

    def start(self, order: FleetRequest) -> Running:
        return Waves(order, self.peers, self.token, LEASE_SECONDS, None)


def find_fleet(dir: Path | None, url: str | None) -> ThroughAgent | Directly:
    """MOESCOPE_PEERS counts only where nothing names an agent."""
    peers = os.environ.get("MOESCOPE_PEERS", "").replace(",", " ").split()
    if peers and not (dir or url or os.environ.get("MOESCOPE_DIR")) and (token := shared_token()):
        return Directly([checked_peer(peer) for peer in peers], token)
    client = Client.find(dir, url)
    if not client.token:
        raise MoescopeError(_NO_TOKEN)
    return ThroughAgent(Peer(client.url, client.token))
