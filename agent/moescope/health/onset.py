"""When a fault began and ended."""

from __future__ import annotations

import numpy as np

from moescope.routing.steps import Array


def faulty_run(excess: Array, recent: Array) -> tuple[Array, Array]:
    """Where the run of faulty buckets starts and stops in each of N series. It is empty if there is none.

    excess [N, B] is positive in a bucket that looks faulty, and negative in one that looks healthy. The run with the
    largest sum is the likeliest place of a step in the level. A fault may come and go, so the run also takes in a
    rise within the `recent` [N] last buckets that the ones after it have not undone. -> [N], [N]
    """
    sums, edges = np.pad(excess.cumsum(axis=1), ((0, 0), (1, 0))), np.arange(excess.shape[1] + 1)
    # Buckets that say nothing give ties. They are left out at the start of a run, and taken in at its end.
    stop = _last_largest(sums - np.minimum.accumulate(sums, axis=1))
    start = _last_largest(np.where(edges <= stop[:, None], -sums, -np.inf))
    lowest = np.where(edges >= edges[-1] - recent[:, None], sums, np.inf).argmin(axis=1)
    rising = sums[:, -1] > sums[np.arange(len(sums)), lowest]
    return start, np.where(rising, _last_largest(np.where(edges >= lowest[:, None], sums, -np.inf)), stop)


def _last_largest(values: Array) -> Array:
    return np.asarray(values.shape[1] - 1 - values[:, ::-1].argmax(axis=1))
