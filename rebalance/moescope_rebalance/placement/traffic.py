"""Traffic in the order of time, so that a plan can be judged by what came after the part that it was made from."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moescope.routing.steps import Array
from moescope_rebalance.placement.verdict import Plan

Planner = Callable[[Array], Plan]  # from samples [S, L, E]


@dataclass(frozen=True)
class Traffic:
    """Series of steps that run side by side, such as one for each trace. Each is [S, parts, L, E], oldest first.

    A step is what waits for its busiest device. Its parts, where they are known, show better than whole steps which
    experts rise together, since there are more of them.
    """

    series: tuple[Array, ...]

    def __len__(self) -> int:
        return sum(map(len, self.series))

    def steps(self) -> Array:
        """What a plan is scored on. -> [S, L, E]"""
        return np.concatenate([steps.sum(axis=1, dtype=np.float64) for steps in self.series])

    def samples(self) -> Array:
        """What a plan is made from. -> [S x parts, L, E]"""
        return np.concatenate([steps.reshape(-1, *steps.shape[2:]) for steps in self.series], dtype=np.float64)

    def between(self, start: float, stop: float) -> Traffic:
        """That share of each series. The first half of an odd number of steps is the longer one."""
        cuts = (slice(math.ceil(start * len(steps)), math.ceil(stop * len(steps))) for steps in self.series)
        return Traffic(tuple(steps[cut] for steps, cut in zip(self.series, cuts, strict=True)))

    def halves(self) -> tuple[Traffic, Traffic]:
        """The earlier and the later half. The later is empty if no series has two steps."""
        return self.between(0, 0.5), self.between(0.5, 1)


@dataclass(frozen=True)
class Trial:
    seen: Plan  # made from all of the traffic, and scored on it
    unseen: Plan | None  # scored on traffic that had no part in it, if there is any
    unseen_steps: int

    @classmethod
    def of(cls, planner: Planner, traffic: Traffic, test: Traffic | None = None) -> Trial:
        """Without `test`, a second plan is made from the earlier half of the traffic, and scored on the later.

        That plan knows less than the real one, so its score errs on the low side.
        """
        made = planner(traffic.samples())
        seen = Plan.of(traffic.steps(), made.replaced, made.placement)
        if test is not None:
            return cls(seen, seen.on(test.steps()), len(test))
        earlier, later = traffic.halves()
        if not later:
            return cls(seen, None, 0)
        return cls(seen, seen.on(later.steps(), planner(earlier.samples()).placement), len(later))

    @property
    def judged(self) -> Plan:
        """The figures to decide by."""
        return self.unseen or self.seen
