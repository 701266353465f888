"""Turns the excerpts of finished slots into sums, on the publishing thread. The token table lives and stays here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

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
        step = np.repeat(list(parts), [part.shape[1] for part in parts.values()])
        return {"audited": self._by_step(audited.T, step, slots), "invalid": self._by_step(invalid.T, step, slots)}

    def _positions(self, slots: Slots) -> dict[str, Array]:
        sums = np.zeros((len(slots.infos), 2), np.int32)
        for at, info in enumerate(slots.infos):
            if own := info.excerpt.positions:
                sums[at] = invalid_positions(own.values, own.starts - own.first_row, packed=own.packed)
        return {"positions_audited": sums[:, 0], "positions_invalid": sums[:, 1]} if sums.any() else {}

    def _agreement(self, slots: Slots) -> dict[str, Array]:
        infos, results = slots.infos, []
        fed = np.array([info.excerpt.first_routes is not None for info in infos])
        if not fed.any():
            return {}
        step = np.repeat(np.arange(len(infos)), [info.inputs for info in infos])
        tokens, step = slots.inputs[fed[step]], step[fed[step]]
        parts = [info.excerpt.first_routes for info in infos if info.excerpt.first_routes is not None]
        ids = self._logical(np.concatenate(parts, axis=1), slots).transpose(1, 0, 2)
        usable = np.flatnonzero(_stand_for_themselves(tokens))
        reloads = np.array([info.excerpt.reloads for info in infos])[step[usable]]
        for own in np.unique(reloads).tolist():
            if self._table is None or self._table[0] != own:
                self._table = own, TokenTable(*ids.shape[1:])
            rows = usable[reloads == own]
            for piece in np.array_split(rows, -(-len(rows) // _TABLE_TOKENS)):
                results.append(self._table[1].compare(tokens[piece], ids[piece]))
        if not results:
            return {}
        compared, kept = (
            self._by_step(np.concatenate(part), step[usable], slots) for part in zip(*results, strict=True)
        )
        return {"compared": compared, "kept": kept}

    def _logical(self, ids: Array, slots: Slots) -> Array:
        """[first layers, T, k]. A slot that is empty or does not exist becomes an expert that does not exist."""
        if not self._physical or (placement := slots.infos[0].placement) is None:
            return ids
        experts = self._model.experts
        held = np.pad(
            np.where(placement.slots < 0, experts, placement.slots), ((0, 0), (0, 1)), constant_values=experts
        )
        return np.where(ids < 0, -1, held[np.arange(len(ids))[:, None, None], ids.clip(0, held.shape[1] - 1)])

    def _by_step(self, values: Array, step: Array, slots: Slots) -> Array:
        """values [T, first layers] of tokens in ascending steps [T] -> [S, L]"""
        sums = np.zeros((len(slots.infos), len(self._model.layers)), np.float32)
        steps, starts = np.unique(step, return_index=True)
        sums[steps, : values.shape[1]] = np.add.reduceat(values, starts, dtype=np.float32)
        return sums


def _stand_for_themselves(tokens: Array) -> Array:
    """Not padding, not a signature, and not in a run of one id, which may be the placeholder for an image's patches."""
    repeats = tokens[1:] == tokens[:-1]
    return np.asarray((tokens >= 0) & (tokens < FIRST_SIGNATURE) & ~np.r_[False, repeats] & ~np.r_[repeats, False])
