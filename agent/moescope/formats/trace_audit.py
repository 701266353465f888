"""What the hook works out from single tokens, for a trace: invalid routes, and whether tokens keep their experts."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from moescope.routing.agreement import LAYERS, TokenTable
from moescope.routing.audit import invalid_routes
from moescope.routing.model import Model
from moescope.routing.steps import Array

AUDITED_EVERY = 8  # tokens; sorting every token's experts would take longer than all the counting
DENSE_TOKENS = 1 << 16  # After so many tokens, the audit and the table take one in _THINNING of what they took.
_THINNING = 16
_KEY_NATS = 12  # With fewer possible choices than e to this power, many different tokens share the first router's.
_FIRST_CALL = 256  # tokens. The table knows a token only from its next call on, so its first calls are short.


class TraceAudit:
    """A trace holds no token ids. The first router's choice stands in for one, since no expert has come before it."""

    def __init__(self, model: Model) -> None:
        telling = len(model.layers) > 1 and math.log(math.comb(model.experts, model.top_k)) > _KEY_NATS
        self._model = model
        self._table = TokenTable(min(len(model.layers), LAYERS), model.top_k) if telling else None
        self._hashes = np.random.default_rng(0).integers(1 << 48, size=model.experts + 1)
        self._tokens = self._summed = self._compared = 0
        self._audited: list[tuple[Array, Array]] = []  # positions since the last sums, and the ids there
        self._followed: list[tuple[Array, Array]] = []

    def add(self, ids: Array) -> None:
        """Keeps a sample of the next tokens' ids [T, L, k]."""
        thinning = 1 if self._tokens < DENSE_TOKENS else _THINNING
        for kept, every, layers in (
            (self._audited, AUDITED_EVERY * thinning, None),
            (self._followed, thinning, LAYERS),
        ):
            rows = np.arange(-self._tokens % every, len(ids), every)
            kept.append((rows + self._tokens - self._summed, ids[rows, :layers].astype(np.int16)))
        self._tokens += len(ids)

    def sums(self, step: int) -> dict[str, Array]:
        """Fields of `Steps` for the tokens since the last call, in steps of so many."""
        edges = np.arange(0, self._tokens - self._summed + step, step)
        rows, ids = map(np.concatenate, zip(*self._audited, strict=True))
        found = {"audited": (rows, ids[:, :, 0] >= 0), "invalid": (rows, invalid_routes(ids, self._model.experts))}
        rows, ids = map(np.concatenate, zip(*self._followed, strict=True))
        if self._table is not None and len(rows):
            compared, kept = np.concatenate(list(self._agreement(self._table, ids)), axis=1)
            found |= {"compared": (rows, compared), "kept": (rows, kept)}
        self._audited, self._followed, self._summed = [], [], self._tokens
        return {name: self._by_step(rows, values, edges) for name, (rows, values) in found.items()}

    def _agreement(self, table: TokenTable, ids: Array) -> Iterator[tuple[Array, Array]]:
        while len(ids):
            part, ids = np.split(ids, [max(_FIRST_CALL, self._compared // 8)])
            self._compared += len(part)
            yield table.compare(self._hashes[part[:, 0]].sum(axis=1), part)

    def _by_step(self, rows: Array, values: Array, edges: Array) -> Array:
        """Sums the `values` [R, L or fewer] of those rows. -> [S, L]"""
        running = np.zeros((len(rows) + 1, len(self._model.layers)), np.float32)
        np.cumsum(values, axis=0, out=running[1:, : values.shape[1]])
        return np.asarray(np.diff(running[np.searchsorted(rows, edges)], axis=0))
