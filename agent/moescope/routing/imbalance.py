"""What imbalance costs: a fit of step time against the routes of each layer's busiest device.

A step's `excess` is how many more routes its busiest devices had than the mean device, summed over layers. Larger steps
have more of it, and take longer for many other reasons. So a step is compared only with those of its phase and about
its size, after a straight line in its routes has been taken off both its time and its excess.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from moescope.routing.steps import PHASES, Array

MIN_STEPS = 64  # With fewer, the fit's error is itself uncertain.
MAX_ERROR = 0.05  # of a good fit, so that it is within a tenth at two standard errors
_SIZES_AN_OCTAVE = 4  # Within a fifth of a step's size, time is close to a straight line, even with graphs' padding.
_MIN_ALIKE = 4  # steps of one kind; its line takes two of them
_OUTLIER_DEVIATIONS = 6  # of the median residual: a step that compiled, moved experts or met the garbage collector


@dataclass(frozen=True)
class ImbalanceCost:
    route_seconds: float  # that one more route on a layer's busiest device adds to a step
    lost: float  # the share of step time that even devices would save
    step_routes: float  # in the mean of steps, over all layers
    error: float  # the standard error of the first two, relative to them
    explained: float  # the share of the variance in time, between steps alike in size, that their excess explains

    @property
    def is_good(self) -> bool:
        return self.error <= MAX_ERROR and 0 <= self.lost < 1

    def expert_seconds(self, counts: Array) -> Array:
        """Each expert's time in a mean step, from its share of these routes. [L, E] -> [L, E]"""
        return np.asarray(counts / counts.sum() * self.step_routes * self.route_seconds)


def excess_of(device_load: Array) -> Array:
    """[S, L, D] -> [S]"""
    return np.asarray((device_load.max(axis=2) - device_load.mean(axis=2)).sum(axis=1))


def fit_cost(phase: Array, routes: Array, excess: Array, seconds: Array, recent: Array) -> ImbalanceCost | None:
    """From steps [S], or None if they cannot tell. The lost share is of those that are `recent`."""
    kind = np.floor(_SIZES_AN_OCTAVE * np.log2(routes)) * len(PHASES) + phase
    kept = np.ones(len(kind), bool)
    for is_final in (False, True):
        _, group, alike = np.unique(kind[kept], return_inverse=True, return_counts=True)
        kept[kept] = alike[group] >= _MIN_ALIKE
        if kept.sum() < MIN_STEPS:
            return None
        _, group = np.unique(kind[kept], return_inverse=True)
        # Time varies in proportion to itself, so long steps must not drown out the rest.
        usual = np.array([np.median(seconds[kept][group == at]) for at in range(group.max() + 1)])[group]
        x, y = (_off_line(values[kept], routes[kept], group) / usual for values in (excess, seconds))
        if not (x @ x and y @ y):
            return None
        slope = float(x @ y / (x @ x))
        residual = y - slope * x
        if not is_final:
            kept[kept] = abs(residual) <= _OUTLIER_DEVIATIONS * np.median(abs(residual))
    freedom = len(x) - 2 * (group.max() + 1) - 1
    error = np.sqrt(residual @ residual / freedom / (x @ x)) / slope if slope > 0 else np.inf
    lost = slope * excess[recent].sum() / seconds[recent].sum()
    explained = float(1 - residual @ residual / (y @ y))
    return ImbalanceCost(slope, float(lost), float(routes[recent].mean()), float(error), explained)


def _off_line(values: Array, routes: Array, group: Array) -> Array:
    """What each group's own least-squares line in `routes` leaves of the values. All are [S]."""
    values, routes = (each - (np.bincount(group, each) / np.bincount(group))[group] for each in (values, routes))
    spread = np.bincount(group, routes**2)
    slopes = np.bincount(group, routes * values) / np.where(spread > 0, spread, 1)
    return np.asarray(values - slopes[group] * routes)
