"""Whether tokens keep their experts. In a model's first layers they mostly do, whatever the traffic.

The table is keyed by token, so it stays in the process that has the tokens. Only sums leave it.
"""

from __future__ import annotations

import numpy as np

from moescope.routing.steps import Array
from moescope.routing.variety import first_of_each

LAYERS = 5  # Deeper layers route by context as much as by token.
SIGHTINGS = 3  # A token's experts are noted this many times, and then never again, so that no later fault is learned.
_RUN_TOKENS = 128  # A token counts once in so many, so that a few frequent ones do not speak for all.
_DOUBTFUL = 0.85  # While agreement is below this in the last followed layer, new tokens may be misrouted too.
_RECENT_ROUTES = 1000  # That agreement is taken over about this many compared routes.
_SLOTS = 1 << 13  # A token whose slot is taken is not followed. The common ones come first, and they are enough.
_SALTS = 1 << 12  # random numbers a layer, by expert; ids beyond them share the last, which only costs a sighting


class TokenTable:
    """Notes the experts of each token's first sightings, and compares later sightings with them."""

    def __init__(self, layers: int, top_k: int) -> None:
        """`layers` is the number of the model's first routed layers that are followed: at most LAYERS."""
        self._tokens = np.full(_SLOTS, -1, np.int64)
        self._seen = np.zeros(_SLOTS, np.int8)
        self._last_run = np.full(_SLOTS, -1, np.int64)
        self._experts = np.zeros((_SLOTS, SIGHTINGS, layers, top_k), np.int16)
        self._usual = np.zeros((_SLOTS, layers), np.float32)  # routes that two of those sightings share, on average
        self._fingerprints = np.zeros((SIGHTINGS, _SLOTS), np.int64)  # of those sightings
        self._salts = np.random.default_rng(0).integers(1 << 56, size=layers * _SALTS)
        self._position = 0
        self._agreement = 1.0

    def compare(self, tokens: Array, ids: Array, *, learn: bool = True) -> tuple[Array, Array]:
        """tokens [T] from 0 up, and their logical experts ids [T, L, k] -> compared [T, L] and kept [T, L].

        `kept` is the routes that a token shares with a noted sighting, and `compared` those that two noted sightings
        share, each on average. So their ratio is near 1 in any healthy model. Both are 0 for a token that is not known.
        """
        compared, kept = np.zeros((2, *ids.shape[:2]), np.float32)
        runs, slots = (self._position + np.arange(len(tokens))) // _RUN_TOKENS, tokens % _SLOTS
        self._position += len(tokens)
        rows = first_of_each(runs * _SLOTS + slots)
        rows = rows[runs[rows] > self._last_run[slots[rows]]]
        if ids.min(initial=0) < 0:
            rows = rows[(ids[rows] >= 0).all(axis=(1, 2))]
        self._last_run[slots[rows]] = runs[rows]
        is_full = self._seen[slots[rows]] == SIGHTINGS
        known, new = rows[is_full & (self._tokens[slots[rows]] == tokens[rows])], rows[~is_full]
        if len(known):
            compared[known] = self._usual[slots[known]]
            kept[known] = _shared(self._experts.take(slots[known], 0), ids.take(known, 0).astype(np.int16)) / SIGHTINGS
        if routes := float(compared[:, -1].sum()):
            self._agreement += (kept[:, -1].sum() / routes - self._agreement) * min(routes / _RECENT_ROUTES, 1)
        if learn and self._agreement >= _DOUBTFUL and len(new):
            self._learn(tokens[new], ids.take(new, 0))
        return compared, kept

    def _learn(self, tokens: Array, ids: Array) -> None:
        """Notes the first few sightings for each slot, in their order."""
        slots, fingerprints = tokens % _SLOTS, self._fingerprint(ids)
        waiting = np.ones(len(tokens), bool)
        for _ in range(SIGHTINGS):
            rows = (waiting & (self._seen[slots] < SIGHTINGS)).nonzero()[0]
            if not len(rows):
                break
            rows = rows[first_of_each(slots[rows])]
            waiting[rows] = False
            rows = rows[self._adds_something(tokens[rows], fingerprints[rows])]
            self._note(tokens[rows], ids.take(rows, 0), fingerprints[rows])

    def _fingerprint(self, ids: Array) -> Array:
        """The same for tokens that have the same experts in every layer, in any order. [T, L, k] -> [T]"""
        _, layers, top_k = ids.shape
        cells = np.minimum(ids.reshape(len(ids), -1), _SALTS - 1) + np.arange(layers).repeat(top_k) * _SALTS
        return np.asarray(np.einsum("tr->t", self._salts.take(cells)))

    def _adds_something(self, tokens: Array, fingerprints: Array) -> Array:
        slots = tokens % _SLOTS
        seen = self._seen[slots]
        # A sighting just like an earlier one is most likely the same text, and would make the token seem too steady.
        repeats = (self._fingerprints.take(slots, 1) == fingerprints) & (np.arange(SIGHTINGS)[:, None] < seen)
        has_slot = (self._tokens[slots] == tokens) | (seen <= 1)  # A token seen only once gives way.
        return np.asarray(has_slot & ~repeats.any(axis=0))

    def _note(self, tokens: Array, ids: Array, fingerprints: Array) -> None:
        """One sighting each of tokens that have different slots."""
        slots = tokens % _SLOTS
        seen = self._seen[slots] * (self._tokens[slots] == tokens)
        self._tokens[slots], self._seen[slots] = tokens, seen + 1
        self._experts[slots, seen], self._fingerprints[seen, slots] = ids, fingerprints
        if len(full := slots[seen == SIGHTINGS - 1]):
            noted = self._experts.take(full, 0)
            pairs = sum(_shared(noted[:, :later], noted[:, later]) for later in range(1, SIGHTINGS))
            self._usual[full] = pairs / (SIGHTINGS * (SIGHTINGS - 1) / 2)


def _shared(noted: Array, ids: Array) -> Array:
    """The routes in common, summed over the sightings. noted [T, S, L, k], ids [T, L, k] -> [T, L]"""
    # With the tokens last, NumPy's inner loops are long ones.
    ours, theirs = np.ascontiguousarray(ids.T), np.ascontiguousarray(noted.transpose(1, 3, 2, 0))
    matches = np.zeros(theirs.shape, bool)
    for choice in ours:
        matches |= theirs == choice
    return np.asarray(matches.sum(axis=(0, 1), dtype=np.int16).T)
