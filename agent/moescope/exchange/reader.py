"""The agent's end of the exchange folder."""

from __future__ import annotations

import os
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass

from moescope.exchange.decoding import decode_batch, decode_state
from moescope.exchange.fast import read_frame
from moescope.exchange.folder import Folder
from moescope.exchange.frames import BadFrame
from moescope.exchange.notices import posted
from moescope.exchange.rank import Batch, RankState
from moescope.exchange.users import ENGINE_UID, UntrustedOwner
from moescope.exchange.writer import MAX_BATCHES
from moescope.routing.placement import Placement

_SETTLED_SECONDS = 0.05


@dataclass(frozen=True)
class Update:
    state: RankState
    batches: Iterator[Batch]  # those not handed out before; each is read only when it is asked for
    has_batches: bool


@dataclass(frozen=True)
class Poll:
    updates: list[Update]  # in the order in which the ranks started
    present: set[str]  # every instance with a file in the folder
    ended: set[str]  # those among the others that will never publish again
    problems: list[str]
    untrusted: list[str]  # a message for each user whose files were ignored
    notices: list[str]  # of engines that cannot be watched


class Reader:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._next_batch: dict[str, int] = {}
        self._states: dict[str, tuple[tuple[int, int], RankState]] = {}
        self._placement: Placement | None = None  # the last one read, which most ranks share

    def poll(self, retired: Container[str] = ()) -> Poll:
        """Reads every rank but the `retired`. A file that cannot be read is a problem, and nothing of it is used."""
        names = os.listdir(self._folder.ranks)
        present = {name.partition(".")[0] for name in names if name.endswith((".state", ".lock"))}
        updates, ended, problems, untrusted = [], set(), [], set()
        for instance in present:
            if instance in retired:
                continue
            if self._folder.has_ended(instance):  # Asked first, so that the state read next is the last one.
                ended.add(instance)
            try:
                state = self._state(instance)
                unread = self._unread(state)
                updates.append(Update(state, self._batches(state, unread), bool(unread)))
            except FileNotFoundError:
                pass
            except UntrustedOwner as error:
                untrusted.add(str(error))
                ended.discard(instance)  # Its totals will count once its user is named.
            except (OSError, BadFrame) as error:
                problems.append(str(error))
        self._next_batch = {instance: batch for instance, batch in self._next_batch.items() if instance in present}
        self._states = {each: known for each, known in self._states.items() if each in present and each not in ended}
        return Poll(
            sorted(updates, key=lambda update: update.state.started),
            present,
            ended,
            problems,
            sorted(untrusted),
            posted(self._folder, names),
        )

    def _state(self, instance: str) -> RankState:
        path = self._folder.state(instance)
        status = path.lstat()
        version, known = (status.st_ino, status.st_ctime_ns), self._states.get(instance)
        if known and known[0] == version:
            return known[1]
        state = decode_state(read_frame(path, ENGINE_UID), (known and known[1].placement) or self._placement)
        self._placement = state.placement
        if state.instance != instance:
            raise BadFrame(f"{instance}.state is a copy of another rank's file")
        # File times are coarse and inodes are reused, so a very new file could be mistaken for its successor.
        if time.monotonic() - state.beat > _SETTLED_SECONDS:
            self._states[instance] = version, state
        return state

    def _unread(self, state: RankState) -> range:
        first, stop = state.batches
        first = max(first, stop - MAX_BATCHES, self._next_batch.get(state.instance, 0))
        self._next_batch[state.instance] = max(first, stop)
        return range(first, stop)

    def _batches(self, state: RankState, numbers: range) -> Iterator[Batch]:
        for number in numbers:
            with suppress(OSError, BadFrame):  # Only detail is lost: the totals do not come from these.
                frame = read_frame(self._folder.steps(state.instance, number), ENGINE_UID)
                yield decode_batch(frame, state.identity.model)
