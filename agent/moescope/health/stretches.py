"""Cuts step records where their routing changes, so that no fault is lost in a sum with healthy tokens.

The judge takes sums, and one sum costs far less to judge than many. So records that route alike stay together.
"""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise

import numpy as np

from moescope.health.evidence import BUCKETS
from moescope.health.rules.damage import LOST_AGREEMENT, MIN_COMPARED
from moescope.routing.measures import ratio
from moescope.routing.steps import Array, Steps
from moescope.routing.tally import sum_steps
from moescope.settings.conditions import ConditionSettings

NARROW = 0.8  # The sum of a layer's squared rates over k. It is 1 in a collapse, and rarely above 0.75 on prose.
HOT_SHARE = 0.75  # of `hot_gain`. A fault that begins within a piece shows only a part of its gain in it.
TELLING_ROUTES = 8  # An expert with more in one piece rarely has none in the next by chance.
SILENT_SHARE = 0.03  # of a layer's routes. Among hundreds of experts, chance silences less than this.
ENTROPY_NATS = 2  # Over the root of the sampled tokens: several times what chance moves a layer's mean entropy by.
GRAIN_TOKENS = 256  # Half of the shortest span that is compared with a reference.


def stretches(steps: Steps, settings: ConditionSettings, grain: int, longest: int | None = None) -> list[Steps]:
    """The records in order, in stretches of at most about `longest` tokens.

    The start of a critical fault is placed to within a bucket or a record, and other changes to within `grain` tokens.
    """
    sizes = steps.tokens.max(axis=1).astype(np.int64)
    before = np.cumsum(sizes) - sizes

    def starts(tokens: int) -> Array:
        return np.flatnonzero(np.diff(before // tokens, prepend=-1))

    def cut_after(changes: Array, *delays: float) -> list[int]:
        """At the records `changes`, and again where a fault that began there would have lasted long enough to prove."""
        return [*changes, *np.searchsorted(before, before[changes, None] + delays).ravel()]

    bucket, cuts = settings.window_tokens // BUCKETS, {0, len(steps), *(starts(longest) if longest else ())}
    if len(fine := starts(bucket)) > 1:
        cuts.update(cut_after(fine[_Pieces(steps, fine).turns_critical()], bucket, 3 * bucket))
    if len(coarse := starts(grain)) > 1:
        cuts.update(cut_after(coarse[1:][_Pieces(steps, coarse).moves(settings)], settings.confirm_tokens + grain))
    return [steps[start:stop] for start, stop in pairwise(sorted(cuts))]


class _Pieces:
    """P sums of consecutive records."""

    def __init__(self, steps: Steps, starts: Array) -> None:
        self._steps, self._starts = steps, starts
        self._tokens = self._summed(steps.tokens)

    @cached_property
    def _counts(self) -> Array:
        counts, edges = self._steps.counts, pairwise([*self._starts, len(self._steps)])
        if len(self._starts) == len(counts):
            return counts.astype(np.float32)
        return np.array([sum_steps(counts[start:stop]) for start, stop in edges], np.float32)

    def turns_critical(self) -> Array:
        """Whether a piece has other signs of a critical fault than the one before it. -> [P] bool"""
        marks = [self._narrow()]
        faulty = self._steps.nonfinite, self._steps.invalid, self._steps.positions_invalid
        marks += [self._summed(values) > 0 for values in faulty if values is not None]
        return np.asarray(np.diff(np.column_stack(marks), axis=0, prepend=False).any(axis=1))

    def moves(self, settings: ConditionSettings) -> Array:
        """Whether the next piece differs enough from a piece for some other fault to have begun. -> [P - 1] bool"""
        steps, tokens = self._steps, np.maximum(self._tokens, 1)[:, :, None]
        rates = self._counts / tokens
        changed = np.abs(np.diff(rates, axis=0)).max(axis=(1, 2)) > HOT_SHARE * settings.hot_gain
        changed |= _falls_silent(self._counts) | _falls_silent(self._counts[::-1])[::-1]
        if steps.entropy is not None and steps.entropy_weight is not None and steps.sampled is not None:
            entropy = ratio(self._summed(steps.entropy), self._summed(steps.entropy_weight))
            noise = ratio(ENTROPY_NATS, np.sqrt(self._summed(steps.sampled)))
            changed |= (np.abs(np.diff(entropy, axis=0)) > noise[1:]).any(axis=1)
        if steps.compared is not None and steps.kept is not None:
            compared, kept = (self._summed(values).sum(axis=1) for values in (steps.compared, steps.kept))
            changed |= np.abs(np.diff(ratio(kept, compared * (compared >= MIN_COMPARED)))) > LOST_AGREEMENT / 2
        return np.asarray(changed)

    def _narrow(self) -> Array:
        """-> [P, L] bool"""
        # The squares sum to at most the largest count times the routes, which rules out most batches at little cost.
        if (self._summed(self._steps.counts.max(axis=2)) <= NARROW * self._tokens).all():
            return np.zeros(self._tokens.shape, bool)
        squares, routes = np.einsum("ple,ple->pl", self._counts, self._counts), self._counts.sum(axis=2)
        return np.asarray(squares > NARROW * routes * self._tokens)

    def _summed(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts, dtype=np.float32)


def _falls_silent(counts: Array) -> Array:
    """Whether experts have no route in the next piece that had many in this one or the one before. -> [P - 1] bool"""
    routed = counts[:-1].copy()
    np.maximum(routed[1:], counts[:-2], out=routed[1:])
    lost = np.einsum("ple,ple->pl", routed, (counts[1:] == 0) & (routed > TELLING_ROUTES))
    return np.asarray((lost > SILENT_SHARE * counts[1:].sum(axis=2)).any(axis=1))
