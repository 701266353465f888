"""The sliding window, and the recent history that the page draws."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import numpy as np

from moescope.routing.measures import Measures, shares
from moescope.routing.steps import Array
from moescope.routing.tally import Tally

TRENDS = ("elbi", "router_entropy", "overflow", "unique_per_step")
POINT_SECONDS = 1.0
POINTS = 120
_BUCKETS = 20


class Window:
    """The sum of the last so many seconds, which moves on a twentieth at a time."""

    def __init__(self, layers: int, experts: int) -> None:
        self.tally = self._empty = Tally.zeros(layers, experts)
        self._buckets: deque[tuple[float, Tally]] = deque()

    def advance(self, now: float, seconds: float, new: Tally | None) -> None:
        if new is not None:
            if self._buckets and now - self._buckets[-1][0] < seconds / _BUCKETS:
                opened, bucket = self._buckets.pop()
                self._buckets.append((opened, bucket + new))
            else:
                self._buckets.append((now, new))
            self.tally += new
        if self._buckets and now - self._buckets[0][0] > seconds:
            self._buckets = deque(bucket for bucket in self._buckets if now - bucket[0] <= seconds)
            # Added up afresh: subtracting floats would leave crumbs where "nothing" has to be exactly 0.
            self.tally = sum((bucket for _, bucket in self._buckets), self._empty)


@dataclass(frozen=True)
class Point:
    at: float
    trends: Array  # [TRENDS, L] over the window
    shares: Array | None  # [L, E] since the point before; None without traffic


class History:
    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=POINTS)
        self._counts: Array | None = None
        self._due = 0.0

    def add(self, counts: Array) -> None:
        self._counts = counts if self._counts is None else self._counts + counts

    def is_due(self, now: float) -> bool:
        # Ranks publish once a second on their own clocks, so a second without steps is no gap yet.
        return now >= self._due + POINT_SECONDS * (self._counts is None)

    def mark(self, now: float, measures: Measures) -> None:
        trends = np.array([getattr(measures, name) for name in TRENDS], np.float32)
        self.points.append(
            Point(now, trends, None if self._counts is None else shares(self._counts).astype(np.float16))
        )
        self._counts = None
        self._due = now + POINT_SECONDS * 0.9  # Ticks come a little early as often as late.
