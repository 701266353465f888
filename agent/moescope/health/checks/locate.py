"""Finds the layer and the experts at which two checks begin to differ. The figures quoted are Granite's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from moescope.health.checks.blame import blamed_experts, blamed_rank
from moescope.routing.check import Check, Sketches
from moescope.routing.steps import Array

# A layer's level is the error that a tenth of its tokens exceed, so a fault in a few of them shows.
_QUANTILE = 0.9
_LEVEL_OVER_TYPICAL = 3  # a layer's level over its typical token's error, under rounding
# Repeats on an idle engine can be identical, while another batch would round otherwise. So noise is at least what one
# rounding grows into: three units in the last place, and no less than a sketch's own.
_LEAST_NOISE = {"bfloat16": 3 * 2.0**-7, "float16": 3 * 2.0**-10, "float32": 2.0**-10}
_MOST_NOISE = 0.2  # Repeats that differ by more show a fault that comes and goes, which must not hide others.
_JUMP = 2.5  # Under rounding, a level is at most 1.6 times the highest before it.
_UNTOUCHED = 50  # An output's error this far below its layer's level is none. Rounding changes every token's output.
_DEEP_SHARE = 1 / 8  # of the layers; quantised experts differ from the first ones on
# Rounding moves a share of the routes that is less than the level of the logits' error. Ties, which kernels break
# differently, move a few more in a hundred in bfloat16.
_REROUTED_OVER_LEVEL = 5
_LEAST_REROUTED = 0.02


@dataclass(frozen=True)
class Difference:
    levels: Array  # [L] NaN for a layer whose logits were not seen in both
    beyond_noise: bool
    row: int | None = None  # of the layer where it starts
    experts: tuple[int, ...] = ()
    deep: bool = False
    exact: bool = True  # If not, it may start in the next layer, before its router.
    rerouted: float = 0.0  # the share of that layer's routes that differ, if its logits agree too well to explain them


def token_errors(ours: Array, theirs: Array, seen: Array) -> Array:
    """Each token's distance, over the length of a typical token in `theirs`; NaN if not seen. [L, T, W] -> [L, T]"""
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    typical = _quantiles(np.where(seen, np.linalg.norm(theirs, axis=2), np.nan), 0.5)
    return np.where(seen, np.linalg.norm(ours - theirs, axis=2) / np.maximum(typical, 1e-9)[:, None], np.nan)


def noise_between(first: Sketches, second: Sketches) -> Array:
    """[L], from two runs of one model."""
    errors = token_errors(first.logits, second.logits, first.seen & second.seen)
    return np.asarray(np.nan_to_num(_quantiles(errors, _QUANTILE)).clip(max=_MOST_NOISE), np.float32)


def locate(check: Check, reference: Check) -> Difference:
    """Over the layers that both have, which are the first ones of the larger."""
    layers = min(len(check.model.layers), len(reference.model.layers))
    ours, theirs = check.sketches.first(layers), reference.sketches.first(layers)
    least = max(_LEAST_NOISE.get(each.precision, _LEAST_NOISE["bfloat16"]) for each in (check, reference))
    noise = np.maximum.accumulate(np.maximum(check.noise[:layers], reference.noise[:layers])).clip(min=least)
    seen = ours.seen & theirs.seen
    errors = token_errors(ours.logits, theirs.logits, seen)
    levels = _quantiles(errors, _QUANTILE)
    jumps = _jumps(levels, noise)

    beyond = np.flatnonzero(levels > _JUMP * noise).tolist()
    # A layer's experts show in the next layer's logits, and so does that layer's attention. Their own output, where it
    # is known, tells the two apart, and is all that shows of the last layer.
    after = closest = np.vstack([errors[1:], np.full_like(errors[:1], np.nan)])
    output_jumps, last_differs = None, False
    if ours.outputs is not None and theirs.outputs is not None:
        closest = output_errors = token_errors(ours.outputs, theirs.outputs, seen)
        low, high, highest = (_quantiles(output_errors, share) for share in (1 - _QUANTILE, _QUANTILE, 1))
        output_jumps = _jumps(high, noise)
        in_some_tokens = output_jumps & (low * _UNTOUCHED < high)
        after = np.where((in_some_tokens | (highest <= noise))[:, None], output_errors, after)
        last_differs = bool(in_some_tokens[-1] or (output_jumps[-1] and not beyond))
    starts = np.flatnonzero(jumps & ~np.append(False, jumps[:-1])).tolist() + [layers] * int(last_differs)
    deep = next((start for start in starts if start >= max(2, layers * _DEEP_SHARE)), None)

    def blamed(row: int) -> tuple[int, ...]:
        alike, typical = _same_routes(ours.ids[row], theirs.ids[row]), noise[row] / _LEVEL_OVER_TYPICAL
        before, now, ids = errors[max(row - 2, 0) : row + 1, alike], after[row, alike], ours.ids[row, alike]
        singly = blamed_experts(before.clip(min=typical), now.clip(min=typical), ids)
        if not singly and row + 1 not in starts:
            return ()
        return blamed_rank(closest[row, alike].clip(min=typical), ids, check.model.experts, singly)

    for row in range(layers if deep is None else deep):
        usual = np.fmax(levels[row], noise[row])
        rerouted = _rerouted(ours.ids[row, errors[row] <= usual], theirs.ids[row, errors[row] <= usual])
        if rerouted > max(_LEAST_REROUTED, _REROUTED_OVER_LEVEL * usual):
            return Difference(levels, True, row, rerouted=rerouted)
        # After a jump, the tokens differed before they reached these experts.
        if not jumps[row] and (experts := blamed(row)):
            return Difference(levels, True, row, experts, deep=row + 1 == deep)
    if not starts and not beyond:
        return Difference(levels, False)
    start = deep or min(starts + beyond)
    if start in (0, layers) or _router_changed(check, reference, start):
        return Difference(levels, True, min(start, layers - 1), deep=deep is not None)
    row = start - 1 if output_jumps is None or output_jumps[start - 1] else start
    return Difference(levels, True, row, deep=deep is not None, exact=output_jumps is not None)


