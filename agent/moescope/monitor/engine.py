"""One engine as the agent sees it: its ranks merged, and its recent steps measured."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from moescope.exchange.rank import EngineKey, RankState
from moescope.exchange.reader import Update
from moescope.health.engine import EngineHealth
from moescope.monitor.imbalance import TimedSteps
from moescope.monitor.intake import Intake
from moescope.monitor.ledger import Ledger
from moescope.monitor.window import History, Window
from moescope.routing.actions import ROUTER_ACTIONS
from moescope.routing.imbalance import ImbalanceCost
from moescope.routing.measures import Measures, ratio
from moescope.routing.model import Model
from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope.routing.tally import Tally
from moescope.settings.agent import Settings
from moescope_rebalance.cache import scaled_to

_JUDGE_SECONDS = 0.9


class Engine:
    """Read and change it under the monitor's lock. A new checkpoint gets a new Engine, and keeps the totals."""

    def __init__(
        self,
        key: EngineKey,
        model: Model,
        ledger: Ledger,
        settings: Callable[[], Settings],
        state_dir: Path,
        now: float,
    ) -> None:
        self.key = key
        self.model = model
        self.labels = key[:2]  # model, engine
        self.health = EngineHealth(model, settings, state_dir)
        self._intake = Intake(model, settings, self.totals, now)
        self.misses, self.samples = self._intake.misses, self._intake.samples
        self.history = History()
        self.steered = False
        self.now = now
        self._ledger = ledger
        self._settings = settings
        self._window = Window(len(model.layers), model.experts)
        self._measured: tuple[Tally, Measures] | None = None
        self._numbers: set[int] = set()  # of the ranks seen in this folder since none was running
        self._empty = self._window.tally
        self._steering: set[str] = set()  # the router's actions in any of the steps that have yet to be judged
        self._any_steered = False
        self._judged_at = 0.0
        self._ranks: tuple[object, list[RankState]] = None, []  # with the moment that they are of
        self._counters: tuple[int, tuple[tuple[int, ...], Tally]] | None = None  # with the ledger's changes

    @property
    def ranks(self) -> list[RankState]:
        """The ranks that have not ended or vanished, by number."""
        ledger = self._ledger
        if (moment := (ledger.changes, self.now)) != self._ranks[0]:
            own = (state for state in ledger.running.values() if state.identity.key == self.key)
            own = (state for state in own if state.instance not in ledger.missing or self.is_fresh(state))
            self._ranks = moment, sorted(own, key=lambda state: (state.identity.rank, state.started))
        return self._ranks[1]

    @property
    def latest(self) -> RankState:
        """The state that was published last, by a running rank or an ended one."""
        return max(self._states(), key=lambda state: state.beat)

    @property
    def age(self) -> float:
        """Seconds since the last heartbeat of the most silent running rank, or else of the last one to end."""
        return max(0.0, self.now - min((state.beat for state in self.ranks), default=self.latest.beat))

    @property
    def stale(self) -> bool:
        """No rank is heard from, so the window no longer describes the present. A finished replay stays on show."""
        return not self.replayed and not self.is_fresh(self.latest)

    @property
    def replayed(self) -> bool:
        return self.latest.identity.kind == "replay"

    @property
    def killed(self) -> bool:
        """It has ended, and its last rank did not close its hook."""
        progress = self.latest.reports.progress
        return not self.ranks and progress is not None and not progress.closed

    @property
    def up(self) -> bool:
        """Every rank of this folder is running, heard from and recording. An idle engine is up."""
        well = {state.identity.rank for state in self.ranks if self.is_fresh(state) and not state.reports.error}
        return bool(well) and well >= self._numbers

    @property
    def partial(self) -> bool:
        """Some ranks publish to other agents."""
        return 0 < len(self._numbers) < self.latest.identity.ranks

    @property
    def can_wait(self) -> bool:
        """It is well and unsteered, and its ranks have just been judged together, which they are once a second."""
        troubled = self.steered or any(verdict.severity != "info" for verdict in self.health.verdicts)
        return len(self._numbers) > 1 and self._judged_at == self.now and not troubled

    @property
    def placement(self) -> Placement | None:
        """The engine's own for all of the model's layers, else the what-if topology, if one is set."""
        placed = {state.identity.model.layers: state.placement for state in self.ranks if state.placement}
        rows = {layer: row for layers, part in placed.items() for layer, row in zip(layers, part.slots, strict=True)}
        if not placed:
            return self._intake.what_if()
        if tuple(sorted(rows)) != self.model.layers or len({row.shape for row in rows.values()}) > 1:
            return None
        return Placement(np.array([rows[layer] for layer in self.model.layers]), next(iter(placed.values())).devices)

    @property
    def window(self) -> Tally:
        return self._empty if self.stale else self._window.tally

    @property
    def measures(self) -> Measures:
        window = self.window
        if self._measured is None or self._measured[0] is not window:
            self._measured = window, Measures.of(window, self.model.top_k)
        return self._measured[1]

    @property
    def miss_ratios(self) -> Array:
        """As `MissCurve.ratios`. An engine's own cache has another policy, so there they follow its measured misses."""
        ratios, cache, window = self.misses.ratios(), self.latest.reports.cache, self.window
        if cache is None or not cache.flag:
            return ratios
        return scaled_to(ratios, cache.size, float(ratio(window.cache_misses.sum(), window.cache_lookups.sum())))

    @property
    def imbalance(self) -> ImbalanceCost | None:
        """What the busiest GPUs cost in the window. None where steps cannot be set against their routes."""
        # Ranks in other pods may have shares of each step.
        if self.stale or self.partial:
            return None
        return self._intake.timed.cost(self.now - self._settings().window_seconds)

    @property
    def tokens_per_second(self) -> Array:
        """[phases], over the window."""
        seconds = min(self._settings().window_seconds, max(self.now - self._intake.since, 1.0))
        return np.asarray(self.window.phase_tokens.max(axis=0) / (np.nan if self.stale else seconds))

    @property
    def counting(self) -> dict[str, list[int]]:
        """The layers by how their routes are known: "counted", "recomputed", "sampled" in the window, or "unseen"."""
        methods = dict.fromkeys(self.model.layers, "counted")
        reports, since = [state.reports for state in self.ranks], self.now - self._settings().window_seconds
        for own in sorted(filter(None, (each.recomputed for each in reports)), key=lambda own: own.sampled_at or 0):
            methods |= dict.fromkeys(
                own.layers, "sampled" if own.sampled_at and own.sampled_at > since else "recomputed"
            )
        if unseen := {layer for each in reports if each.unseen for layer in each.unseen.layers}:
            idle = np.compress(self.window.tokens == 0, self.model.layers).tolist()
            methods |= dict.fromkeys(unseen.intersection(idle), "unseen")
        layers: dict[str, list[int]] = {}
        for layer in self.model.layers if reports else ():
            layers.setdefault(methods[layer], []).append(layer)
        return layers

    def totals(self) -> Tally:
        """Of the model's layers, since the folder was made, over every rank that ever published to it."""
        layers, totals = self.counters()
        return totals.in_layers(layers, self.model.layers)

    def counters(self) -> tuple[tuple[int, ...], Tally]:
        """The same with the layers that only earlier models of this name had, so that no sum over layers goes back."""
        if self._counters is None or self._counters[0] != self._ledger.changes:
            states = self._states()
            layers = tuple(sorted(set(self.model.layers).union(*(state.identity.model.layers for state in states))))
            parts = (state.totals.in_layers(state.identity.model.layers, layers) for state in states)
            self._counters = (
                self._ledger.changes,
                (layers, sum(parts, self._empty.in_layers(self.model.layers, layers))),
            )
        return self._counters[1]

    def advance(self, now: float, updates: list[Update]) -> None:
        """Takes in the batches that ranks have published since the last call."""
        self.now = now
        settings = self._settings()
        self._numbers |= {state.identity.rank for state in self.ranks}
        for state in (update.state for update in updates if update.has_batches):
            # The ranks' own word counts too: a restarted agent reads their backlog before its controller has run.
            self._steering |= _router_actions(state)
            self._any_steered = self._any_steered or self.steered or bool(self._steering)
        new = self._intake.take(now, updates, self.ranks)
        # Ranks publish by turns, and judging them together costs less.
        if len(self._numbers) < 2 or now - self._judged_at >= _JUDGE_SECONDS:
            self._judge()
        self.health.tick(now, self.ranks)
        self._window.advance(now, settings.window_seconds, new)
        if new is not None:
            self.history.add(new.counts)
        if self.history.is_due(now):
            self.history.mark(now, self.measures)

    def restarted(self) -> None:
        """The next ranks may be fewer or more than the last."""
        self._numbers.clear()
        self._intake.timed = TimedSteps()

    def _judge(self) -> None:
        if self._intake.has_unjudged:
            self._judged_at = self.now
            for block in self._intake.unjudged():
                self.health.feed(block, self._any_steered, self._steering)
            self._any_steered, self._steering = False, set()

    def _states(self) -> list[RankState]:
        return [state for state in self._ledger.states() if state.identity.key == self.key]

    def is_fresh(self, state: RankState) -> bool:
        return abs(self.now - state.beat) <= self._settings().stale_seconds


def _router_actions(state: RankState) -> set[str]:
    report = state.reports.steering
    return set(report.actions).intersection(ROUTER_ACTIONS) if report and report.actions else set()
