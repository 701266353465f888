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


def blocks(
    reads: list[Read], settings: ConditionSettings, tally_of: Callable[[RankState, Batch], Tally]
) -> Iterator[Tally]:
    """What to judge, in order. One rank's steps are cut where they change, however many have come in one read.

    Several ranks' steps have no common order, so they are judged as their sum.
    """
    replay = reads[0].state.identity.kind == "replay"  # Replays follow each other.
    if not replay and len({read.state.instance for read in reads}) > 1:
        yield sum((read.tally for read in reads[1:]), reads[0].tally)
        return
    for read in reads:
        batch = read.batch
        longest = max(GRAIN_TOKENS, int(read.tally.tokens.max()) // _REPLAY_BLOCKS) if replay else None
        parts = stretches(batch.steps, settings, GRAIN_TOKENS, longest)
        if len(parts) == 1:
            yield read.tally
            continue
        for steps in parts:
            share = np.nan_to_num(ratio(steps.tokens.sum(axis=0), batch.steps.tokens.sum(axis=0)))[:, None]
            routes = None if batch.device_routes is None else batch.device_routes * share
            yield tally_of(read.state, Batch(steps, batch.beat, routes))
