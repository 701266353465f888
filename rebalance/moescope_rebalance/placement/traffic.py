"""Traffic in the order of time, so that a plan can be judged by what came after the part that it was made from."""

from __future__ import annotations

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

    def split(self, periods: int) -> list[Traffic]:
        """Each series in that many periods. Earlier ones take the odd steps, so later ones may be empty."""
        cut = (np.array_split(steps, periods) for steps in self.series)
        return [Traffic(period) for period in zip(*cut, strict=True)]


@dataclass(frozen=True)
class Trial:
    seen: Plan  # made from all of the traffic, and scored on it
    unseen: Plan | None  # scored on traffic that had no part in it, if there is any
    scored: Array  # [S, L, E] that traffic, or else all of it

    @classmethod
    def of(cls, planner: Planner, traffic: Traffic, test: Traffic | None = None) -> Trial:
        """Without `test`, a second plan is made from the earlier half of the traffic, and scored on the later.

        That plan knows less than the real one, so its score errs on the low side.
        """
        made, steps = planner(traffic.samples()), traffic.steps()
        seen, stand_in = Plan.of(steps, made.replaced, made.placement), None
        if test is None:
            earlier, test = traffic.split(2)
            if not test:
                return cls(seen, None, steps)
            stand_in = planner(earlier.samples()).placement
        scored = test.steps()
        return cls(seen, seen.on(scored, stand_in), scored)

    @property
    def judged(self) -> Plan:
        """The figures to decide by."""
        return self.unseen or self.seen
