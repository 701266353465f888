"""One engine as the agent sees it: its ranks merged, and its recent steps measured."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from moescope.exchange.rank import Batch, EngineKey, RankState
from moescope.exchange.reader import Update
from moescope.health.engine import EngineHealth
from moescope.monitor.backlog import Read, blocks
from moescope.monitor.imbalance import TimedSteps
from moescope.monitor.ledger import Ledger
from moescope.monitor.samples import LoadSamples
from moescope.monitor.window import History, Window
from moescope.routing.actions import ROUTER_ACTIONS
from moescope.routing.cache import MissCurve
from moescope.routing.imbalance import ImbalanceCost
from moescope.routing.measures import Measures, ratio
from moescope.routing.model import Model
from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope.routing.tally import Tally
from moescope.settings.agent import Settings
from moescope_rebalance.cache import scaled_to

_JUDGE_SECONDS = 0.9
_IDLE_SECONDS = 5.0
_EXAMINED_CELLS = 1 << 18  # of a live batch, for overflow and unique experts: 16 steps of 61 x 256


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
        self.misses = MissCurve(len(model.layers), model.experts)
        self.samples = LoadSamples(model)
        self.timed = TimedSteps()
        self.history = History()
        self.steered = False
        self.now = self._since = now
        self._ledger = ledger
        self._settings = settings
        self._window = Window(len(model.layers), model.experts)
        self._measured: tuple[Tally, Measures] | None = None
        self._numbers: set[int] = set()  # of the ranks seen in this folder since none was running
        self._empty = self._window.tally
        self._unjudged: list[Read] = []
        self._steering: set[str] = set()  # the router's actions in any of those steps
        self._any_steered = False
        self._judged_at = 0.0
        self._sampled = "", now  # the rank whose steps predict the misses, and when it last had any

    @property
    def ranks(self) -> list[RankState]:
        """The ranks that have not ended or vanished, by number."""
        own = (state for state in self._ledger.running.values() if state.identity.key == self.key)
        own = (state for state in own if state.instance not in self._ledger.missing or self.is_fresh(state))
        return sorted(own, key=lambda state: (state.identity.rank, state.started))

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
    def placement(self) -> Placement | None:
        """The engine's own for all of the model's layers, else the what-if topology, if one is set."""
        placed = {state.identity.model.layers: state.placement for state in self.ranks if state.placement}
        rows = {layer: row for layers, part in placed.items() for layer, row in zip(layers, part.slots, strict=True)}
        if not placed:
            return self._what_if(len(self.model.layers))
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
        return self.timed.cost(self.now - self._settings().window_seconds)

    @property
    def tokens_per_second(self) -> Array:
        """[phases], over the window."""
        seconds = min(self._settings().window_seconds, max(self.now - self._since, 1.0))
        return np.asarray(self.window.phase_tokens.max(axis=0) / (np.nan if self.stale else seconds))

    @property
    def counting(self) -> dict[str, list[int]]:
        """The layers by how their routes are known: "counted", "recomputed", "sampled" in the window, or "unseen"."""
        methods, idle = (
            dict.fromkeys(self.model.layers, "counted"),
            set(np.compress(self.window.tokens == 0, self.model.layers)),
        )
        reports, since = [state.reports for state in self.ranks], self.now - self._settings().window_seconds
        for own in sorted(filter(None, (each.recomputed for each in reports)), key=lambda own: own.sampled_at or 0):
            methods |= dict.fromkeys(
                own.layers, "sampled" if own.sampled_at and own.sampled_at > since else "recomputed"
            )
        methods |= {layer: "unseen" for each in reports if each.unseen for layer in each.unseen.layers if layer in idle}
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
        states = self._states()
        layers = tuple(sorted(set(self.model.layers).union(*(state.identity.model.layers for state in states))))
        parts = (state.totals.in_layers(state.identity.model.layers, layers) for state in states)
        return layers, sum(parts, self._empty.in_layers(self.model.layers, layers))

    def advance(self, now: float, updates: list[Update]) -> None:
        """Takes in the batches that ranks have published since the last call."""
        self.now = now
        settings = self._settings()
        self._numbers |= {state.identity.rank for state in self.ranks}
        new: Tally | None = None
        for state, batch in ((own.state, batch) for own in updates if self._fits(own.state) for batch in own.batches):
            # The ranks' own word counts too: a restarted agent reads their backlog before its controller has run.
            self._steering |= _router_actions(state)
            self._any_steered = self._any_steered or self.steered or bool(self._steering)
            self._predict_misses(state, batch)
            if state.identity.kind == "replay" or now - batch.beat <= settings.window_seconds:
                self._since = min(self._since, batch.beat)
                self._unjudged.append(Read(state, batch, self._tally(state, batch)))
                new = _plus(new, self._unjudged[-1].tally)
                if state.identity.kind != "replay" and state.identity.model.layers == self.model.layers:
                    self.samples.feed(state.identity.rank, batch.steps, batch.beat, settings.window_seconds)
                    self.timed.feed(state, batch)
        self.timed.settle(self.ranks)
        self.samples.expire(now - settings.window_seconds)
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
        self.timed = TimedSteps()

    def _predict_misses(self, state: RankState, batch: Batch) -> None:
        # A cache serves one rank's steps in their order, so one rank stands for all, until it falls idle or ends.
        instance, heard = self._sampled
        taken = state.instance != instance and instance in self._ledger.running and batch.beat - heard < _IDLE_SECONDS
        if state.identity.model.layers == self.model.layers and not taken:
            self._sampled = state.instance, batch.beat
            self.misses.feed(batch.steps)

    def _judge(self) -> None:
        if self._unjudged:
            reads, self._unjudged, self._judged_at = self._unjudged, [], self.now
            for block in blocks(reads, self._settings().conditions, self._tally):
                self.health.feed(block, self._any_steered, self._steering)
            self._any_steered, self._steering = False, set()

    def _tally(self, state: RankState, batch: Batch) -> Tally:
        layers = state.identity.model.layers
        every = 1 if state.identity.kind == "replay" else 1 + batch.steps.counts.size // _EXAMINED_CELLS
        tally = Tally.of(batch.steps, self._settings().capacity_factor, every)
        if batch.device_routes is not None:
            tally = tally.on_devices(batch.device_routes, state.identity.home)
        elif placement := self._what_if(len(layers)):
            tally = tally.on_devices(placement.device_load(tally.counts))
        return tally.in_layers(layers, self.model.layers)

    def _what_if(self, layers: int) -> Placement | None:
        devices = self._settings().what_if_devices
        return Placement.in_order(layers, self.model.experts, min(devices, self.model.experts)) if devices else None

    def _states(self) -> list[RankState]:
        return [state for state in self._ledger.states() if state.identity.key == self.key]

    def _fits(self, state: RankState) -> bool:
        layers = state.identity.model.layers
        return layers == self.model.layers or set(layers) <= set(self.model.layers)

    def is_fresh(self, state: RankState) -> bool:
        return abs(self.now - state.beat) <= self._settings().stale_seconds


def _router_actions(state: RankState) -> set[str]:
    report = state.reports.steering
    return set(report.actions).intersection(ROUTER_ACTIONS) if report else set()


def _plus(so_far: Tally | None, tally: Tally) -> Tally:
    return tally if so_far is None else so_far + tally
