"""Traces: an `.npz` with each token's experts, in order."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from moescope.errors import MoescopeError, within
from moescope.formats.arrays import Stored
from moescope.formats.recording import MAX_TOKENS, SMALL_BYTES, STEP_TOKENS, blaming, check_version, model_from, writing
from moescope.formats.trace_audit import TraceAudit
from moescope.routing.model import MAX_LAYERS, MAX_TOP_K, Model
from moescope.routing.steps import MIXED, Array, Steps
from moescope.routing.tally import Tally

VERSION = 1  # A new optional array needs no new version, since readers skip the arrays that they do not know.
NO_LOSS = -1  # Not NaN, which is what a broken model gives.
CHUNK_IDS = 1 << 18  # counted at once: few enough to stay in the CPU's cache
_BATCH_CELLS = 1 << 20  # counts in a batch of steps
_EARLIER_TOKENS = 8192  # Enough to know the common tokens.
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Routes:
    """What the routers did with T consecutive tokens."""

    ids: Array  # [T, L, k], -1 for no route
    entropy: Array | None = None  # [T, L] in nats; NaN where the logits were not finite
    first: Array | None = None  # [T] see routing.variety
    next_token_loss: Array | None = None  # [T] in nats, or NO_LOSS; read back with `Trace.losses`
    prompt_digest: bytes | None = None  # of the token ids of the prompt that these tokens begin with


@dataclass(frozen=True)
class Trace:
    """Routing token by token, read from its file when it is used. The fields that `Load` has mean the same here."""

    model: Model
    ids: Stored
    depth: int
    entropy: Stored | None = None
    first: Stored | None = None
    columns: tuple[int, ...] | None = None  # of `ids`, one for each of the model's layers; None for all, in order
    assumed: frozenset[str] = frozenset()
    stepwise: bool = True
    loss: Stored | None = None
    input_digest: bytes | None = None  # equal for traces of the same prompts, split into the same tokens
    notes: tuple[str, ...] = ()  # on what the reader left out
    earlier: Trace | None = None  # of the same model; `steps` tells whether its tokens have kept their experts

    @property
    def tokens(self) -> int:
        return self.ids.shape[0]

    def tally(self) -> Tally:
        return sum(map(Tally.of, self.steps()), Tally.zeros(len(self.model.layers), self.model.experts))

    def steps(self, step_tokens: int = STEP_TOKENS) -> Iterator[Steps]:
        """Batches of step records, in order and of bounded size."""
        if step_tokens < 1:
            raise MoescopeError("a step needs at least one token")
        step, layers = min(step_tokens, self.tokens), len(self.model.layers)
        # A power of two of steps, so that batches end where a reader's blocks of tokens do.
        batch = step << max((_BATCH_CELLS // (layers * self.model.experts)).bit_length() - 1, 0)
        counter = _Counter(self.model, step)
        if self.earlier:
            with self.earlier.routes() as routes:
                counter.audit.add(routes(min(self.earlier.tokens, _EARLIER_TOKENS)).ids)
            counter.audit.sums(_EARLIER_TOKENS)
        with self.routes() as routes:
            for start in range(0, self.tokens, batch):
                yield counter.steps(routes, min(batch, self.tokens - start))

    @contextmanager
    def routes(self) -> Iterator[Callable[[int], Routes]]:
        """Opens the file, and yields a function that reads the next `count` tokens."""

        def following(count: int) -> Routes:
            ids, entropy, first = (read(count) if read else None for read in readers)
            assert ids is not None
            if self.columns is None:
                return Routes(ids, entropy, first)
            return Routes(ids[:, self.columns], None if entropy is None else entropy[:, self.columns], first)

        with blaming(self.ids.path), ExitStack() as stack:
            readers = [part and stack.enter_context(part.rows()) for part in (self.ids, self.entropy, self.first)]
            yield following

    def losses(self, chunk: int = CHUNK_IDS) -> Iterator[Array]:
        """The losses of the tokens that have one, in order. Each array but the last holds `chunk` of them."""
        if self.loss is None:
            return
        held = np.empty(0)
        with blaming(self.loss.path), self.loss.rows() as read:
            for start in range(0, self.tokens, chunk):
                values = read(min(chunk, self.tokens - start))
                held = np.concatenate([held, values[values != NO_LOSS]])
                if (held < 0).any():
                    raise MoescopeError(f"next_token_loss must not be negative (but for {NO_LOSS}, for no loss)")
                if len(held) >= chunk:
                    yield held[:chunk]
                    held = held[chunk:]
        if len(held):
            yield held


class _Counter:
    """Turns tokens into records of `step` tokens each, by chunks: several small steps, or part of a large one."""

    def __init__(self, model: Model, step: int) -> None:
        layers, self._experts, self._step = len(model.layers), model.experts, step
        self._one = np.min_scalar_type(step * model.top_k).type(1)
        fitting = max(CHUNK_IDS // (layers * max(model.top_k, model.experts // step)), 1)
        self._chunk = fitting // step * step or fitting
        rows = (np.arange(self._chunk)[:, None] // step * layers + np.arange(layers)) * model.experts
        narrow = np.min_scalar_type(rows.max() + model.experts)
        self._bases = np.repeat(rows[:, :, None], model.top_k, axis=2).astype(narrow)
        self._bins = np.empty(self._bases.shape, np.intp)
        self.audit = TraceAudit(model)

    def steps(self, routes: Callable[[int], Routes], tokens: int) -> Steps:
        records = -(-tokens // self._step)
        sums = {"counts": np.zeros((records, self._bases.shape[1], self._experts), self._one.dtype)}
        done = 0
        while done < tokens:
            record, into = divmod(done, self._step)
            chunk = routes(min(self._chunk, tokens - done, self._step - into if into else tokens))
            routed = self._count(chunk.ids, sums["counts"][record:])
            starts = np.arange(0, len(chunk.ids), self._step)
            self.audit.add(chunk.ids)
            for name, values in _per_step(chunk, routed, starts).items():
                if name not in sums:
                    sums[name] = np.zeros((records, *values.shape[1:]), values.dtype)
                sums[name][record : record + len(starts)] += values
            done += len(chunk.ids)
        sums |= self.audit.sums(self._step)
        return Steps(phase=np.full(records, MIXED, np.uint8), passes=np.ones(records, np.int32), **sums)

    def _count(self, ids: Array, counts: Array) -> Array | None:
        """Adds ids [T, L, k] to counts [S, L, E]. Returns which tokens [T, L] have a route, or None if all do."""
        low, high = int(ids.min()), int(ids.max())
        if low < -1 or high >= self._experts:
            wrong = low if low < -1 else high
            raise MoescopeError(f"expert id {wrong} is outside 0 to {self._experts - 1} (or -1, for no route)")
        bases, bins = self._bases[: len(ids)], self._bins[: len(ids)]
        bins[...] = np.add(ids, bases, dtype=bases.dtype, casting="unsafe")
        valid = ids >= 0 if low < 0 else None
        # Into narrow counts, this takes about half the time of bincount.
        np.add.at(counts.reshape(-1), bins.reshape(-1) if valid is None else bins[valid], self._one)
        return None if valid is None else np.einsum("tlk->tl", valid)


def _per_step(routes: Routes, routed: Array | None, starts: Array) -> dict[str, Array]:
    """The fields of `Steps` beside the counts, for steps that begin at the tokens `starts`."""
    tokens, layers, _ = routes.ids.shape
    if routed is None:
        seen = np.diff(starts, append=tokens)[:, None].repeat(layers, axis=1)
    else:
        seen = np.add.reduceat(routed, starts, dtype=np.int64)
    sums = {"tokens": seen}
    if routes.entropy is not None:
        entropy = routes.entropy.astype(np.float32)
        finite = np.isfinite(entropy) & (True if routed is None else routed)
        weight = np.add.reduceat(finite, starts, dtype=np.int64)
        sums["entropy"] = np.add.reduceat(np.where(finite, entropy, 0), starts, dtype=np.float64)
        sums.update(entropy_weight=weight.astype(np.float64), sampled=seen, nonfinite=seen - weight)
    if routes.first is not None:
        sums["distinct"] = np.add.reduceat(routes.first, starts, dtype=np.int64)
    return sums


def check_ids(ids: Stored) -> None:
    if len(ids.shape) != 3 or ids.dtype.kind not in "iu":
        raise MoescopeError(f"ids must be integers of shape [tokens, layers, k], not {ids.dtype} of shape {ids.shape}")
    within("tokens", ids.shape[0], MAX_TOKENS)
    within("layers", ids.shape[1], MAX_LAYERS)
    within("experts a token", ids.shape[2], MAX_TOP_K)
    ids.check_whole()


def read(path: Path) -> Trace:
    with zipfile.ZipFile(path) as archive:
        names = {name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")}
    if "version" in names:
        check_version(_integers(path, "version", 1)[0], VERSION)
    if missing := [name for name in ("ids", "num_experts") if name not in names]:
        raise MoescopeError(f"a trace needs the array {missing[0]!r}; this archive has {sorted(names)!s:.100}")
    ids = Stored.at(path, "ids")
    check_ids(ids)
    tokens, layers, top_k = ids.shape
    numbers = _integers(path, "layer_ids", layers) if "layer_ids" in names else list(range(layers))
    shape: dict[str, Any] = {
        "layers": tuple(sorted(numbers)),
        "experts": _integers(path, "num_experts", 1)[0],
        "top_k": top_k,
    }
    model = replace(_model(path), **shape) if "model" in names else Model(path.stem, **shape)
    return Trace(
        model,
        ids,
        model.layers[-1] + 1,
        _per_token(path, "entropy", (tokens, layers), "f") if "entropy" in names else None,
        _per_token(path, "first", (tokens,), "b") if "first" in names else None,
        None if numbers == sorted(numbers) else tuple(np.argsort(numbers).tolist()),
        loss=_per_token(path, "next_token_loss", (tokens,), "f") if "next_token_loss" in names else None,
        input_digest=_input_digest(path) if "input_digest" in names else None,
    )


def _input_digest(path: Path) -> bytes:
    digest = Stored.at(path, "input_digest").whole(SMALL_BYTES).tobytes()
    if len(digest) != _DIGEST_BYTES:
        raise MoescopeError(f"input_digest must be {_DIGEST_BYTES} bytes, or be left out")
    return digest


def _integers(path: Path, member: str, count: int) -> list[int]:
    values = Stored.at(path, member).whole(SMALL_BYTES)
    whole = values.dtype.kind in "iuf" and (np.isfinite(values) & (values == values.round())).all()
    if values.size != count or not whole:
        raise MoescopeError(f"{member} must be {count} whole number{'s, one for each layer' * (count > 1)}")
    return [int(value) for value in values.ravel()]


def _model(path: Path) -> Model:
    text = Stored.at(path, "model").whole(SMALL_BYTES).tobytes()
    try:
        facts = json.loads(text)
    except (ValueError, RecursionError):
        raise MoescopeError("the array 'model' must be the JSON of `moescope record`, or be left out") from None
    return model_from(facts)


def _per_token(path: Path, member: str, shape: tuple[int, ...], kind: str) -> Stored:
    stored = Stored.at(path, member)
    if stored.shape != shape or stored.dtype.kind != kind:
        raise MoescopeError(f"{member} must be {'floats' if kind == 'f' else 'booleans'} of shape {shape}")
    stored.check_whole()
    return stored


def write_trace(path: Path, model: Model, pieces: Iterable[Routes]) -> int:
    """Writes the pieces as they come, so that memory stays flat, and returns the number of tokens."""
    dtypes = {
        "ids": np.min_scalar_type(-model.experts),
        "entropy": np.dtype(np.float16),
        "first": np.dtype(bool),
        "next_token_loss": np.dtype(np.float32),
    }
    rows = {"ids": (len(model.layers), model.top_k), "entropy": (len(model.layers),)}
    small = {
        "version": VERSION,
        "num_experts": model.experts,
        "layer_ids": model.layers,
        "model": json.dumps(asdict(model)).encode(),
    }
    # One digest for all prompts: with one for each, a short prompt could be guessed on its own.
    tokens, inputs = 0, hashlib.sha256()
    with writing(path) as file, ExitStack() as stack:
        # An array's header holds its length, which is not known until the end.
        spools = {name: stack.enter_context(tempfile.TemporaryFile()) for name in dtypes}
        for piece in pieces:
            tokens += len(piece.ids)
            for name, spool in spools.items():
                if (values := getattr(piece, name)) is not None:
                    spool.write(values.astype(dtypes[name]).tobytes())
            if piece.prompt_digest:
                inputs.update(piece.prompt_digest)
                small["input_digest"] = np.frombuffer(inputs.digest(), np.uint8)
        archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
        for name, value in small.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, np.array(value))
        for name, spool in spools.items():
            if spool.tell():
                header = {"descr": dtypes[name].str, "fortran_order": False, "shape": (tokens, *rows.get(name, ()))}
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, header)
                    spool.seek(0)
                    shutil.copyfileobj(spool, member)
    return tokens
