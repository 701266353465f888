"""The steps that have been read and not yet judged."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from moescope.exchange.rank import Batch, RankState
from moescope.health.stretches import GRAIN_TOKENS, stretches
from moescope.routing.measures import ratio
from moescope.routing.tally import Tally
from moescope.settings.conditions import ConditionSettings

_REPLAY_BLOCKS = 64  # A replay outruns the clock, so a batch of it is many moments: up to so many.


@dataclass(frozen=True)
class Read:
    state: RankState
    batch: Batch
    tally: Tally  # of the whole batch


class Backlog:
    """Several ranks' steps have no common order, so they are judged as their sum, and only that is kept."""

    def __init__(self) -> None:
        self.tally: Tally | None = None  # of all that it holds
        self._reads: list[Read] = []  # while they are in one order

    def add(self, read: Read) -> None:
        first = self._reads[0].state if self._reads else None
        # Replays follow each other.
        follows = first is not None and (first.instance == read.state.instance or first.identity.kind == "replay")
        reads = [*self._reads, read] if follows or self.tally is None else []
        self.add_sum(read.tally)
        self._reads = reads

    def add_sum(self, tally: Tally) -> None:
        self.tally, self._reads = tally if self.tally is None else self.tally + tally, []

    def blocks(self, settings: ConditionSettings, tally_of: Callable[[RankState, Batch], Tally]) -> Iterator[Tally]:
        """What to judge, in order."""
        if self.tally is not None and not self._reads:
            yield self.tally
        for read in self._reads:
            yield from _cut(read, settings, tally_of)


def _cut(read: Read, settings: ConditionSettings, tally_of: Callable[[RankState, Batch], Tally]) -> Iterator[Tally]:
    """One rank's steps are cut where they change, however many have come in one read."""
    batch, replay = read.batch, read.state.identity.kind == "replay"
    longest = max(GRAIN_TOKENS, int(read.tally.tokens.max()) // _REPLAY_BLOCKS) if replay else None
    parts = stretches(batch.steps, settings, GRAIN_TOKENS, longest)
    if len(parts) == 1:
        yield read.tally
        return
    for steps in parts:
        share = np.nan_to_num(ratio(steps.tokens.sum(axis=0), batch.steps.tokens.sum(axis=0)))[:, None]
        routes = None if batch.device_routes is None else batch.device_routes * share
        yield tally_of(read.state, Batch(steps, batch.beat, routes))
