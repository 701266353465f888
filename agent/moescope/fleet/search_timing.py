"""When an engine asks its peers, and for how long its first check waits for them."""

from __future__ import annotations

import math

from moescope.fleet.search import Findings

# Each round is of a few peers, so start-up asks a dozen at most, and a running agent eight a minute.
_FIRST_ROUNDS = 3
_FIRST_SECONDS = 10.0  # A peer that answers after that is still heard, and the check is then made again.
LONGEST_PAUSE_SECONDS = 30.0
# A dead address should not hold up the first round for long, and a slow peer should be heard in the end.
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 2.0, 16.0


class SearchTiming:
    def __init__(self, now: float) -> None:
        self.due = now
        self.wait_seconds = _FIRST_WAIT_SECONDS
        self._first_ends = now + _FIRST_SECONDS
        self._rounds = 0
        self._pause = 0.5

    def is_starting(self, now: float) -> bool:
        """Whether peers have yet to have their chance."""
        return now < self._first_ends

    def after(self, findings: Findings | None, satisfied: bool, now: float) -> None:
        """`satisfied`: all that the engine has use for has come from peers."""
        self._rounds += 1
        if findings and findings.timed_out:
            self.wait_seconds = min(2 * self.wait_seconds, _LONGEST_WAIT_SECONDS)
        more_to_hear = findings and (findings.unasked or findings.timed_out)
        if satisfied or not more_to_hear or self._rounds >= _FIRST_ROUNDS:
            self._first_ends = -math.inf
        if not self.is_starting(now):
            self._pause = min(math.inf if satisfied else 2 * self._pause, LONGEST_PAUSE_SECONDS)
            self.due = now + self._pause
