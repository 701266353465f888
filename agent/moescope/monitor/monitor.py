"""Follows the exchange folder, and keeps one Engine for each engine that publishes there."""

from __future__ import annotations

import logging
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from moescope.exchange.rank import EngineKey, RankState
from moescope.exchange.reader import Poll, Reader, Update
from moescope.monitor.engine import Engine
from moescope.monitor.ledger import Ledger
from moescope.monitor.state import default_state_dir
from moescope.monitor.timeline import Timeline
from moescope.routing.model import joined
from moescope.settings.agent import Settings

MAX_ENGINES = 16

log = logging.getLogger("moescope")


class Monitor:
    """Hold `lock` to read or change it or its engines."""

    def __init__(self, folder: Folder, settings: Callable[[], Settings]) -> None:
        self.folder = folder
        self.settings = settings
        self.state_dir = settings().state_dir or default_state_dir(folder)
        self.lock = threading.RLock()
        self.problems: list[str] = []  # with the folder, in the last tick
        self.notices: list[str] = []  # of engines that cannot be watched
        self.notes: deque[str] = deque(maxlen=4)  # about the latest engines that had to make room
        self.ledger = Ledger(folder.agent / "ledger")
        self.timelines: dict[EngineKey, Timeline] = defaultdict(Timeline)  # They outlast a change of checkpoint.
        self._reader = Reader(folder)
        self._engines: dict[EngineKey, Engine] = {}

    @property
    def engines(self) -> list[Engine]:
        """Running ones first, then the latest."""
        return sorted(self._engines.values(), key=lambda engine: (not engine.ranks, -engine.latest.started))

    def find(self, model: str | None = None, engine: str | None = None) -> Engine:
        """The engine with these labels. They may be left out where only one is running."""
        found = [e for e in self.engines if model in (None, e.labels[0]) and engine in (None, e.labels[1])]
        if not found:
            raise MoescopeError(f"no {'such ' if model or engine else ''}engine has published to {self.folder.root}")
        if len(found) > 1 and found[1].ranks:
            raise MoescopeError(f"several engines are running; name one of {[e.labels for e in found]}")
        return found[0]

    def gpus(self) -> frozenset[str]:
        """The UUIDs of the engines' GPUs. Those of an engine that has died stay, since a GPU may be the cause."""
        with self.lock:
            states = self.ledger.running.values() or self.ledger.states()
            return frozenset(uuid for state in states for uuid in state.identity.gpus)

    def tick(self, now: float) -> None:
        try:
            poll = self._reader.poll(self.ledger.retired)
        except OSError as error:
            poll = Poll([], set(), set(), [f"cannot read {self.folder.ranks}: {error.strerror}"], [], [])
        self.problems, self.notices = poll.problems + poll.untrusted, poll.notices
        self.ledger.compare(poll.present)
        for state in self.ledger.states():  # After a restart of the agent.
            if state.identity.key not in self._engines:
                self._admit(state, poll, now)
        updates: dict[EngineKey, list[Update]] = defaultdict(list)
        for update in poll.updates:
            state, key = update.state, update.state.identity.key
            if state.instance not in self.ledger.running:
                if key not in self._engines and not self._make_room(poll):
                    self.problems.append(f"more than {MAX_ENGINES} engines are running; {key[0]!r} is left out")
                    continue
                self.ledger.update(state)
                if self._admit(state, poll, now):
                    updates[key].clear()
            elif self.ledger.running[state.instance].identity.model != state.identity.model:  # It has new weights.
                self.ledger.update(state)
                self._admit(state, poll, now)
            self.ledger.update(state)
            updates[key].append(update)
        for key, engine in self._engines.items():
            engine.advance(now, updates[key])
        for instance in poll.ended:
            if last := self.ledger.running.get(instance):
                _log_end(last)
            self.ledger.retire(instance)
        self._tell_apart()
        for key, engine in self._engines.items():
            self.timelines[key].observe(engine)

    def close(self) -> None:
        self.ledger.save()
        for engine in self._engines.values():
            engine.health.close()

    def _admit(self, state: RankState, poll: Poll, now: float) -> bool:
        """Gives a new rank its engine. True if that replaced one of another checkpoint."""
        key = state.identity.key
        others = [
            other
            for other in self.ledger.running.values()
            if other.identity.key == key and other is not state and self._belong_together(other, state, poll)
        ]
        model = joined(rank.identity.model for rank in (*others, state))
        engine = self._engines.get(key)
        if engine is not None and not others:
            engine.restarted()
        if engine is not None and engine.model == model:
            return False
        if engine is not None:
            engine.health.close()
        self._engines[key] = Engine(key, model, self.ledger, self.settings, self.state_dir, now)
        if engine is not None and engine.model.layers == model.layers:
            self._engines[key].history = engine.history
        return engine is not None and not others

    @staticmethod
    def _belong_together(earlier: RankState, later: RankState, poll: Poll) -> bool:
        """Whether the earlier rank was still running when the later one started."""
        running = earlier.instance in poll.present and earlier.instance not in poll.ended
        return running or earlier.beat >= later.started

    def _make_room(self, poll: Poll) -> bool:
        ended = [engine for engine in self._engines.values() if {rank.instance for rank in engine.ranks} <= poll.ended]
        if len(self._engines) >= MAX_ENGINES and ended:
            oldest = min(ended, key=lambda engine: engine.latest.started)
            self.notes.append(
                f"The agent follows at most {MAX_ENGINES} engines, so it has dropped the totals of {oldest.key[0]!r} "
                f"on {oldest.key[1]!r}, which has ended after {oldest.counters()[1].tokens.max():,.0f} tokens."
            )
            log.warning("%s", self.notes[-1])
            self._engines.pop(oldest.key).health.close()
            self.ledger.forget(oldest.key)
            self.timelines.pop(oldest.key, None)
        return len(self._engines) < MAX_ENGINES

    def _tell_apart(self) -> None:
        """Two models of one name and different sizes must not share series."""
        names = Counter(key[:2] for key in self._engines)
        for (model, label, experts), engine in self._engines.items():
            engine.labels = (model, label if names[model, label] == 1 else f"{label}-{experts}e")


def _log_end(state: RankState) -> None:
    who, progress = state.identity, state.reports.progress
    rank = f"{who.model.name!r}: rank {who.rank} of {who.engine!r}"
    if progress is None or progress.closed:
        log.info("%s has ended", rank)
    else:
        log.warning("%s is gone without a last heartbeat: it was killed or stopped by a signal, or has crashed", rank)
