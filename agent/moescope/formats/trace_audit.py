"""What the hook works out from single tokens, for a trace: invalid routes, and whether tokens keep their experts."""

from __future__ import annotations

import math

import numpy as np

from moescope.routing.agreement import LAYERS, TokenTable
from moescope.routing.audit import invalid_routes
from moescope.routing.model import Model
from moescope.routing.steps import Array

AUDITED_EVERY = 8  # tokens; sorting every token's experts would take longer than all the counting
DENSE_TOKENS = 1 << 17  # After so many tokens, the audit thins out by this factor again and the table takes samples.
_KEY_NATS = 12  # With fewer possible choices than e to this power, many different tokens share the first router's.
_SLICE_TOKENS = 256  # The table knows a token only from the next call on.


class TraceAudit:
    """A trace holds no token ids. The first router's choice stands in for one, since no expert has come before it."""

    def __init__(self, model: Model) -> None:
        telling = len(model.layers) > 1 and math.log(math.comb(model.experts, model.top_k)) > _KEY_NATS
        self._experts, self._done = model.experts, 0
        self._table = TokenTable(min(len(model.layers), LAYERS), model.top_k) if telling else None
        self._hashes = np.random.default_rng(0).integers(1 << 48, size=model.experts + 1)

    def sums(self, ids: Array, starts: Array) -> dict[str, Array]:
        """Fields of `Steps` for the next tokens' ids [T, L, k], in steps that begin at the tokens `starts`."""
        thinning = 1 if self._done < DENSE_TOKENS else AUDITED_EVERY
        rows = np.arange(-self._done % (AUDITED_EVERY * thinning), len(ids), AUDITED_EVERY * thinning)
        self._done += len(ids)
        audited = ids[rows]
        found = {"audited": (rows, audited[:, :, 0] >= 0), "invalid": (rows, invalid_routes(audited, self._experts))}
        if self._table is not None:
            rows = np.arange(0, len(ids), thinning)
            first = ids[::thinning, :LAYERS].astype(np.int16)
            keys = self._hashes[first[:, 0]].sum(axis=1)
            cuts = range(0, len(rows), _SLICE_TOKENS * thinning)
            parts = [self._table.compare(keys[at : at + cuts.step], first[at : at + cuts.step]) for at in cuts]
            compared, kept = np.concatenate(parts, axis=1)
            found |= {"compared": (rows, compared), "kept": (rows, kept)}
        return {name: _by_step(rows, values, starts, ids.shape[1]) for name, (rows, values) in found.items()}


def _by_step(rows: Array, values: Array, starts: Array, layers: int) -> Array:
    """Sums the `values` [R, L or fewer] of those rows. -> [S, L]"""
    running = np.zeros((len(rows) + 1, layers), np.float32)
    np.cumsum(values, axis=0, out=running[1:, : values.shape[1]])
    return np.asarray(np.diff(running[np.append(np.searchsorted(rows, starts), len(rows))], axis=0))
