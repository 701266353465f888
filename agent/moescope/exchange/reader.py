"""The agent's end of the exchange folder."""

from __future__ import annotations

import os
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass

from moescope.exchange.folder import Folder
from moescope.exchange.frames import BadFrame, read_frame
from moescope.exchange.rank import Batch, RankState
from moescope.exchange.writer import MAX_BATCHES


@dataclass(frozen=True)
class Update:
    state: RankState
    batches: list[Batch]  # not handed out before


@dataclass(frozen=True)
class Poll:
    updates: list[Update]  # in the order in which the ranks started
    present: set[str]  # every instance with a file in the folder
    ended: set[str]  # those among the others that will never publish again
    problems: list[str]


class Reader:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._next_batch: dict[str, int] = {}

    def poll(self, retired: Container[str] = ()) -> Poll:
        """Reads every rank but the `retired`. A file that cannot be read is a problem, and nothing of it is used."""
        names = os.listdir(self._folder.ranks)
        present = {name.partition(".")[0] for name in names if name.endswith((".state", ".lock"))}
        updates, ended, problems = [], set(), []
        for instance in present:
            if instance in retired:
                continue
            if self._folder.has_ended(instance):  # Asked first, so that the state read next is the last one.
                ended.add(instance)
            try:
                state = RankState.of(*read_frame(self._folder.state(instance)))
                if state.instance != instance:
                    raise BadFrame(f"{instance}.state is a copy of another rank's file")
                updates.append(Update(state, self._batches(state)))
            except FileNotFoundError:
                pass
            except (OSError, BadFrame) as error:
                problems.append(str(error))
        self._next_batch = {instance: batch for instance, batch in self._next_batch.items() if instance in present}
        return Poll(sorted(updates, key=lambda update: update.state.started), present, ended, problems)

    def _batches(self, state: RankState) -> list[Batch]:
        first, stop = state.batches
        first = max(first, stop - MAX_BATCHES, self._next_batch.get(state.instance, 0))
        self._next_batch[state.instance] = max(first, stop)
        batches = []
        for number in range(first, stop):
            with suppress(OSError, BadFrame):  # Only detail is lost: the totals do not come from these.
                batches.append(Batch.of(*read_frame(self._folder.steps(state.instance, number)), state.identity.model))
        return batches
