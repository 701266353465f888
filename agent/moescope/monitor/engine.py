"""One engine as the agent sees it: its ranks merged, and its recent steps measured."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from moescope.exchange.rank import Batch, EngineKey, RankState
from moescope.exchange.reader import Update
from moescope.health.engine import EngineHealth
from moescope.monitor.ledger import Ledger
from moescope.monitor.window import History, Window
from moescope.routing.actions import ROUTER_ACTIONS
from moescope.routing.cache import MissCurve
from moescope.routing.measures import Measures
from moescope.routing.model import Model
from moescope.routing.placement import Placement
from moescope.routing.steps import Array, Steps
from moescope.routing.tally import Tally
from moescope.settings.agent import Settings

_JUDGE_SECONDS = 0.9
_IDLE_SECONDS = 5.0
_EXAMINED_CELLS = 1 << 18  # of a live batch, for overflow and unique experts: 16 steps of 61 x 256
_REPLAY_BLOCK_TOKENS = 256
_REPLAY_BLOCKS = 64  # of one batch, at most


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
        self.history = History()
        self.steered = False
        self.now = self._since = now
        self._ledger = ledger
        self._settings = settings
        self._window = Window(len(model.layers), model.experts)
        self._measured: tuple[Tally, Measures] | None = None
        self._numbers: set[int] = set()  # of the ranks seen in this folder since none was running
        self._empty = self._window.tally
        self._unjudged: Tally | None = None
        self._any_steered = False  # of those steps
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
        latest = self.latest
        return latest.identity.kind != "replay" and not self.is_fresh(latest)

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
            self._any_steered = self._any_steered or self.steered or _is_steered(state)
            self._predict_misses(state, batch)
            for tally in self._tallies(state, batch):
                new, self._unjudged = _plus(new, tally), _plus(self._unjudged, tally)
                if state.identity.kind == "replay":
                    self._judge()
        # Ranks publish by turns, and judging them together costs less.
        if len(self._numbers) < 2 or now - self._judged_at >= _JUDGE_SECONDS:
            self._judge()
        self.health.tick(now)
        self._window.advance(now, settings.window_seconds, new)
        if new is not None:
            self.history.add(new.counts)
        if self.history.is_due(now):
            self.history.mark(now, self.measures)

    def restarted(self) -> None:
        """The next ranks may be fewer or more than the last."""
        self._numbers.clear()

    def _predict_misses(self, state: RankState, batch: Batch) -> None:
        # A cache serves one rank's steps in their order, so one rank stands for all, until it falls idle or ends.
        instance, heard = self._sampled
        taken = state.instance != instance and instance in self._ledger.running and batch.beat - heard < _IDLE_SECONDS
        if state.identity.model.layers == self.model.layers and not taken:
            self._sampled = state.instance, batch.beat
            self.misses.feed(batch.steps)

    def _judge(self) -> None:
        if self._unjudged is not None:
            self.health.feed(self._unjudged, self._any_steered)
            self._unjudged, self._any_steered, self._judged_at = None, False, self.now

    def _tallies(self, state: RankState, batch: Batch) -> Iterator[Tally]:
        steps = batch.steps
        if state.identity.kind == "replay":
            # A replay outruns the clock, and its faults may be over within one batch.
            size = max(_REPLAY_BLOCK_TOKENS, int(steps.tokens.max(axis=1).sum()) // _REPLAY_BLOCKS)
            yield from (self._tally(state, block, None, 1) for block in steps.blocks(size))
        elif self.now - batch.beat <= self._settings().window_seconds:
            self._since = min(self._since, batch.beat)
            yield self._tally(state, steps, batch.device_routes, 1 + steps.counts.size // _EXAMINED_CELLS)

    def _tally(self, state: RankState, steps: Steps, device_routes: Array | None, every: int) -> Tally:
        layers = state.identity.model.layers
        tally = Tally.of(steps, self._settings().capacity_factor, every)
        if device_routes is not None:
            tally = tally.on_devices(device_routes, state.identity.home)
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


def _is_steered(state: RankState) -> bool:
    report = state.reports.steering
    return report is not None and any(action in ROUTER_ACTIONS for action in report.actions)


def _plus(so_far: Tally | None, tally: Tally) -> Tally:
    return tally if so_far is None else so_far + tally
