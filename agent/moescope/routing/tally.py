"""Sums over step records. Totals, windows and ranks all merge by adding tallies."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from moescope.routing.steps import PHASES, Array, Steps

STEP_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0)
CAPACITY_FACTOR = 2.0

_SUMMED = (
    "tokens", "entropy", "entropy_weight", "sampled", "nonfinite", "audited", "invalid", "compared", "kept",
    "dropped", "cache_lookups", "cache_misses", "cache_bytes", "cache_stall",
)  # fmt: skip
_SAME_IN_EVERY_LAYER = ("scheduled", "positions_audited", "positions_invalid")
_WITHOUT_LAYERS = ("step_buckets", "step_seconds")


@dataclass(frozen=True)
class Tally:
    """What L layers with E experts on D devices did over some steps. Nothing is known where a denominator is 0.

    Fields named as in `Steps` are their sums.
    """

    counts: Array  # [L, E]
    tokens: Array  # [L]
    scheduled: Array  # [L]
    distinct: Array  # [L]
    inputs: Array  # [L] tokens whose input was known: the denominator of `distinct`
    entropy: Array  # [L]
    entropy_weight: Array  # [L]
    sampled: Array  # [L]
    nonfinite: Array  # [L]
    audited: Array  # [L]
    invalid: Array  # [L]
    positions_audited: Array  # [L]
    positions_invalid: Array  # [L]
    compared: Array  # [L]
    kept: Array  # [L]
    dropped: Array  # [L]
    droppable: Array  # [L] routes through an engine that drops: the denominator of `dropped`
    cache_lookups: Array  # [L]
    cache_misses: Array  # [L]
    cache_bytes: Array  # [L]
    cache_stall: Array  # [L]
    steps: Array  # [L] single forward passes behind the next three
    step_routes: Array  # [L] their routes
    step_unique: Array  # [L] experts with a route, summed over them
    step_overflow: Array  # [L] their routes beyond a modelled capacity
    device_routes: Array  # [L, D] routes by the device that holds their expert; D is 0 without a placement
    remote: Array  # [L] routes that left their token's device
    located: Array  # [L] routes whose token's device is known: the denominator of `remote`
    phase_tokens: Array  # [L, phases]
    step_buckets: Array  # [phases, buckets + 1] steps by duration, not cumulative; the last is beyond STEP_BUCKETS
    step_seconds: Array  # [phases]

    @classmethod
    def zeros(cls, layers: int, experts: int) -> Tally:
        arrays: dict[str, Array] = dict(zip(FIELDS, np.zeros((len(FIELDS), layers)), strict=True))
        arrays.update(
            counts=np.zeros((layers, experts), np.int64),
            device_routes=np.zeros((layers, 0)),
            phase_tokens=np.zeros((layers, len(PHASES))),
            step_buckets=np.zeros((len(PHASES), len(STEP_BUCKETS) + 1)),
            step_seconds=np.zeros(len(PHASES)),
        )
        return cls(**arrays)

    @classmethod
    def of(cls, steps: Steps, capacity_factor: float | None = CAPACITY_FACTOR, every: int = 1) -> Tally:
        """Sums the records. The measures that look at single steps take one in `every`, or none without a factor."""
        _, layers, experts = steps.counts.shape
        known = steps.arrays()
        sums = vars(cls.zeros(layers, experts))
        sums.update({name: known[name].sum(axis=0, dtype=np.float64) for name in _SUMMED if name in known})
        sums["counts"] = sum_steps(steps.counts)
        by_phase = steps.phase[:, None] == np.arange(len(PHASES))
        sums["phase_tokens"] = steps.tokens.T.astype(np.float64) @ by_phase
        for name in known.keys() & _SAME_IN_EVERY_LAYER:
            sums[name] += known[name].sum()
        if steps.distinct is not None:
            sums["distinct"] = steps.distinct.astype(np.float64) @ (steps.tokens > 0)
            inputs = steps.tokens if steps.inputs is None else np.minimum(steps.tokens, steps.inputs[:, None])
            sums["inputs"] = inputs.sum(axis=0, dtype=np.float64)
        if steps.dropped is not None:
            sums["droppable"] += sums["counts"].sum(axis=1)
        if steps.seconds is not None:
            timed = (steps.passes == 1) & np.isfinite(steps.seconds)
            seconds = steps.seconds[timed]
            np.add.at(sums["step_buckets"], (steps.phase[timed], np.searchsorted(STEP_BUCKETS, seconds)), 1)
            sums["step_seconds"] = seconds @ by_phase[timed]
        tally = cls(**sums)
        return tally if capacity_factor is None else tally.examining(steps, capacity_factor, every)

    def examining(self, steps: Steps, capacity_factor: float, every: int = 1) -> Tally:
        """With the measures that look at single steps added, from one in `every` of these."""
        single = steps.passes == 1
        if not single.any():
            return self
        whole = steps.counts[::every] if single.all() else steps.counts[np.flatnonzero(single)[::every]]
        routes = _sum_experts(whole)
        found = {
            "steps": (routes != 0).sum(axis=0),
            "step_routes": routes.sum(axis=0),
            "step_unique": _total((whole != 0).view(np.uint8)),
            "step_overflow": overflow_routes(whole, routes, capacity_factor),
        }
        return self.with_fields(**{name: getattr(self, name) + values for name, values in found.items()})

    def __add__(self, other: Tally) -> Tally:
        return self._combined(other, np.add)

    def __sub__(self, other: Tally) -> Tally:
        return self._combined(other, np.subtract)

    def _combined(self, other: Tally, operation: np.ufunc) -> Tally:
        ours, theirs = vars(self), vars(other)
        if self.device_routes.shape != other.device_routes.shape:
            devices = max(self.device_routes.shape[1], other.device_routes.shape[1])
            ours, theirs = (
                side | {"device_routes": _widened(side["device_routes"], devices)} for side in (ours, theirs)
            )
        return Tally(*map(operation, ours.values(), theirs.values()))

    def with_fields(self, **arrays: Array) -> Tally:
        """As `dataclasses.replace`, which takes five times as long with so many fields."""
        tally = object.__new__(Tally)
        vars(tally).update(vars(self), **arrays)
        return tally

    def on_devices(self, device_routes: Array, home: int | None = None) -> Tally:
        """With the routes' destinations [L, D], and the device `home` that all these tokens sat on, if known."""
        if home is None:
            return self.with_fields(device_routes=device_routes)
        located = device_routes.sum(axis=1)
        return self.with_fields(device_routes=device_routes, located=located, remote=located - device_routes[:, home])

    def in_layers(self, own: tuple[int, ...], layers: tuple[int, ...]) -> Tally:
        """This tally of the layers `own`, as one of `layers`. Those that it lacks are zero."""
        if own == layers:
            return self
        _, rows, own_rows = np.intersect1d(layers, own, return_indices=True)
        arrays = dict(vars(self))
        for name, values in vars(self).items():
            if name not in _WITHOUT_LAYERS:
                arrays[name] = np.zeros((len(layers), *values.shape[1:]), values.dtype)
                arrays[name][rows] = values[own_rows]
        return Tally(**arrays)


