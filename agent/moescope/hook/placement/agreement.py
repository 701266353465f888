"""How the ranks of an engine agree to do something at the same step, without waiting for each other.

Moving experts is collective: if one rank starts it alone, the engine hangs. The ranks may be in different pods, and
what they share is torch's key-value store and the number of their steps. So rank 0 proposes a step that lies ahead,
and a thread of each rank votes for it if that rank has not got there. The outcome is one key, which only its first
writer can set: "yes" from whoever finds all votes in, or "no" from whoever is late or reaches the step without them.
Since a rank that has voted reads that key before it passes the step, either all ranks act there or none does.
"""

from __future__ import annotations

import json
import threading
from dataclasses import dataclass
from typing import Any

_YES, _NO = "yes", "no"


@dataclass
class _Ballot:
    round: int
    step: int
    subject: Any
    outcome: str = ""


class Agreement:
    """`step` is for the engine's thread, and all else for one other thread."""

    def __init__(self, store: Any, ranks: int) -> None:
        """`store` is a torch.distributed.Store that has no other keys."""
        self.steps = 0
        self.refused = 0  # rounds in a row that have ended with "no"
        self._store = store
        self._ranks = ranks
        self._round = 0  # the first that has not ended for this rank
        self._tidied = 0  # the first whose proposal is still in the store
        self._ballot: _Ballot | None = None
        self._lock = threading.Lock()
        store.add("ranks", 1)

    @property
    def complete(self) -> bool:
        """Every rank takes part."""
        return bool(self._store.add("ranks", 0) == self._ranks)

    @property
    def open(self) -> bool:
        """A proposal is waiting for its votes or for its step."""
        return self._ballot is not None

    def step(self) -> Any:
        """Counts a step, and returns what has been agreed for it, or None. Only an undecided round costs more."""
        with self._lock:
            self.steps += 1
            if (ballot := self._ballot) is None or ballot.step != self.steps:
                return None
        self._decide(ballot)
        return ballot.subject if ballot.outcome == _YES else None

    def propose(self, subject: Any, margin: int) -> None:
        """For rank 0, while no round is open. `subject` is anything but None that JSON can hold."""
        # A rank that has voted in a round has read all proposals before it.
        while not self.refused and self._tidied < self._round:
            self._store.delete_key(f"{self._tidied}/proposal")
            self._tidied += 1
        self._store.set(f"{self._round}/proposal", json.dumps([self.steps + margin, subject]))
        self.poll()

    def poll(self) -> None:
        """Votes on the next proposal, and learns the outcome ahead of its step."""
        if self._ballot is None and self._store.check([f"{self._round}/proposal"]):
            self._vote(_Ballot(self._round, *json.loads(self._store.get(f"{self._round}/proposal"))))
        if (ballot := self._ballot) is None:
            return
        self._decide(ballot)
        with self._lock:
            if ballot.outcome == _NO or (ballot.outcome and self.steps >= ballot.step):
                self._ballot, self._round = None, self._round + 1
                self.refused = self.refused + 1 if ballot.outcome == _NO else 0

    def _vote(self, ballot: _Ballot) -> None:
        with self._lock:
            self._ballot, in_time = ballot, self.steps < ballot.step
        if in_time:
            self._store.add(f"{ballot.round}/votes", 1)

    def _decide(self, ballot: _Ballot) -> None:
        if ballot.outcome:
            return
        key = f"{ballot.round}/outcome"
        last_chance = self.steps >= ballot.step
        unanimous = self._store.add(f"{ballot.round}/votes", 0) == self._ranks
        if unanimous or last_chance or self._store.check([key]):
            ballot.outcome = self._store.compare_set(key, "", _YES if unanimous else _NO).decode()
