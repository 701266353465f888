"""When an engine is due for a check that no one has asked for."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

_SETTLE_SECONDS = 1.0  # Ranks report a change by turns, and weights may come in many calls.
_GAP_SECONDS = 30.0  # A balancer may move experts every few seconds.
_FIRST_RETRY_SECONDS = 1.0
_WAITING_SECONDS = 5.0  # between looks at an engine that is not ready, which cost its model nothing


@dataclass(frozen=True)
class Signs:
    """What a check depends on."""

    instances: frozenset[str]  # of the ranks
    computation: Hashable  # of the weights and the steering
    setup: Hashable  # the placement and the settings
    conditions: frozenset[str]  # the warnings and critical conditions of the routing
    critical: bool
    tokens: float  # of users so far

    @property
    def state(self) -> Hashable:
        return self.instances, self.computation, self.setup


class Timing:
    def __init__(self) -> None:
        self.failures = 0  # in a row
        self._checked: Signs | None = None
        self._checked_at = self._retry_at = -math.inf
        self._latest: Hashable = None
        self._changed_at = -math.inf

    def is_due(self, signs: Signs, now: float, interval: float, retest: float) -> bool:
        """`retest` is the time between checks while a critical condition holds; 0 is never."""
        if signs.state != self._latest:
            self._latest, self._changed_at = signs.state, now
        last, since = self._checked, now - self._checked_at
        if now < self._retry_at or (now - self._changed_at < _SETTLE_SECONDS and since < interval):
            return False
        if last is None or signs.instances != last.instances:
            return True
        if (signs.state != last.state or signs.conditions - last.conditions) and since >= min(_GAP_SECONDS, interval):
            return True
        return (signs.critical and 0 < retest <= since) or (signs.tokens != last.tokens and since >= interval)

    def checked(self, signs: Signs, now: float) -> None:
        self._checked, self._checked_at, self._retry_at, self.failures = signs, now, -math.inf, 0

    def failed(self, now: float, interval: float, *, not_ready: bool) -> None:
        wait = _FIRST_RETRY_SECONDS * 2 ** min(self.failures, 20)
        self._retry_at = now + min(wait, _WAITING_SECONDS if not_ready else interval)
        self.failures += 1

    def forget(self) -> None:
        """Makes a check due now."""
        self._checked, self._retry_at = None, -math.inf
