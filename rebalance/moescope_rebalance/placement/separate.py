"""Keeping apart the items whose load rises together. The arrays are those of `packing`.

The expected peak of a sample has no cheap formula, so the swaps lower what drives it: the expected sum of the bins'
squared loads. That is the sum of `products[i, j]`, the expected product of two loads, over the items that share a bin.
"""

from __future__ import annotations

import numpy as np

from moescope.routing.steps import Array
from moescope_rebalance.placement.moments import Moments
from moescope_rebalance.placement.packing import lookup, tally

ROUNDS_A_BIN = 12  # bounds the time. Only a few bins of many places get there, and gain next to nothing by then.
MAX_RESTARTS = 32  # more gain nothing on traffic that the plan has not seen
_RESTART_WORK = 1 << 22  # pairs of places, times restarts. Large problems have many good optima, and need none.
_SHAKES = 2  # rounds of random swaps before a restart: enough to leave an optimum, and few enough to stay near it
_MATCHINGS = 4  # times a round that the bins still free choose partners
_NEGLIGIBLE = 1e-4  # of a row's sum of squares
_ROUNDING = 1e-6  # of the square of a place's mean load: above float32's rounding, so that swaps cannot cycle
_PAIRS_AT_ONCE = 1 << 19  # few enough to stay in the CPU's cache


