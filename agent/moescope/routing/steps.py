"""Step records: what live hooks, replayed traces and engine dumps all become."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

PHASES = ("prefill", "decode", "mixed")
PREFILL, DECODE, MIXED = range(len(PHASES))


@dataclass(frozen=True)
class Steps:
    """S step records of L layers with E experts, oldest first. A field that the source does not know is None.

    A record is one forward pass. Where there was no room for detail, it is the sum of several `passes`.
    """

    counts: Array  # [S, L, E] routes, as the router chose them, before any drop
    tokens: Array  # [S, L] tokens that the hook saw
    phase: Array  # [S] index into PHASES
    passes: Array  # [S] forward passes summed in the record; 0 where that is unknown, as in a load file
    seconds: Array | None = None  # [S] step time, NaN where it was not measured
    scheduled: Array | None = None  # [S] tokens that the engine scheduled for this rank
    distinct: Array | None = None  # [S] input tokens that were the first of their kind; see routing.variety
    inputs: Array | None = None  # [S] tokens whose input was known; None beside `distinct` means all of them
    entropy: Array | None = None  # [S, L] weighted sum of the sampled tokens' router entropy
    entropy_weight: Array | None = None  # [S, L] sum of those weights: the tokens that the sample stands for
    sampled: Array | None = None  # [S, L] tokens whose logits were examined
    nonfinite: Array | None = None  # [S, L] examined tokens with NaN or infinite logits
    audited: Array | None = None  # [S, L] tokens whose chosen experts were examined; see routing.audit
    invalid: Array | None = None  # [S, L] those whose experts repeat, do not exist or lie in too many groups
    positions_audited: Array | None = None  # [S] tokens whose position was compared with the one before it
    positions_invalid: Array | None = None  # [S] those whose position does not follow from that one
    compared: Array | None = None  # [S, L] routes of tokens that the token table knew; see routing.agreement
    kept: Array | None = None  # [S, L] those that went to one of the token's usual experts
    dropped: Array | None = None  # [S, L] routes that the engine really dropped
    cache_lookups: Array | None = None  # [S, L] routes served through an expert cache
    cache_misses: Array | None = None  # [S, L] those whose expert was not resident
    cache_bytes: Array | None = None  # [S, L] bytes of experts loaded
    cache_stall: Array | None = None  # [S, L] seconds spent loading them

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, records: slice | Array) -> Steps:
        return Steps(**{name: values[records] for name, values in self.arrays().items()})

    def arrays(self) -> dict[str, Array]:
        """The known fields, by name."""
        return {name: values for name, values in vars(self).items() if values is not None}

    def thinned(self, records: int) -> Steps:
        """At most `records` (2 or more) records with the same sums: evenly spaced ones whole, those between merged."""
        if len(self) <= records:
            return self
        kept = np.linspace(0, len(self), records // 2, endpoint=False).astype(np.int64)
        starts = np.union1d(kept, kept + 1)
        merged = {
            name: np.add.reduceat(values, starts, dtype=np.promote_types(values.dtype, np.int32))
            for name, values in self.arrays().items()
        }
        phase = np.minimum.reduceat(self.phase, starts)
        merged["phase"] = np.where(phase == np.maximum.reduceat(self.phase, starts), phase, MIXED)
        return Steps(**merged)

    def blocks(self, tokens: int) -> list[Steps]:
        """The records in order, cut wherever another `tokens` tokens have gone by."""
        sizes = self.tokens.max(axis=1).astype(np.int64)
        cuts = [0, *(np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // tokens)) + 1).tolist()]
        return [self[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(self)], strict=True)]
