"""How a collector declares its metrics and hands over their values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

ENGINE = ("model", "engine")
LAYER = (*ENGINE, "layer")


class Histogram(NamedTuple):
    bounds: Sequence[float]
    counts: Sequence[float]  # not cumulative; one more than `bounds`, for what lies beyond them
    total: float


class Sample(NamedTuple):
    metric: Metric
    labels: tuple[str, ...]
    value: float | Histogram


@dataclass(frozen=True, eq=False)
class Metric:
    """A metric's one declaration. The reference page is generated from the module-level ones in this package."""

    name: str  # a counter's ends in _total
    kind: Literal["gauge", "counter", "histogram"]
    help: str
    labels: tuple[str, ...] = ()

    def __call__(self, value: float | Histogram, *labels: str) -> Sample:
        """A sample. One whose value is NaN is left out of the scrape."""
        return Sample(self, labels, value)


class Collector(Protocol):
    name: str

    def collect(self) -> Iterable[Sample]:
        """Current values, at once; the monitor's lock is held. Raising reports failure, and keeps what was yielded."""