def separate(moments: Moments, bins: Array, held: Array | None = None, price: float = 0) -> Array:
    """Swaps items between full `bins` [R, B, s] while that makes samples more even. No bin gets an item twice.

    `held` [R, B, s'] is what the bins hold now. With it, a swap must also be worth the copies that it adds: at its
    rate, copying every place would take `price` times a bin's mean load off the bins' standard deviation.
    """
    pairs, result = bins[0].size ** 2, bins.copy()
    restarts = min(_RESTART_WORK // (len(bins) * pairs), MAX_RESTARTS) if held is None else 0
    block, random = max(_PAIRS_AT_ONCE // pairs, 1), np.random.default_rng(0)
    for start in range(0, len(bins), block):
        rows = slice(start, start + block)
        products = _products(moments[rows], bins[rows])
        best = _descend(products, bins[rows], None if held is None else held[rows], price)
        for _ in range(restarts):
            other = _descend(products, _shaken(best, products.shape[1], random))
            best = np.where((_squares(products, other) < _squares(products, best))[:, None, None], other, best)
        result[rows] = best
    return result


def _products(moments: Moments, bins: Array) -> Array:
    """Of one copy of each item, less the mean load of a place, in units of that. -> float32 [R, N, N]"""
    usual = moments.mean.sum(axis=1, keepdims=True) / bins[0].size
    scale = 1 / (tally(bins, moments.mean.shape[1]) * np.where(usual > 0, usual, 1))
    above = moments.mean * scale - 1
    products = moments.covariance() * (scale[:, :, None] * scale[:, None]) + above[:, :, None] * above[:, None]
    return np.asarray(products, np.float32)


def _squares(products: Array, bins: Array) -> Array:
    """The expected sum of the squares of the bins' deviations from their mean. -> [R]"""
    within = products[np.arange(len(bins))[:, None, None, None], bins[..., None], bins[:, :, None]]
    return np.asarray(within.reshape(len(bins), -1).sum(axis=1, dtype=np.float64).clip(0))


def _holds(bins: Array, items: int) -> Array:
    """Whether each item is in each bin. -> [R, N, B]"""
    holds = np.zeros((len(bins), items + 1, bins.shape[1]), bool)  # the last item stands for an empty place
    holds[np.arange(len(bins))[:, None, None], bins, np.arange(bins.shape[1])[:, None]] = True
    return holds[:, :items]


def _shaken(bins: Array, items: int, random: np.random.Generator) -> Array:
    """After random swaps between random pairs of bins."""
    bins, (rows, count, size) = bins.copy(), bins.shape
    row = np.arange(rows).repeat(count // 2)
    for _ in range(_SHAKES):
        order = random.permuted(np.tile(np.arange(count), (rows, 1)), axis=1)
        ours, theirs = order[:, : count // 2 * 2].reshape(-1, 2).T
        out, back = ((row, side, random.integers(size, size=len(row))) for side in (ours, theirs))
        holds = _holds(bins, items)
        barred = holds[row, bins[out], theirs] | holds[row, bins[back], ours]
        bins[out], bins[back] = np.where(barred, (bins[out], bins[back]), (bins[back], bins[out]))
    return bins


def _descend(products: Array, bins: Array, held: Array | None = None, price: float = 0) -> Array:
    """In each round, bins pair off and each pair makes its best swap, until no swap is worth making."""
    (_, count, size), items = bins.shape, products.shape[1]
    result, rows = bins.copy(), np.arange(len(bins))
    lacks = None if held is None else ~_holds(held, items)
    # Place p of bin b is numbered p x B + b here, so that sums and maxima over a bin run along whole rows of memory.
    flat = bins.swapaxes(1, 2).reshape(len(bins), -1)
    twice = np.stack([2 * table[order][:, order] for table, order in zip(products, flat, strict=True)])
    twice[:, np.arange(count * size), np.arange(count * size)] = 0
    for _ in range(ROUNDS_A_BIN * count):
        now, each = result[rows], np.arange(len(rows))[:, None, None]
        at = each, now.swapaxes(1, 2)
        # The cost [R, s, B, B] of having each place's item in each bin, beside the items that are there.
        cost = twice.reshape(len(rows), size, count, size, count).sum(axis=1).transpose(0, 2, 3, 1) / 2
        squares = _squares(products[rows], now)
        if lacks is not None:
            copy = (price * np.sqrt(squares / count)).astype(np.float32)
            cost = cost + copy[:, None, None, None] * lacks[rows][at]
        leaving = cost.diagonal(axis1=2, axis2=3)[..., None] - cost
        leaving = np.where(_holds(now, items)[at], -np.inf, leaving)
        row, out, back = _best_swaps(twice, leaving, _NEGLIGIBLE * squares + _ROUNDING * size)
        if not len(row):
            break
        row, both, crossed = np.tile(row, 2), np.concatenate([out, back]), np.concatenate([back, out])
        result[rows[row], both % count, both // count] = now[row, crossed % count, crossed // count]
        twice[row, both] = twice[row, crossed]
        twice[row, :, both] = twice[row, :, crossed]
        if len(going := np.unique(row)) < len(rows):
            rows, twice = rows[going], twice[going]
    return result


def _best_swaps(twice: Array, leaving: Array, least: Array) -> tuple[Array, Array, Array]:
    """Swaps that share no bin and each gain more than `least` [R]. -> their rows, and their two places

    `leaving` [R, s, B, B] is what the item in a place gains by going to another bin. In a swap each of the two items
    also takes its product with the other out of that bin, which `twice` [R, s x B, s x B] adds.
    """
    rows, size, count, _ = leaving.shape
    twice = twice.reshape(rows, size, count, size, count)
    either = leaving[:, :, :, None].repeat(size, axis=3)  # With few bins, broadcasting takes several times as long.
    gain = (np.add(either, twice, out=either).max(axis=1) + leaving.transpose(0, 3, 1, 2)).max(axis=2)
    row, ours, theirs = _matched(np.maximum(gain, gain.swapaxes(1, 2)) - least[:, None, None])
    gains = twice[row, :, ours, :, theirs] + leaving[row, :, ours, theirs, None] + leaving[row, None, :, theirs, ours]
    out, back = np.divmod(gains.reshape(len(row), size * size).argmax(axis=1), size)
    return row, out * count + ours, back * count + theirs


def _matched(gain: Array) -> tuple[Array, Array, Array]:
    """Pairs of bins that gain most with each other, from a symmetric `gain` [R, B, B]. -> their rows and two bins"""
    bins, pairs = np.arange(gain.shape[1]), []
    for _ in range(_MATCHINGS):
        partner = gain.argmax(axis=2)
        row, ours = np.nonzero((lookup(partner, partner) == bins) & (bins < partner) & (gain.max(axis=2) > 0))
        pairs.append((row, ours, partner[row, ours]))
        for taken in pairs[-1][1:]:
            gain[row, taken] = gain[row, :, taken] = 0
    row, ours, theirs = np.concatenate(pairs, axis=1)
    return row, ours, theirs
