"""Where an engine's reference check, baseline and freeze first came from.

A pod takes an item only from a peer whose origin is older than its own. So a fault that a lone new pod has learned is
replaced as soon as it meets an older pod, and never spreads the other way.
"""

from __future__ import annotations

import logging
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import msgspec

from moescope.api.fleet import Item, Origin
from moescope.atomic import replacing
from moescope.exchange.folder import Folder
from moescope.exchange.rank import EngineKey
from moescope.exchange.tuning import address_of

ITEMS: tuple[Item, ...] = get_args(Item)

log = logging.getLogger("moescope")


@dataclass(frozen=True)
class _Source:
    id: str
    since: float  # Unix time, by this machine's clock
    accepted: str | None = None
    peer: str = ""  # that it was taken from
    routers: str = ""  # the fingerprint of those that a baseline is in use for
    version: Literal[1] = 1  # of the file

    @classmethod
    def here(cls) -> _Source:
        return cls(secrets.token_hex(8), time.time())


class Origins:
    """Each is kept for as long as its item: in `state_dir`, or with a freeze in the exchange folder."""

    def __init__(self, state_dir: Path, folder: Folder, key: EngineKey) -> None:
        model, engine, experts = key
        name = address_of(model, engine.partition("@")[0], experts)  # The address of a pod changes with every restart.
        homes = {item: folder.agent if item == "freeze" else state_dir / "origins" for item in ITEMS}
        self._paths = {item: home / f"{name}.{item}.json" for item, home in homes.items()}
        self._sources = dict.fromkeys(ITEMS, _Source.here())
        for item, path in self._paths.items():
            with suppress(OSError, msgspec.DecodeError):
                self._sources[item] = msgspec.json.decode(path.read_bytes(), type=_Source)

    def of(self, item: Item) -> Origin:
        source = self._sources[item]
        return Origin(source.id, max(0.0, time.time() - source.since), source.accepted)

    def peer_of(self, item: Item) -> str:
        """The one that the item was taken from, or nothing if it is this pod's own."""
        return self._sources[item].peer

    def follow(self, routers: str) -> None:
        """Other routers learn a baseline of their own, which has no seniority."""
        if routers != self._sources["baseline"].routers:
            self._sources["baseline"] = replace(_Source.here(), routers=routers)

    def take(self, item: Item, origin: Origin, heard: float, peer: str) -> None:
        """`heard` is the Unix time at which the origin had that age."""
        self._sources[item] = _Source(
            origin.id, heard - origin.age_seconds, origin.accepted, peer, self._sources[item].routers
        )

    def accept(self, checkpoint: str) -> None:
        """The reference and the baseline keep their age, so that later pods take them as they would have the old."""
        for item in ("reference", "baseline"):
            self._sources[item] = replace(self._sources[item], accepted=checkpoint, peer="")

    def save(self) -> None:
        try:
            for item, path in self._paths.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as file:
                    file.write(msgspec.json.encode(self._sources[item]))
        except OSError as error:
            log.warning("after a restart this agent will count as new among its peers: %s", error)
