"""The sliding window, and the history that the page draws: two minutes by the second, and an hour more coarsely."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import numpy as np

from moescope.routing.measures import Measures, shares
from moescope.routing.steps import Array
from moescope.routing.tally import Tally

TRENDS = ("elbi", "spread", "router_entropy", "overflow", "unique_per_step")
POINTS = 120
POINT_SECONDS = 1.0
COARSE_POINT_SECONDS = 30.0
STALLED_SECONDS = 10.0  # The agent reads the exchange folder twice a second.
_BUCKETS = 20

# A share is kept in one byte, as its place in this list: 0, and then 16 octaves up to 1, to within 2.2%.
_OCTAVES, _TOP = 16, 255
SHARE_LEVELS: Array = np.append(0, np.logspace(-_OCTAVES, 0, _TOP, base=2))


class Window:
    """The sum of the last so many seconds, which moves on a twentieth at a time.

    Subtracting what leaves would leave crumbs of floats where "nothing" has to be exactly 0. So the older buckets are
    each kept as the sum of itself and the older ones after it, and the window is the first of those and the newer ones.
    """

    def __init__(self, layers: int, experts: int) -> None:
        self.tally = self._newer_sum = self._empty = Tally.zeros(layers, experts)
        self._older: deque[tuple[float, Tally]] = deque()  # each with the time at which it was opened
        self._newer: list[tuple[float, Tally]] = []

    def advance(self, now: float, seconds: float, new: Tally | None) -> None:
        changed = new is not None
        if new is not None:
            self._newer_sum += new
            if self._newer and now - self._newer[-1][0] < seconds / _BUCKETS:
                opened, bucket = self._newer.pop()
                self._newer.append((opened, bucket + new))
            else:
                self._newer.append((now, new))
        while (buckets := self._older or self._newer) and now - buckets[0][0] > seconds:
            if not self._older:
                self._age()
            self._older.popleft()
            changed = True
        if changed:
            self.tally = self._older[0][1] + self._newer_sum if self._older else self._newer_sum

    def _age(self) -> None:
        later = self._newer_sum = self._empty
        while self._newer:
            opened, bucket = self._newer.pop()
            self._older.appendleft((opened, later := bucket + later))


def packed_shares(counts: Array) -> Array:
    """Each expert's place in SHARE_LEVELS. Only one without routes gets 0. [..., E] -> uint8 [..., E]"""
    octaves = np.log2(np.nan_to_num(shares(counts)).clip(SHARE_LEVELS[1], 1), dtype=np.float32)
    return np.asarray(np.rint(_TOP + octaves * ((_TOP - 1) / _OCTAVES)).astype(np.uint8) * (counts > 0))


def unpacked_shares(packed: Array) -> Array:
    """NaN in a layer without routes."""
    return shares(SHARE_LEVELS[packed])


@dataclass(frozen=True)
class Point:
    at: float
    seconds: float  # before that, which it stands for
    trends: Array  # [TRENDS, L] over the window
    shares: Array | None  # [L, E] in those seconds, packed; None without traffic
    routes: Array | None  # [L] behind those shares


class History:
    """No point stands for a time in which the agent stalled."""

    def __init__(self) -> None:
        self.recent: deque[Point] = deque(maxlen=POINTS)
        self.hour: deque[Point] = deque(maxlen=POINTS)
        self._counts: Array | None = None  # since the last recent point
        self._coarse_counts: Array | None = None  # of the recent points since the last one of the hour
        self._coarse_seconds = 0.0
        self._due = 0.0

    def points(self, *, hour: bool) -> list[Point]:
        """The hour ends with the recent points that it does not hold yet."""
        coarse = list(self.hour) if hour else []
        return coarse + [point for point in self.recent if not coarse or point.at > coarse[-1].at]

    def add(self, counts: Array) -> None:
        self._counts = _plus(self._counts, counts)

    def is_due(self, now: float) -> bool:
        # Ranks publish once a second on their own clocks, so a second without steps is no gap yet.
        return now >= self._due + POINT_SECONDS * (self._counts is None)

    def mark(self, now: float, measures: Measures) -> None:
        seconds = now - self.recent[-1].at if self.recent else POINT_SECONDS
        if seconds > STALLED_SECONDS:
            self._mark_the_hour()
            seconds = POINT_SECONDS
        trends = np.array([getattr(measures, name) for name in TRENDS], np.float32)
        self.recent.append(_point(now, seconds, trends, self._counts))
        self._coarse_counts, self._counts = _plus(self._coarse_counts, self._counts), None
        self._coarse_seconds += seconds
        if self._coarse_seconds >= COARSE_POINT_SECONDS:
            self._mark_the_hour()
        self._due = now + POINT_SECONDS * 0.9  # Ticks come a little early as often as late.

    def _mark_the_hour(self) -> None:
        if self._coarse_seconds:
            last = self.recent[-1]
            self.hour.append(_point(last.at, self._coarse_seconds, last.trends, self._coarse_counts))
            self._coarse_counts, self._coarse_seconds = None, 0.0


def _point(at: float, seconds: float, trends: Array, counts: Array | None) -> Point:
    return Point(
        at, seconds, trends, *((None, None) if counts is None else (packed_shares(counts), counts.sum(axis=1)))
    )


def _plus(one: Array | None, other: Array | None) -> Array | None:
    return other if one is None else one if other is None else one + other
