"""Turns the excerpts of finished slots into sums, on the publishing thread. The token table lives and stays here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from moescope.hook.recording.ring import Slots
from moescope.hook.recording.signatures import FIRST_SIGNATURE
from moescope.routing.agreement import TokenTable
from moescope.routing.audit import RouteLimits, invalid_positions, invalid_routes
from moescope.routing.model import Model
from moescope.routing.steps import Array

# The table compares tokens only with those of earlier calls, so a burst is handed over in pieces.
_TABLE_TOKENS = 1024


class Auditor:
    def __init__(self, model: Model, limits: Sequence[RouteLimits | None], *, physical: bool) -> None:
        """`limits` are by row, and None for a layer that is not audited. `physical`: the ids are slots."""
        self._model = model
        self._physical = physical
        self._alike: dict[RouteLimits, list[int]] = defaultdict(list)
        for row, own in enumerate(limits):
            if own is not None:
                self._alike[own].append(row)
        self._table: tuple[int, TokenTable] | None = None  # with the reloads that it came after

    def sums(self, slots: Slots) -> dict[str, Array]:
        """The fields of `Steps` that these slots' excerpts give."""
        return self._routes(slots) | self._positions(slots) | self._agreement(slots)

    def _routes(self, slots: Slots) -> dict[str, Array]:
        parts = {at: info.excerpt.routes for at, info in enumerate(slots.infos) if info.excerpt.routes is not None}
        if not parts:
            return {}
        ids = self._logical(np.concatenate(list(parts.values()), axis=1), slots)
        audited, invalid = np.zeros((2, *ids.shape[:2]), bool)
        for limits, rows in self._alike.items():
            audited[rows] = (ids[rows] >= 0).any(axis=2)
            invalid[rows] = invalid_routes(ids[rows], self._model.experts, limits)
        sums = slots.by_step(np.concatenate([audited, invalid]), {at: part.shape[1] for at, part in parts.items()})
        return {"audited": sums[:, : len(ids)], "invalid": sums[:, len(ids) :]}

    def _positions(self, slots: Slots) -> dict[str, Array]:
        if not any(info.excerpt.positions for info in slots.infos):
            return {}
        sums = np.zeros((len(slots.infos), 2), np.int32)
        for at, info in enumerate(slots.infos):
            if own := info.excerpt.positions:
                sums[at] = invalid_positions(own.values, own.starts - own.first_row, packed=own.packed)
        return {"positions_audited": sums[:, 0], "positions_invalid": sums[:, 1]} if sums.any() else {}

    def _agreement(self, slots: Slots) -> dict[str, Array]:
        infos = slots.infos
        parts = {
            at: info.excerpt.first_routes for at, info in enumerate(infos) if info.excerpt.first_routes is not None
        }
        if not parts:
            return {}
        tokens = slots.inputs[np.repeat([at in parts for at in range(len(infos))], [info.inputs for info in infos])]
        ids = self._logical(np.concatenate(list(parts.values()), axis=1), slots).transpose(1, 0, 2)
        usable, layers = _stand_for_themselves(tokens), ids.shape[1]
        results, stop = np.zeros((2, len(tokens), layers), np.float32), 0
        for reloads, steps in groupby(parts, lambda at: infos[at].excerpt.reloads):
            if self._table is None or self._table[0] != reloads:
                self._table = reloads, TokenTable(*ids.shape[1:])
            start, stop = stop, stop + sum(infos[at].inputs for at in steps)
            rows = start + usable[start:stop].nonzero()[0]
            for first in range(0, len(rows), _TABLE_TOKENS):
                piece = rows[first : first + _TABLE_TOKENS]
                results[0, piece], results[1, piece] = self._table[1].compare(tokens[piece], ids[piece])
        if not results.any():
            return {}
        lengths, sums = {at: infos[at].inputs for at in parts}, np.zeros((2, *slots.counts.shape[:2]), np.float32)
        sums[:, :, :layers] = [slots.by_step(values.T, lengths) for values in results]
        return {"compared": sums[0], "kept": sums[1]}

    def _logical(self, ids: Array, slots: Slots) -> Array:
        """[first layers, T, k]. A slot that is empty or does not exist becomes an expert that does not exist."""
        if not self._physical or (placement := slots.infos[0].placement) is None:
            return ids
        experts = self._model.experts
        held = np.pad(
            np.where(placement.slots < 0, experts, placement.slots), ((0, 0), (0, 1)), constant_values=experts
        )
        return np.where(ids < 0, -1, held[np.arange(len(ids))[:, None, None], ids.clip(0, held.shape[1] - 1)])


def _stand_for_themselves(tokens: Array) -> Array:
    """Not padding, not a signature, and not in a run of one id, which may be the placeholder for an image's patches."""
    usable: Array = (tokens >= 0) & (tokens < FIRST_SIGNATURE)
    differs = tokens[1:] != tokens[:-1]
    usable[1:] &= differs
    usable[:-1] &= differs
    return usable
