"""Packing weighted items into bins of equal size, for R independent rows at once.

The items are experts and the bins devices, or the items are groups and the bins nodes. `bins` [R, B, s] names the
item in each of the s places of B bins, or -1 for none. `weight` [R, N] is the load of one copy of each item.
"""

from __future__ import annotations

import numpy as np

from moescope.routing.steps import Array


def tally(bins: Array, items: int) -> Array:
    """The copies of each item. -> [R, N]"""
    cells = bins.reshape(len(bins), -1) + 1 + np.arange(len(bins))[:, None] * (items + 1)
    return np.bincount(cells.ravel(), minlength=len(bins) * (items + 1)).reshape(len(bins), -1)[:, 1:]


def lookup(values: Array, bins: Array, empty: int = 0) -> Array:
    """The value [R, N] of the item in each place. -> the shape of `bins`"""
    starts = np.arange(0, values.size, values.shape[1]).reshape(-1, *[1] * (bins.ndim - 1))
    return np.where(bins < 0, empty, values.take(bins + starts))


def bin_loads(weight: Array, bins: Array) -> Array:
    """The summed weight of the items in each bin. -> [R, B]"""
    return np.asarray(np.einsum("rbs->rb", lookup(weight, bins)))


def replicate(load: Array, places: int, most: int, have: Array | None = None, limit: Array | None = None) -> Array:
    """Copies of each item, from 1 to `most`, that fill `places` and make the heaviest copy light. [R, N] -> [R, N]

    Copies that the rows already `have` [R, N] are kept, unless a copy heavier than `limit` [R] needs their place.
    """
    rows = np.arange(len(load))
    copies = np.ones(load.shape, np.int64)
    tier = load.max() + 1  # This exceeds every load, so a claim with more tiers always wins.

    def claim(at: tuple[Array, Array]) -> Array:
        each = load[at] / copies[at]
        if have is not None and limit is not None:
            each = each + tier * np.where(each > limit[at[0]], 2, copies[at] < have[at])
        return np.where(copies[at] < most, each, -1)

    claims = claim((rows[:, None], np.arange(load.shape[1])))
    for _ in range(places - load.shape[1]):
        at = rows, claims.argmax(axis=1)
        copies[at] += 1
        claims[at] = claim(at)
    return copies


def greedy_peak(load: Array, count: int, size: int) -> Array:
    """The heaviest bin after replicating and packing heaviest first, as the engines' planners do. [R, N] -> [R]

    Like them it lets a bin hold an item twice. It is a yardstick, and several times quicker than `fill`.
    """
    copies = replicate(load, count * size, count * size)
    queue = np.sort(np.repeat((load / copies).ravel(), copies.ravel()).reshape(len(load), -1), axis=1)[:, ::-1]
    if size <= 2:  # the second round meets the bins in reverse order
        return np.asarray((queue[:, :count] + (queue[:, : count - 1 : -1] if size == 2 else 0)).max(axis=1))
    loads, filled = queue[:, :count].copy(), np.ones(len(load) * count, np.int64)
    closed = np.where(np.arange(size + 1) == size, 2 * load.sum(axis=1).max(), 0)  # makes a full bin the heaviest
    starts, flat = np.arange(0, loads.size, count), loads.reshape(-1)
    for weight in queue.T[count:]:
        lightest = loads.argmin(axis=1) + starts
        filled[lightest] = now = filled[lightest] + 1
        flat[lightest] += weight + closed[now]
    return np.asarray(loads.max(axis=1) - closed[size])


def trim(weight: Array, bins: Array, copies: Array) -> Array:
    """Empties the places of repeats within a bin, and of copies beyond `copies` [R, N], in the lightest bins first."""
    rows, count, size = bins.shape
    order = bin_loads(weight, bins).argsort(axis=1, kind="stable")[:, ::-1]
    place = (order[:, :, None] * size + np.arange(size)).reshape(rows, -1)
    flat = bins.reshape(rows, -1)
    # Sorted by item, an item's copies lie together, heaviest bin first. Narrow integers get a radix sort.
    place = lookup(place, lookup(flat, place).astype(np.int16).argsort(axis=1, kind="stable"))
    item = lookup(flat, place)
    first = np.diff(item, axis=1, prepend=-2) != 0
    distinct = first | (np.diff(place // size, axis=1, prepend=-1) != 0)
    seen = distinct.cumsum(axis=1)
    number = seen - np.maximum.accumulate(seen * first, axis=1)
    trimmed = np.empty_like(flat)
    np.put_along_axis(trimmed, place, np.where(distinct & (number < lookup(copies, item)), item, -1), axis=1)
    return trimmed.reshape(rows, count, size)


def fill(weight: Array, bins: Array, copies: Array) -> Array:
    """Adds the missing `copies` [R, N], heaviest first, each to the lightest bin with room that lacks its item."""
    bins, items = bins.copy(), weight.shape[1]
    missing = copies - tally(bins, items)
    lengths = missing.sum(axis=1)
    order = np.argsort(-weight, axis=1)
    queue = np.repeat(order.ravel(), lookup(missing, order).ravel())
    starts = lengths.cumsum() - lengths
    holds = np.zeros((len(bins), items + 1, bins.shape[1]), bool)  # the last item stands for an empty place
    holds[np.arange(len(bins))[:, None, None], bins, np.arange(bins.shape[1])[:, None]] = True
    room = np.einsum("rbs->rb", bins < 0, dtype=np.int64)
    load = np.where(room > 0, bin_loads(weight, bins), np.inf)
    for turn in range(lengths.max()):
        rows = np.flatnonzero(lengths > turn)
        item = queue[starts[rows] + turn]
        chosen = np.where(holds[rows, item], np.inf, load[rows]).argmin(axis=1)
        for stuck in np.flatnonzero(holds[rows, item, chosen] | (room[rows, chosen] == 0)):
            row = rows[stuck]
            chosen[stuck] = load[row].argmin()
            item[stuck] = _displace(weight[row], bins[row], holds[row], item[stuck], chosen[stuck])
        at = rows, chosen
        bins[rows, chosen, bins[at].argmin(axis=1)] = item
        holds[rows, item, chosen] = True
        room[at] -= 1
        load[at] = np.where(room[at] > 0, load[at] + weight[rows, item], np.inf)
    return bins


def filled(load: Array, count: int, size: int, claims: Array | None = None) -> Array:
    """`load` [R, N] packed greedily into `count` empty bins. Spare places go by `claims` [R, N], or by the load."""
    copies = replicate(load if claims is None else claims, count * size, count)
    return fill(load / copies, np.full((len(load), count, size), -1), copies)


def _displace(weight: Array, bins: Array, holds: Array, item: int, roomy: int) -> int:
    """In a row where every bin with room has `item`, puts it in the place of a like item that `roomy` lacks.

    There always is one: a bin without `item` is full, so it has more items than `roomy`. Returns the displaced item.
    """
    allowed = ~holds[item][:, None] & ~holds[bins, roomy]
    where = np.unravel_index(np.where(allowed, np.abs(weight[bins] - weight[item]), np.inf).argmin(), bins.shape)
    displaced = int(bins[where])
    bins[where] = item
    holds[displaced, where[0]], holds[item, where[0]] = False, True
    return displaced
