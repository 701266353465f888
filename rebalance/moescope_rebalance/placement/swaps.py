"""Evening out full bins by swapping items between them. The arrays are those of `packing`."""

from __future__ import annotations

import numpy as np

from moescope.routing.steps import Array
from moescope_rebalance.placement.packing import bin_loads, fill, lookup, replicate

EVEN = 1e-4  # a bin this close to the mean needs no more swaps
MOVED_BONUS = 1.5  # an item that must be copied anyway costs nothing to move again
BEYOND_TARGET = 0.3  # what lowering a bin below the target is worth, next to lowering it to the target
_NEGLIGIBLE = 1e-6  # of a row's peak; above float32's rounding, so that swaps cannot cycle
_SWAPS_AT_ONCE = 1 << 20


def pack(load: Array, count: int, size: int) -> tuple[Array, Array]:
    """The items' `load` [R, N] in `count` bins of `size` places, as evenly as it can. -> weight, bins"""
    copies = replicate(load, count * size, count)
    weight = load / copies
    bins = fill(weight, np.full((len(load), count, size), -1), copies)
    return weight, level(weight, bins, load.sum(axis=1) / count * (1 + EVEN))


def level(weight: Array, bins: Array, target: Array, moved: Array | None = None) -> Array:
    """Swaps items out of each row's heaviest bin, until that weighs at most `target` [R] or no swap lightens it.

    It prefers items that have `moved` [R, B, s] already, and never puts an item in a bin twice.
    """
    scale = np.maximum(bin_loads(weight, bins).max(axis=1), target).clip(np.finfo(float).tiny)
    items = bins.astype(np.int16)
    placed = (lookup(weight, bins) / scale[:, None, None]).astype(np.float32)
    bonus = np.where(True if moved is None else moved, MOVED_BONUS, np.ones(bins.shape)).astype(np.float32)
    block = max(_SWAPS_AT_ONCE // (bins[0].size * bins.shape[2]), 1)
    for start in range(0, len(bins), block):
        rows = slice(start, start + block)
        _swap(items[rows], placed[rows], bonus[rows], (target / scale)[rows].astype(np.float32))
    return items.astype(np.int64)


def _swap(result: Array, placed: Array, bonus: Array, target: Array) -> None:
    """Levels `result` [R, B, s] in place. `placed` and `bonus` go with its items."""
    _, count, size = result.shape
    items, rows = result.copy(), np.arange(len(result))
    load = placed.sum(axis=2, dtype=np.float64)
    while len(rows):
        each, heavy = np.arange(len(rows)), load.argmax(axis=1)
        top = load[each, heavy]
        excess = (top - target).astype(np.float32)
        half = ((top[:, None] - load) / 2).astype(np.float32).repeat(size, axis=1)
        gain = _gains(items, placed, heavy, half, excess)
        gain *= bonus.reshape(len(rows), 1, -1)
        partner = gain.argmax(axis=2)
        best = gain[each[:, None], np.arange(size), partner]
        ours = (best * bonus[each, heavy]).argmax(axis=1)
        going = (excess > _NEGLIGIBLE) & (best[each, ours] > _NEGLIGIBLE)
        out = ((each * count + heavy) * size + ours)[going]
        back = (each * count * size + partner[each, ours])[going]
        both, crossed = np.concatenate([out, back]), np.concatenate([back, out])
        load.reshape(-1)[both // size] += placed.take(crossed).astype(np.float64) - placed.take(both)
        items.put(both, items.take(crossed))
        placed.put(both, placed.take(crossed))
        bonus.put(both, MOVED_BONUS)
        if len(out) < len(rows):
            result[rows[~going]] = items[~going]
            rows, items, placed, bonus, load, target = (a[going] for a in (rows, items, placed, bonus, load, target))


def _gains(items: Array, placed: Array, heavy: Array, half: Array, excess: Array) -> Array:
    """By how much each swap out of the `heavy` bin [R] lowers the peak of its two bins. -> [R, s, B x s]

    `half` [R, B x s] is half the gap between the two, the best shift. `excess` [R] is the gap to the target.
    """
    rows, count, size = items.shape
    each = np.arange(rows)
    gain: Array = placed[each, heavy][:, :, None] - (placed.reshape(rows, -1) + half)[:, None]
    np.subtract(half[:, None], np.abs(gain, out=gain), out=gain)
    np.minimum(gain, (BEYOND_TARGET * half + (1 - BEYOND_TARGET) * excess[:, None])[:, None], out=gain)
    # Where one of our items has a twin, it cannot go to the twin's bin, and the twin cannot come here.
    twins = np.flatnonzero(items[each, heavy][:, :, None] == items.reshape(rows, 1, -1))
    gain.reshape(-1, size)[twins // size] = 0
    gain[twins // gain[0].size, :, twins % (count * size)] = 0
    return gain
