"""The agent: its parts, and the loop that drives them."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Callable

from moescope.collectors.agent import AgentCollector
from moescope.collectors.cache import CacheCollector
from moescope.collectors.check import CheckCollector
from moescope.collectors.conditions import ConditionsCollector
from moescope.collectors.control import ControlCollector
from moescope.collectors.engine import EngineCollector
from moescope.collectors.gpu import GpuCollector
from moescope.collectors.imbalance import ImbalanceCollector
from moescope.collectors.peers import PeersCollector
from moescope.collectors.process import ProcessCollector
from moescope.collectors.ranks import RankCollector
from moescope.collectors.routing import RoutingCollector
from moescope.collectors.scrape import Scrape
from moescope.control.loop import ControlLoop
from moescope.errors import MoescopeError
from moescope.exchange.presence import Presence
from moescope.exchange.users import UntrustedOwner
from moescope.fleet.fleet import Fleet
from moescope.monitor.monitor import Monitor
from moescope.server.memory import release_unused
from moescope.settings.live import LiveSettings

TICK_SECONDS = 0.5
_UPKEEP_SECONDS = 2.0
_RELEASE_SECONDS = 20.0

log = logging.getLogger("moescope")


class Agent:
    def __init__(self, settings: LiveSettings, url: str) -> None:
        """Raises MoescopeError if another agent or user has the folder. Other trouble shows in `problems`."""
        self.settings = settings
        self.url = url
        self.local_token = secrets.token_urlsafe(24)
        self._faults: dict[str, str] = {}
        self._presence = Presence(settings().folder)
        try:
            self._presence.maintain(url, self.local_token)
        except UntrustedOwner as error:
            raise MoescopeError(str(error)) from None
        except OSError as error:
            self._note("folder", error)
        self.monitor = Monitor(settings().folder, settings)
        self.control = ControlLoop(self.monitor)
        self.fleet = Fleet(self.control, settings, url, self.local_token)
        self.gpus = GpuCollector(self.monitor.gpus, settings().folder)
        self.scrape = Scrape(
            [
                RoutingCollector(self.monitor),
                EngineCollector(self.monitor),
                ImbalanceCollector(self.monitor),
                RankCollector(self.monitor),
                ConditionsCollector(self.monitor),
                CheckCollector(self.control),
                CacheCollector(self.monitor),
                ControlCollector(self.control),
                PeersCollector(self.fleet),
                self.gpus,
                ProcessCollector(self.monitor),
                AgentCollector(settings, lambda: list(self._faults.values())),
            ]
        )
        self.ticked = time.monotonic()
        self._upkeep_due = self._release_due = 0.0
        self._skipping = False  # The loop is leaving out a tick.
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)

    @property
    def tokens(self) -> list[str]:
        """The one in the exchange folder works beside a configured one, which so never has to be written there."""
        return [token for token in (self.local_token, self.settings.token) if token]

    @property
    def problems(self) -> list[str]:
        """What keeps the agent from doing its whole job."""
        found = (self.settings.problem, *self._faults.values(), *self.monitor.problems, *self.monitor.notices)
        return [problem for problem in found if problem]

    def start(self) -> None:
        self.tick()  # So that the first scrape has the totals.
        self.gpus.start()
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()
        self.gpus.stop()
        with self.monitor.lock:
            self._guarded("fleet", self.fleet.close)
            self._guarded("controller", self.control.close)
            self._guarded("monitor", self.monitor.close)
        self._presence.close()

    def tick(self) -> None:
        if time.monotonic() >= self._upkeep_due:
            self._upkeep_due = time.monotonic() + _UPKEEP_SECONDS
            self._guarded("settings", self.settings.refresh)
            self._guarded("folder", lambda: self._presence.maintain(self.url, self.local_token))
        self._advance()
        if self.ticked >= self._release_due:
            self._release_due = self.ticked + _RELEASE_SECONDS
            release_unused()

    def catch_up(self) -> None:
        """Makes up for a tick that the loop has left out, so that no request finds the agent further behind for it."""
        with self.monitor.lock:
            if self._skipping and time.monotonic() - self.ticked > TICK_SECONDS:
                self._advance()

    def _advance(self) -> None:
        with self.monitor.lock:
            now = self.ticked = time.monotonic()
            self._skipping = False
            self._guarded("monitor", lambda: self.monitor.tick(now))
            self._guarded("fleet", lambda: self.fleet.tick(now))
            self._guarded("controller", lambda: self.control.tick(now))

    def _run(self) -> None:
        while not self._stop.wait(max(0.05, self._next_tick() - time.monotonic())):
            self.tick()

    def _next_tick(self) -> float:
        """Waking costs more than reading, so a tick is left out if it would judge nothing and nothing waits for it."""
        with self.monitor.lock:
            running = [engine for engine in self.monitor.engines if engine.ranks]
            self._skipping = bool(running and not self._faults) and all(
                engine.can_wait and not self.control.of(engine).checker.describe().running for engine in running
            )
            return self.ticked + TICK_SECONDS * (1 + self._skipping)

    def _guarded(self, part: str, work: Callable[[], None]) -> None:
        try:
            work()
            self._faults.pop(part, None)
        except Exception as error:
            self._note(part, error)

    def _note(self, part: str, error: Exception) -> None:
        fault = f"{part}: {error}"
        if self._faults.get(part) != fault:
            log.warning("%s", fault, exc_info=not isinstance(error, OSError | MoescopeError))
        self._faults[part] = fault
