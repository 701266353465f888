"""A bare `.npy`: the routed experts that vLLM or SGLang returns, or a layer x expert matrix of counts.

The engines fill a buffer of zeros, so zeros stay wherever nothing was recorded: in dense layers, for tokens whose
routes were not kept, and everywhere under a kernel that does not give its choices.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from moescope.errors import MoescopeError
from moescope.formats import load
from moescope.formats.arrays import Stored
from moescope.formats.recording import Hints
from moescope.formats.trace import CHUNK_IDS, Trace, check_ids
from moescope.routing.model import Model
from moescope.routing.steps import Array

# With k = 1 a zero is also a route. A token with nothing else counts as unrecorded only where it had this many choices.
_NO_CHANCE = 1 << 32


@dataclass(frozen=True)
class _Recorded(Stored):
    """The ids of `source` without the tokens that are all zero, and with -1 in the other rows that are."""

    source: Stored

    @classmethod
    def of(cls, source: Stored, tokens: int) -> _Recorded:
        return cls(**vars(replace(source, shape=(tokens, *source.shape[1:]))), source=source)

    @contextmanager
    def rows(self) -> Iterator[Callable[[int], Array]]:
        chunks = (ids[ids.any(axis=(1, 2))] for ids in _chunks(self.source))
        waiting = np.empty((0, *self.shape[1:]), np.int64)

        def following(count: int) -> Array:
            nonlocal waiting
            while len(waiting) < count:
                waiting = np.concatenate([waiting, next(chunks)], dtype=np.int64, casting="unsafe")
            ids, waiting = waiting[:count], waiting[count:]
            return ids if self.shape[2] == 1 else np.where(ids.any(axis=2, keepdims=True), ids, -1)

        try:
            yield following
        finally:
            chunks.close()


def read(path: Path, hints: Hints) -> load.Load | Trace:
    array = Stored.at(path)
    if len(array.shape) == 2:
        load.check_shape(array.shape)
        return load.of_counts(array.whole(), hints)
    check_ids(array)
    tokens, layers, top_k = array.shape
    highest, recorded, filled = 0, 0, np.zeros(layers, np.int64)  # the largest id; tokens, and each layer's, with any
    for ids in _chunks(array):
        has_ids = np.asarray(ids.any(axis=2))
        highest, recorded = max(highest, int(ids.max())), recorded + int(has_ids.any(axis=1).sum())
        filled += has_ids.sum(axis=0)
    routed = tuple(np.flatnonzero(filled).tolist())
    if not routed:
        raise MoescopeError(
            "every id is 0, so the engine's MoE kernel recorded nothing; serve with another kernel, or use the hook"
        )
    model = Model(hints.name, routed, hints.experts or max(highest + 1, top_k), top_k)
    notes = []
    if recorded < tokens and (top_k > 1 or model.experts ** len(routed) >= _NO_CHANCE):
        notes.append(f"The engine left {tokens - recorded:,} of {tokens:,} tokens at zero, and they are skipped.")
    if top_k > 1 and (gaps := recorded * len(routed) - int(filled.sum())):
        notes.append(f"The engine left {gaps:,} rows of single layers at zero, and they count as no route.")
    return Trace(
        model,
        _Recorded.of(array, recorded) if notes else array,
        layers,
        columns=routed if len(routed) < layers else None,
        assumed=frozenset(() if hints.experts else ("experts",)),
        notes=tuple(notes),
    )


def _chunks(array: Stored) -> Iterator[Array]:
    tokens, layers, top_k = array.shape
    chunk = max(CHUNK_IDS // (layers * top_k), 1)
    with array.rows() as read_rows:
        for start in range(0, tokens, chunk):
            yield read_rows(min(chunk, tokens - start))
