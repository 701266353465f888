"""Picks the few ids and positions of a step that the publishing thread examines token by token. See `auditor`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from moescope.hook.recording.arena import Arena
from moescope.hook.recording.counting import Layers
from moescope.hook.recording.entropy import few_rows
from moescope.routing import agreement
from moescope.routing.steps import Array

_POSITIONS = 2048  # consecutive ones of a step, at most
_TABLE_SHARE = 1 / 3  # of tokens, at least: the rule needs about 500 in any 2,048
# A slow engine gives the table more, as far as that takes a thousandth of its time. So these are a thousand times the
# cost of an excerpt, and of each of its tokens.
_TABLE_SECONDS, _TABLE_SECONDS_A_TOKEN = 0.02, 0.001
_NO_IDS = torch.zeros(0, 1, dtype=torch.int32, device="cpu")


class Positions(NamedTuple):
    """A step's positions, as routing.audit.invalid_positions takes them."""

    values: torch.Tensor  # [T]
    starts: torch.Tensor | Sequence[int]
    packed: bool = False


class PositionsExcerpt(NamedTuple):
    values: Array  # [P]
    first_row: int
    starts: Array  # rows of the whole step
    packed: bool


@dataclass(slots=True)
class Excerpt:
    """Views of a ring's arena. A part is None if the step did not give it, or if there was no room."""

    reloads: int = 0  # of the weights, before the step
    routes: Array | None = None  # [L, R, k], with -1 for padding
    first_routes: Array | None = None  # [first layers, T, k], row for row with the slot's token ids
    positions: PositionsExcerpt | None = None


class Excerpter:
    """Queues copies into the arena. Its methods take `ids` and `valid` as `Recorder.end` does.

    The ids of a small step are in the arena already, without their padding, and its excerpts are only views of them.
    """

    def __init__(self, arena: Arena, top_k: int, device: torch.device) -> None:
        self._arena, self._top_k, self._device = arena, top_k, device
        self._credit = self._due = 0.0
        self._audits = self._windows = 0

    def routes(self, ids: Layers | Array, valid: torch.Tensor | None) -> Array | None:
        tokens = ids.shape[1] if isinstance(ids, np.ndarray | torch.Tensor) else _first(ids).shape[:-1].numel()
        if not tokens:
            return None
        self._audits += 1
        rows = few_rows(tokens, self._audits)  # A broken kernel spoils most tokens.
        if isinstance(ids, np.ndarray):
            return ids[:, rows]
        picked = self._rows_of(ids, rows)
        return self._arena.copy(picked if valid is None else picked.where(valid[rows, None], -1), urgent=True)

    def feeds_table(self, tokens: int, rows: int) -> bool:
        """Whether the token table is to get `rows` of this step's `tokens`."""
        now = time.monotonic()
        self._credit += tokens * _TABLE_SHARE / rows
        if self._credit < 1.0 and now < self._due:
            return False
        self._credit = min(max(self._credit - 1.0, 0.0), 1.0)
        self._due = now + _TABLE_SECONDS + _TABLE_SECONDS_A_TOKEN * rows
        return True

    def first_routes(self, ids: Layers | Array, rows: range) -> Array | None:
        """Of the layers that the token table follows. None unless they have all of these rows."""
        own = slice(rows.start, rows.stop, rows.step)
        if isinstance(ids, np.ndarray):
            return ids[: agreement.LAYERS, own] if rows[-1] < ids.shape[1] else None
        picked = self._rows_of(ids[: agreement.LAYERS], own)
        return self._arena.copy(picked) if picked.shape[1] == len(rows) else None

    def positions(self, positions: Positions, valid: torch.Tensor | None) -> PositionsExcerpt | None:
        values = positions.values.to(self._device, non_blocking=self._device.type == "cuda")
        if not len(values) or (valid is not None and len(valid) != len(values)):
            return None
        self._windows += 1
        first = self._windows % -(-len(values) // _POSITIONS) * _POSITIONS
        rows = slice(first, first + _POSITIONS)
        copied = self._arena.copy(values[rows] if valid is None else values[rows].where(valid[rows], -1))
        starts = positions.starts
        own = self._arena.copy(starts) if isinstance(starts, torch.Tensor) else np.asarray(starts)
        return None if copied is None or own is None else PositionsExcerpt(copied, first, own, positions.packed)

    def _rows_of(self, ids: Layers, rows: slice) -> torch.Tensor:
        """[L, R, k]. A layer that was not seen, or whose tokens take another number of experts, has only -1."""
        if isinstance(ids, torch.Tensor):
            return ids[:, rows]
        first, device = _first(ids), self._device
        if first.shape[1:] == (self._top_k,) and first.device == device:
            with suppress(TypeError, RuntimeError):  # Layers seldom differ, and catching it is cheaper than checking.
                return torch.stack([own[rows] for own in ids])  # type: ignore[index]
        tokens = first.shape[:-1].numel()
        unseen = first.new_full((len(range(tokens)[rows]), self._top_k), -1, device=device)
        layers = (None if own is None else own.flatten(0, -2) for own in ids)
        fitting = (own[rows] if own is not None and own.shape == (tokens, self._top_k) else unseen for own in layers)
        return torch.stack([own.to(device, non_blocking=device.type == "cuda") for own in fitting])


def _first(ids: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """Of the layers that were seen; without any, ids of no token."""
    return next((own for own in ids if own is not None), _NO_IDS)
