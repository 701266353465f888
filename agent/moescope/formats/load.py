"""Load files: SGLang's JSON with routes per expert, and beside it whatever else the agent knew."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from moescope.errors import MoescopeError, within
from moescope.formats.bounded_json import Schema, read_json
from moescope.formats.recording import STEP_TOKENS, Hints, check_version, model_from, writing
from moescope.routing.model import MAX_EXPERTS, MAX_LAYERS, Model
from moescope.routing.steps import MIXED, Array, Steps
from moescope.routing.tally import FIELDS, Tally

VERSION = 1
MAX_COUNT = 10**15  # float64 is exact up to here, and a layer's sum fits int64
MAX_PASSES = 100_000
_USUAL_TOP_K = 8
AXES = (("experts", MAX_EXPERTS), ("layers", MAX_LAYERS), ("passes", MAX_PASSES))
_SCHEMA: Schema = {
    "logical_count": AXES,
    "moescope": {"version": (), "model": (), "sums": dict.fromkeys(FIELDS, AXES[:2])},
}

# Fields of a step record, by the field of a tally that says whether they are known.
_KNOWN_BY = {
    "entropy_weight": ("entropy", "entropy_weight"),
    "sampled": ("sampled", "nonfinite"),
    "droppable": ("dropped",),
    "cache_lookups": ("cache_lookups", "cache_misses", "cache_bytes", "cache_stall"),
}


@dataclass(frozen=True)
class Load:
    """Routing as sums only. `steps` gives them as one record with `passes` of 0."""

    model: Model
    sums: Tally
    depth: int  # the model's layers, dense ones included, as far as the file shows them
    assumed: frozenset[str] = frozenset()  # which of "experts" and "top_k" were worked out, not stated
    stepwise: bool = False  # whether the tokens are kept in order
    notes: tuple[str, ...] = ()  # what the user should know about how the file was read
    passes: Array | None = None  # [S, L, E] the counts of each pass that had any, if the file keeps several

    @property
    def tokens(self) -> int:
        return int(self.sums.tokens.max())

    def tally(self) -> Tally:
        return self.sums

    def steps(self, step_tokens: int = STEP_TOKENS) -> Iterator[Steps]:
        sums = vars(self.sums)
        record = {name: sums[name] for by, names in _KNOWN_BY.items() if sums[by].any() for name in names}
        record.update(counts=self.sums.counts, tokens=self.sums.tokens.astype(np.int64))
        for name, by in (("scheduled", "scheduled"), ("distinct", "inputs")):
            if sums[by].any():
                record[name] = sums[name].max().astype(np.int64)
        batch = {name: values[None] for name, values in record.items()}
        yield Steps(phase=np.array([MIXED], np.uint8), passes=np.zeros(1, np.int32), **batch)


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3):
        raise MoescopeError(f"counts must have the shape [layers, experts] or [passes, layers, experts], not {shape}")
    for size, (what, limit) in zip(reversed(shape), AXES, strict=False):
        within(what, size, limit)


def whole_counts(values: Array) -> Array:
    """Checks counts from any format. [L, E] or [passes, L, E] -> int64 [L, E]"""
    check_shape(values.shape)
    if values.dtype.kind not in "iuf":
        raise MoescopeError("every count must be a number: no text, null, true or false")
    total = np.zeros(values.shape[-2:])
    for stored in values.reshape(-1, *total.shape):
        counts = stored.astype(np.float64)
        good = (counts >= 0) & (counts == counts.round()) & (total + counts <= MAX_COUNT)
        if not good.all():
            layer, expert = np.argwhere(~good)[0]
            raise MoescopeError(
                f"layer {layer}, expert {expert}: the count {stored[layer, expert]} is not a whole number "
                f"from 0 to {MAX_COUNT:.0e}"
            )
        total += counts
    return total.astype(np.int64)


def of_counts(values: Array, hints: Hints, assumed: frozenset[str] = frozenset()) -> Load:
    """Bare counts, with a row for each of the model's layers. All-zero rows are dense layers."""
    counts = whole_counts(values)
    layers = np.flatnonzero(counts.any(axis=1))
    if not len(layers):
        raise MoescopeError("every count is 0; record while the model has traffic")
    counts = counts[layers]
    routes, experts = counts.sum(axis=1), counts.shape[1]
    # A token takes an expert at most once, which bounds k. Models in use send it to at most a quarter of their experts.
    top_k = hints.top_k or max(min(_USUAL_TOP_K, experts // 4, int((routes // counts.max(axis=1)).min())), 1)
    model = Model(hints.name, tuple(layers.tolist()), experts, top_k)
    sums = replace(Tally.zeros(len(layers), experts), counts=counts, tokens=np.ceil(routes / top_k))
    busy = np.flatnonzero(values.any(axis=(1, 2))) if values.ndim == 3 else ()
    passes = values[np.ix_(busy, layers)] if len(busy) > 1 else None
    return Load(model, sums, values.shape[-2], assumed if hints.top_k else assumed | {"top_k"}, passes=passes)


def read(path: Path, hints: Hints) -> Load:
    return read_load_document(read_json(path, _SCHEMA), hints)


def read_load_document(document: Any, hints: Hints | None = None) -> Load:
    """The inverse of `load_document`. It also takes SGLang's own documents, and a bare list of rows."""
    if isinstance(document, list):
        document = {"logical_count": document}
    if not isinstance(document, dict) or "logical_count" not in document:
        raise MoescopeError('a load file is {"logical_count": [layers][experts]}, but this one has no such key')
    values = _array(document["logical_count"], "logical_count")
    if (extra := document.get("moescope")) is None:
        return of_counts(values, hints or Hints("unknown"))
    if not isinstance(extra, dict) or not isinstance(extra.get("sums"), dict):
        raise MoescopeError('its "moescope" key is damaged; remove it to read the counts alone')
    check_version(extra.get("version"), VERSION)
    model, counts = model_from(extra.get("model")), whole_counts(values)
    if counts.shape[1] != model.experts or len(counts) <= model.layers[-1]:
        raise MoescopeError('logical_count does not have the shape of the model under "moescope"')
    sums = vars(Tally.zeros(len(model.layers), model.experts))
    for name in sums.keys() & extra["sums"].keys():
        stored = _array(extra["sums"][name], name)
        shape = (len(model.layers), *stored.shape[-1:]) if name == "device_routes" else sums[name].shape
        if stored.shape != shape or stored.dtype.kind not in "iuf" or not (np.isfinite(stored) & (stored >= 0)).all():
            raise MoescopeError(f"{name} must be numbers from 0 up, of shape {shape}")
        sums[name] = stored.astype(np.float64)
    return Load(model, Tally(**sums | {"counts": counts[list(model.layers)]}), len(counts))


def _array(rows: Any, name: str) -> Array:
    # Without `object`, one long string among the numbers would make every cell that long.
    cells = np.array(rows, dtype=object)
    kinds = set(map(type, cells.ravel()))
    if list in kinds:
        raise MoescopeError(f"{name} is ragged: its rows differ in length")
    if not kinds <= {int, float}:
        wrong = next(cell for cell in cells.ravel() if type(cell) not in (int, float))
        raise MoescopeError(f"{name} must hold only numbers, but it holds {json.dumps(wrong):.40}")
    try:
        return cells.astype(np.float64 if float in kinds else np.int64)
    except OverflowError:
        raise MoescopeError(f"{name} holds a number beyond the limit of {MAX_COUNT:.0e}") from None


def load_document(model: Model, tally: Tally) -> dict[str, Any]:
    """A load file's content. SGLang's `--init-expert-location` reads the counts and ignores the other key."""
    counts = np.zeros((model.layers[-1] + 1, model.experts), np.int64)
    counts[list(model.layers)] = tally.counts.round()
    # A window is a difference of running sums, which rounding can leave just below zero.
    sums = {name: values.clip(0).tolist() for name, values in vars(tally).items() if name != "counts" and values.any()}
    return {"logical_count": counts.tolist(), "moescope": {"version": VERSION, "model": asdict(model), "sums": sums}}


def write_load(path: Path, model: Model, tally: Tally) -> None:
    with writing(path) as file:
        file.write(json.dumps(load_document(model, tally), separators=(",", ":")).encode() + b"\n")
