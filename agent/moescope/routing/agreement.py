"""Whether tokens keep their experts. In a model's first layers they mostly do, whatever the traffic.

The table is keyed by token, so it stays in the process that has the tokens. Only sums leave it.
"""

from __future__ import annotations

import numpy as np

from moescope.routing.steps import Array

LAYERS = 5  # Deeper layers route by context as much as by token.
SIGHTINGS = 3  # A token's experts are noted this many times, and then never again, so that no later fault is learned.
_RUN_TOKENS = 128  # A token counts once in so many, so that a few frequent ones do not speak for all.
_DOUBTFUL = 0.85  # While agreement is below this in the last followed layer, new tokens may be misrouted too.
_RECENT_ROUTES = 1000  # That agreement is taken over about this many compared routes.
_SLOTS = 1 << 13  # A token whose slot is taken is not followed. The common ones come first, and they are enough.


class TokenTable:
    """Notes the experts of each token's first sightings, and compares later sightings with them."""

    def __init__(self, layers: int, top_k: int) -> None:
        """`layers` is the number of the model's first routed layers that are followed: at most LAYERS."""
        self._tokens = np.full(_SLOTS, -1, np.int64)
        self._seen = np.zeros(_SLOTS, np.int8)
        self._last_run = np.full(_SLOTS, -1, np.int64)
        self._experts = np.zeros((_SLOTS, SIGHTINGS, layers, top_k), np.int16)
        self._usual = np.zeros((_SLOTS, layers), np.float32)  # routes that two of those sightings share, on average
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
        rows = np.unique(runs * _SLOTS + slots, return_index=True)[1]
        rows = rows[(runs[rows] > self._last_run[slots[rows]]) & (ids[rows] >= 0).all(axis=(1, 2))]
        self._last_run[slots[rows]] = runs[rows]
        is_known = (self._tokens[slots[rows]] == tokens[rows]) & (self._seen[slots[rows]] == SIGHTINGS)
        known, new = rows[is_known], rows[~is_known]
        compared[known] = self._usual[slots[known]]
        kept[known] = _shared(self._experts[slots[known]], ids[known].astype(np.int16)) / SIGHTINGS
        if routes := float(compared[:, -1].sum()):
            self._agreement += (kept[:, -1].sum() / routes - self._agreement) * min(routes / _RECENT_ROUTES, 1)
        if learn and self._agreement >= _DOUBTFUL:
            for _ in range(SIGHTINGS):
                new = new[self._seen[slots[new]] < SIGHTINGS]
                first = np.unique(slots[new], return_index=True)[1]
                self._note(tokens[new[first]], ids[new[first]])
                if not len(new := np.delete(new, first)):
                    break
        return compared, kept

    def _note(self, tokens: Array, ids: Array) -> None:
        """One sighting each of tokens that have different slots."""
        slots = tokens % _SLOTS
        own = (self._tokens[slots] == tokens) | (self._seen[slots] <= 1)  # A token seen only once gives way.
        # A sighting just like an earlier one is most likely the same text, and would make the token seem too steady.
        noted = np.sort(self._experts[slots], axis=3) == np.sort(ids, axis=2)[:, None]
        own &= ~(noted.all(axis=(2, 3)) & (np.arange(SIGHTINGS) < self._seen[slots, None])).any(axis=1)
        slots, tokens = slots[own], tokens[own]
        self._seen[slots] *= self._tokens[slots] == tokens
        self._tokens[slots] = tokens
        self._experts[slots, self._seen[slots]] = ids[own]
        self._seen[slots] += 1
        full = slots[self._seen[slots] == SIGHTINGS]
        noted = self._experts[full]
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