FIELDS = tuple(field.name for field in fields(Tally))


def overflow_routes(counts: Array, routes: Array, capacity_factor: float) -> Array:
    """Routes beyond each step's capacity, ceil(factor x tokens x k / E). counts [S, L, E], routes [S, L] -> [L]."""
    # Rounding first keeps 1.1 x 10 from becoming a capacity of 12.
    capacity = np.ceil(np.round(routes * capacity_factor / counts.shape[2], 9))
    capacity = np.minimum(capacity, np.iinfo(counts.dtype).max).astype(counts.dtype)
    overflow: Array = routes.sum(axis=0) - _total(np.minimum(counts, capacity[:, :, None]))
    return overflow


def _widened(device_routes: Array, devices: int) -> Array:
    wide = np.zeros((len(device_routes), devices), device_routes.dtype)
    wide[:, : device_routes.shape[1]] = device_routes
    return wide


def _accumulator(values: Array, terms: int) -> np.dtype[Any]:
    # NumPy adds narrow integers several times faster into a narrow accumulator.
    if values.dtype.kind == "u" and values.itemsize < 8:
        return np.min_scalar_type(max(terms, 1) * np.iinfo(values.dtype).max)
    return values.dtype if values.itemsize == 8 else np.dtype(np.int64)


def sum_steps(values: Array) -> Array:
    """Of integers. [S, ...] -> int64 [...]"""
    sums: Array = values.sum(axis=0, dtype=_accumulator(values, len(values))).astype(np.int64, copy=False)
    return sums


def _total(values: Array) -> Array:
    """[S, L, E] -> [L]"""
    sums: Array = _sum_experts(values.sum(axis=0, dtype=_accumulator(values, len(values)), keepdims=True))[0]
    return sums


def _sum_experts(values: Array) -> Array:
    sums: Array = np.einsum("sle->sl", values, dtype=_accumulator(values, values.shape[2])).astype(np.int64)
    return sums
