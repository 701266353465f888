"""What has happened to one engine since the agent started: its episodes and its restarts."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from moescope.api.state import STATES
from moescope.api.status import Episode, Event
from moescope.health.verdict import Verdict
from moescope.monitor.engine import Engine
from moescope.monitor.status import blindness, engine_status
from moescope.monitor.window import STALLED_SECONDS

KEPT = 200  # of the episodes that have ended, and of the events


class Timeline:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=KEPT)
        self._ended: deque[Episode] = deque(maxlen=KEPT)
        self._open: dict[str, Episode] = {}
        self._instances: dict[int, str] = {}  # the latest of each rank
        self._checkpoint = ""
        self._seen_at: float | None = None
        self._faults: dict[str, tuple[int, int]] = {}  # the tokens of each fault of the routing that holds
        self._turn: tuple[float, int] | None = None  # when one last began or ended: the time, and the judge's tokens

    @property
    def episodes(self) -> list[Episode]:
        return [*self._ended, *self._open.values()]

    def turn_within(self, since: float) -> int | None:
        """The judge's tokens at which a fault last began or ended, if that was noticed after the time `since`."""
        return self._turn[1] if self._turn and self._turn[0] > since else None

    def observe(self, engine: Engine) -> None:
        now = time.time()
        self.events.extend(self._events(engine, now))
        held = {episode.name: episode for episode in _holding(engine, now)}
        self._ended.extend(replace(episode, ended=now) for name, episode in self._open.items() if name not in held)
        self._open = {name: _continued(self._open.get(name, episode), episode) for name, episode in held.items()}
        self._follow_faults(engine.health.verdicts, engine.now)

    def _events(self, engine: Engine, now: float) -> Iterator[Event]:
        if self._seen_at is None:
            yield Event(now, "agent", "The agent began to follow this engine.")
        elif (silence := engine.now - self._seen_at) > STALLED_SECONDS:
            yield Event(now - silence, "agent", f"The agent stalled for {silence:.0f} s.")
        running = {rank.identity.rank: rank.instance for rank in engine.ranks}
        restarted = [rank for rank, instance in running.items() if self._instances.get(rank, instance) != instance]
        checkpoint = engine.model.fingerprint
        if restarted:
            yield Event(now, "engine", "The engine restarted.")
            self._instances = {}  # Its other ranks come by turns, and are the same restart.
        if self._checkpoint not in ("", checkpoint) and (restarted or running == self._instances):
            yield Event(now, "engine", f"The checkpoint changed from {self._checkpoint} to {checkpoint}.")
        self._instances |= running
        self._checkpoint, self._seen_at = checkpoint, engine.now

    def _follow_faults(self, verdicts: list[Verdict], now: float) -> None:
        faults = {own.condition: own.tokens for own in verdicts if own.tokens and own.severity != "info"}
        began = [tokens[0] for name, tokens in faults.items() if name not in self._faults]
        ended = [tokens[1] for name, tokens in self._faults.items() if name not in faults]
        if began or ended:
            self._turn = now, max(began + ended)
        self._faults = faults


def _holding(engine: Engine, now: float) -> Iterator[Episode]:
    absent = engine.stale or not (engine.ranks or engine.replayed)
    if state := engine_status(engine) if absent else blindness(engine):
        severity, text = STATES[state]
        yield Episode(state, severity or "info", now - engine.age * absent, None, (), text)
    if engine.health.verdicts and not absent:
        for held in engine.health.describe().verdicts:
            yield Episode(held.condition, held.severity, held.since or now, None, held.layers, held.summary)


def _continued(episode: Episode, latest: Episode) -> Episode:
    """It keeps every layer that it has reached, and its words from when it reached the most."""
    widest = max(episode, latest, key=lambda own: len(own.layers))
    return replace(widest, began=episode.began, layers=tuple(sorted({*episode.layers, *latest.layers})))