def first_nonfinite(sketches: Sketches) -> Difference | None:
    """Where the first token that is not finite comes from."""
    bad = sketches.seen & ~np.isfinite(sketches.logits).all(axis=2)
    levels = np.full(len(bad), np.nan)
    if sketches.outputs is not None:
        bad_outputs = sketches.seen & ~np.isfinite(sketches.outputs).all(axis=2)
        if not (rows := np.flatnonzero((bad | bad_outputs).any(axis=1))).size:
            return None
        row, tokens = int(rows[0]), bad_outputs[rows[0]] & ~bad[rows[0]]
        # An expert is at fault if its tokens are exactly those that went wrong.
        chosen = np.unique(sketches.ids[row, tokens])
        experts = [int(e) for e in chosen if e >= 0 and ((sketches.ids[row] == e).any(axis=1) == tokens).all()]
        return Difference(levels, True, row, tuple(experts))
    if not bad.any():
        return None
    start = int(bad.any(axis=1).argmax())
    return Difference(levels, True, max(start - 1, 0), exact=start == 0)


def _quantiles(values: Array, share: float) -> Array:
    """Of each row's numbers; NaN for a row with none. [L, T] -> [L]"""
    known = np.isfinite(values).sum(axis=1)
    ordered = np.sort(np.where(np.isfinite(values), values, np.nan), axis=1)
    return np.asarray(ordered[np.arange(len(values)), (share * known).astype(int).clip(max=values.shape[1] - 1)])


def _jumps(levels: Array, noise: Array) -> Array:
    """[L] bool: the level is far above the noise, and above every level before it."""
    highest = np.fmax.accumulate(np.append(0, levels[:-1]))
    return np.asarray(levels > _JUMP * np.maximum(highest, noise))


def _same_routes(ours: Array, theirs: Array) -> Array:
    """[T] bool. A token that rounding sent to another expert has a large error, which says nothing of its experts."""
    if ours.shape != theirs.shape:
        return np.zeros(len(ours), bool)
    return np.asarray((np.sort(ours) == np.sort(theirs)).all(axis=1))


def _rerouted(ours: Array, theirs: Array) -> float:
    """The share of the routes `theirs` [T, k] that are not among the same token's in `ours`."""
    known = (theirs >= 0) & (ours >= 0).any(axis=1, keepdims=True)
    kept = (theirs[:, :, None] == ours[:, None, :]).any(axis=2)
    return float((known & ~kept).sum() / max(known.sum(), 1))


def _router_changed(check: Check, reference: Check, row: int) -> bool:
    ours, theirs = check.model.digests[: row + 1], reference.model.digests[: row + 1]
    return len(ours) == len(theirs) == row + 1 and ours[:row] == theirs[:row] and ours[row] != theirs[row]
