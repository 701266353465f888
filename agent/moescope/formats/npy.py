"""A bare `.npy`: the routed experts that vLLM returns, or a layer x expert matrix of counts."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from moescope.errors import MoescopeError
from moescope.formats import load
from moescope.formats.arrays import Stored
from moescope.formats.recording import Hints
from moescope.formats.trace import CHUNK_IDS, Trace, check_ids
from moescope.routing.model import Model


def read(path: Path, hints: Hints) -> load.Load | Trace:
    array = Stored.at(path)
    if len(array.shape) == 2:
        load.check_shape(array.shape)
        return load.of_counts(array.whole(), hints)
    check_ids(array)
    tokens, layers, top_k = array.shape
    chunk = max(CHUNK_IDS // (layers * top_k), 1)
    highest = np.full(layers, np.iinfo(array.dtype).min, array.dtype)
    with array.rows() as read_rows:
        for start in range(0, tokens, chunk):
            highest = np.maximum(highest, read_rows(min(chunk, tokens - start)).max(axis=0).max(axis=1))
    # vLLM keeps a row for every layer, and leaves those of dense layers at zero.
    routed = tuple(np.flatnonzero(highest).tolist())
    if not routed:
        raise MoescopeError("no layer has a routed expert; start vLLM with --enable-return-routed-experts")
    model = Model(hints.name, routed, hints.experts or max(int(highest.max()) + 1, top_k), top_k)
    assumed = frozenset(() if hints.experts else ("experts",))
    return Trace(model, array, layers, columns=routed if len(routed) < layers else None, assumed=assumed)
