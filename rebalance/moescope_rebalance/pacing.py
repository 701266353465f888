"""When an action may next be tried."""

import math
from collections.abc import Collection
from dataclasses import dataclass


@dataclass
class Pacing:
    """Times are on the caller's clock."""

    after: float = -math.inf  # no try before this
    review: float = -math.inf  # no try before this either, unless a layer outside `layers` needs the action
    layers: frozenset[int] = frozenset()  # in which the action had nothing more to give

    def is_due(self, now: float, layers: Collection[int]) -> bool:
        """`layers` need the action now. With none, it can only be due for review."""
        if not layers:
            self.layers = frozenset()
        return now >= self.after and (now >= self.review or not self.layers.issuperset(layers))

    def rest(self, now: float, seconds: float) -> None:
        self.after = max(self.after, now + seconds)

    def settle(self, now: float, seconds: float, layers: Collection[int]) -> None:
        self.review, self.layers = now + seconds, self.layers.union(layers)
