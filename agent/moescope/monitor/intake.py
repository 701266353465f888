"""Turns what an engine's ranks have published into sums for the window and the judge, and samples of single steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from moescope.exchange.rank import Batch, RankState
from moescope.exchange.reader import Update
from moescope.monitor.backlog import Backlog, Read
from moescope.monitor.imbalance import TimedSteps
from moescope.monitor.increments import Increments
from moescope.monitor.samples import LoadSamples
from moescope.routing.cache import MissCurve
from moescope.routing.model import Model
from moescope.routing.placement import Placement
from moescope.routing.tally import Tally
from moescope.settings.agent import Settings

_IDLE_SECONDS = 5.0
_EXAMINED_CELLS = 1 << 18  # of the live batches of one read, for overflow and unique experts: 16 steps of 61 x 256
_RANKED_CELLS = 1 << 15  # of a live batch, for the cache's misses: 2 steps of 61 x 256


class Intake:
    def __init__(self, model: Model, settings: Callable[[], Settings], totals: Callable[[], Tally], now: float) -> None:
        """`totals` gives the engine's, in the model's layers."""
        self.misses = MissCurve(len(model.layers), model.experts)
        self.samples = LoadSamples(model)
        self.timed = TimedSteps()
        self.since = now  # or the time of the earliest steps that it has taken, if that is earlier
        self._model, self._settings = model, settings
        self._increments = Increments(model, totals)
        self._backlog = Backlog()
        self._ranks: Sequence[RankState] = ()
        self._busy = 1  # ranks that had steps in the latest read with any
        self._sampled = "", now  # the rank whose steps predict the misses, and when it last had any

    @property
    def has_unjudged(self) -> bool:
        return self._backlog.tally is not None

    def take(self, now: float, updates: list[Update], ranks: Sequence[RankState]) -> Tally | None:
        """The sum of the new steps that are recent enough for the window. `ranks` are those that are running."""
        self._ranks, window = ranks, self._settings().window_seconds
        self.timed.listen(now, ranks, window)
        fresh = [update for update in updates if update.has_batches and self._fits(update.state)]
        added = self._increments.take(now, updates)
        self._busy = len(fresh) or self._busy
        new = self._read_all(fresh, now - window) if added is None else self._read_some(fresh, added)
        self.timed.settle(ranks)
        self.samples.expire(now - window)
        return new

    def unjudged(self) -> Iterator[Tally]:
        """The blocks to judge, in order, of all that it has taken since the last call."""
        backlog, self._backlog = self._backlog, Backlog()
        return backlog.blocks(self._settings().conditions, self._tally)

    def what_if(self) -> Placement | None:
        layers, experts, devices = len(self._model.layers), self._model.experts, self._settings().what_if_devices
        return Placement.in_order(layers, experts, min(devices, experts)) if devices else None

    def _read_all(self, updates: list[Update], oldest: float) -> Tally | None:
        new: Tally | None = None
        for state, batch in ((update.state, batch) for update in updates for batch in update.batches):
            self._predict_misses(state, batch)
            if state.identity.kind == "replay" or batch.beat >= oldest:
                self.since = min(self.since, batch.beat)
                self._sample(state, batch)
                self._backlog.add(read := Read(state, batch, self._tally(state, batch)))
                new = read.tally if new is None else new + read.tally
        return new

    def _read_some(self, updates: list[Update], added: Tally) -> Tally:
        """With their sum known, only those batches are read whose single steps are needed."""
        for update in updates:
            state = update.state
            for batch in update.batches if self._needs_steps(state) else ():
                self._predict_misses(state, batch)
                self._sample(state, batch)
                added = added.examining(batch.steps, self._settings().capacity_factor, self._stride(state, batch))
        self._backlog.add_sum(added := self._on_what_if(added))
        return added

    def _needs_steps(self, state: RankState) -> bool:
        if self._judges_overflow or self.timed.listening or self._stands_for_all(state, state.beat):
            return True
        return self.samples.wants(state.identity.rank, state.beat, self._settings().window_seconds) > 0

    @property
    def _judges_overflow(self) -> bool:
        """Whether a verdict rests on the modelled overflow of the latest steps, so that many must be examined."""
        return self._settings().profile == "fixed"

    def _sample(self, state: RankState, batch: Batch) -> None:
        if state.identity.kind != "replay" and state.identity.model.layers == self._model.layers:
            self.samples.feed(state.identity.rank, batch.steps, batch.beat, self._settings().window_seconds)
            self.timed.feed(state, batch)

    def _predict_misses(self, state: RankState, batch: Batch) -> None:
        if state.identity.model.layers == self._model.layers and self._stands_for_all(state, batch.beat):
            self._sampled = state.instance, batch.beat
            self.misses.feed(batch.steps, None if state.identity.kind == "replay" else _RANKED_CELLS)

    def _stands_for_all(self, state: RankState, beat: float) -> bool:
        """A cache serves one rank's steps in their order, so one rank stands for all, until it falls idle or ends."""
        instance, heard = self._sampled
        is_running = any(rank.instance == instance for rank in self._ranks)
        return state.instance == instance or not is_running or beat - heard >= _IDLE_SECONDS

    def _tally(self, state: RankState, batch: Batch) -> Tally:
        tally = Tally.of(batch.steps, self._settings().capacity_factor, self._stride(state, batch))
        if batch.device_routes is not None:
            tally = tally.on_devices(batch.device_routes, state.identity.home)
        return self._on_what_if(tally.in_layers(state.identity.model.layers, self._model.layers))

    def _stride(self, state: RankState, batch: Batch) -> int:
        """One in so many steps is examined."""
        sharing = 1 if self._judges_overflow else self._busy
        return 1 if state.identity.kind == "replay" else 1 + batch.steps.counts.size * sharing // _EXAMINED_CELLS

    def _on_what_if(self, tally: Tally) -> Tally:
        if tally.device_routes.size or (placement := self.what_if()) is None:
            return tally
        return tally.on_devices(placement.device_load(tally.counts))

    def _fits(self, state: RankState) -> bool:
        layers = state.identity.model.layers
        return layers == self._model.layers or set(layers) <= set(self._model.layers)
