"""Finds the layer and the experts at which two checks begin to differ. The figures quoted are Granite's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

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
# An expert is blamed if its tokens' errors grow this much more than the others'. At 6 sigmas, rounding reaches 1.4.
_EXPERT_RATIO = 2.0
_EXPERT_SIGMAS = 6.0  # so many experts are tested that 5 comes by chance
_LEAST_SPREAD = 0.05  # of the logarithm of an error
_FEWEST_TOKENS = 3  # through an expert
_FEWEST_OTHERS = 16
_MOST_EXPERTS = 8
_UNTOUCHED = 50  # An output's error this far below its layer's level is none. Rounding changes every token's output.
_DEEP_SHARE = 1 / 8  # of the layers; quantised experts differ from the first ones on


@dataclass(frozen=True)
class Difference:
    levels: Array  # [L] NaN for a layer whose logits were not seen in both
    beyond_noise: bool
    row: int | None = None  # of the layer where it starts
    experts: tuple[int, ...] = ()
    deep: bool = False
    exact: bool = True  # If not, it may start in the next layer, before its router.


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
    after, output_jumps, last_differs = np.vstack([errors[1:], np.full_like(errors[:1], np.nan)]), None, False
    if ours.outputs is not None and theirs.outputs is not None:
        output_errors = token_errors(ours.outputs, theirs.outputs, seen)
        low, high, highest = (_quantiles(output_errors, share) for share in (1 - _QUANTILE, _QUANTILE, 1))
        output_jumps = _jumps(high, noise)
        in_some_tokens = output_jumps & (low * _UNTOUCHED < high)
        after = np.where((in_some_tokens | (highest <= noise))[:, None], output_errors, after)
        last_differs = bool(in_some_tokens[-1] or (output_jumps[-1] and not beyond))
    starts = np.flatnonzero(jumps & ~np.append(False, jumps[:-1])).tolist() + [layers] * int(last_differs)
    deep = next((start for start in starts if start >= max(2, layers * _DEEP_SHARE)), None)

    for row in range(layers if deep is None else deep):
        if not jumps[row]:  # Otherwise the tokens differed before they reached these experts.
            alike = _same_routes(ours.ids[row], theirs.ids[row])
            typical = noise[row] / _LEVEL_OVER_TYPICAL
            before, now = errors[max(row - 2, 0) : row + 1, alike], after[row, alike]
            if experts := _blamed_experts(before.clip(min=typical), now.clip(min=typical), ours.ids[row, alike]):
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


def _router_changed(check: Check, reference: Check, row: int) -> bool:
    ours, theirs = check.model.digests[: row + 1], reference.model.digests[: row + 1]
    return len(ours) == len(theirs) == row + 1 and ours[:row] == theirs[:row] and ours[row] != theirs[row]


def _blamed_experts(before: Array, after: Array, ids: Array) -> tuple[int, ...]:
    """The experts whose tokens' errors grew, the likeliest first. before [layers, T], after [T], ids [T, k]"""
    known = np.isfinite(before).all(axis=0) & np.isfinite(after)
    if known.sum() < _FEWEST_TOKENS + _FEWEST_OTHERS:
        return ()
    usual, growth, ids = np.log(before[:, known]).mean(axis=0), np.log(after[known]), ids[known]
    # Some tokens have larger errors in every layer, so take out what the layers before explain.
    usual = usual - usual.mean()
    growth = growth - usual * np.clip(usual @ growth / (usual @ usual + 1e-3), 0, 1)
    experts = np.unique(ids[ids >= 0])
    through = (ids[:, :, None] == experts).any(axis=1)  # [T, experts]
    blamed: list[int] = []
    needed, left = _EXPERT_RATIO, np.ones(len(growth), bool)
    while len(blamed) < _MOST_EXPERTS and (grown := _most_grown(growth[left], through[left])) and grown[1] >= needed:
        blamed.append(grown[0])
        # Attention passes a little of the error on to like tokens, which share experts of their own.
        needed = max(needed, np.sqrt(grown[1]))
        left &= ~through[:, grown[0]]  # Its tokens also went through innocent experts.
    for column in blamed[:-1]:  # One may have stood out only for sharing its tokens with those found after it.
        own = through[:, column] & ~through[:, [other for other in blamed if other != column]].any(axis=1)
        if not own.any() or np.median(growth[own]) - np.median(growth[left]) < np.log(_EXPERT_RATIO):
            blamed.remove(column)
    return tuple(experts[blamed].tolist())


def _most_grown(growth: Array, through: Array) -> tuple[int, float] | None:
    """The column that stands out most by a t test, and its errors over the others'. growth [T], through [T, experts]"""
    tokens, own = len(growth), through.sum(axis=0)
    testable = (own >= _FEWEST_TOKENS) & (tokens - own >= _FEWEST_OTHERS)
    if not testable.any():
        return None
    balance = np.where(testable, own * (tokens - own) / tokens, np.inf)
    gap = (growth - growth.mean()) @ through / balance  # the mean of its tokens, less that of the others
    explained = np.where(testable, gap**2 * np.where(testable, balance, 0) / tokens, 0)
    spread = np.sqrt(np.maximum(growth.var() - explained, 0)) + _LEAST_SPREAD
    sigmas = np.sign(gap) * np.sqrt(explained * tokens) / spread
    best = int(sigmas.argmax())
    if sigmas[best] < _EXPERT_SIGMAS:
        return None
    return best, float(np.exp(np.median(growth[through[:, best]]) - np.median(growth[~through[:, best]])))
