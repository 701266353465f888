"""A tuning is the value of every action in one engine. A forecast is what other tunings would have done."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from moescope.errors import MoescopeError
from moescope.routing.actions import ACTIONS, BIAS, ROUTER_ACTIONS
from moescope.routing.model import Model
from moescope.routing.steps import Array


def layer_rows(layers: Sequence[int] | None, model: Model) -> Array:
    """bool [L], for the model's own layer numbers. None means all."""
    if layers is not None and not (layers and set(layers) <= set(model.layers)):
        raise MoescopeError(f"--layers must be among the model's routed ones, {model.layers[0]} to {model.layers[-1]}")
    return np.isin(model.layers, layers or model.layers)


@dataclass(frozen=True, eq=False)
class Tuning:
    """The values for L layers with E experts. Other layers are neutral, so `Tuning()` changes nothing.

    A token's logits are cooled down, then divided by tau, and then, to choose the experts only, biased.
    """

    layers: tuple[int, ...] = ()
    tau: Array | None = None  # [L]
    bias: Array | None = None  # [L, E]
    cooldown: Array | None = None  # [L] bool
    cache_size: int | None = None  # None is the engine's own, here and below
    capacity_factor: float | None = None
    paused: bool = False  # the hook records nothing

    @cached_property
    def actions(self) -> tuple[str, ...]:
        """The names of the fields that are not neutral."""
        values = ((name, getattr(self, name)) for name in ACTIONS)
        return tuple(name for name, value in values if value is not None and np.any(value != ACTIONS[name].neutral))

    @cached_property
    def digest(self) -> str:
        """The same for the same values, and empty if all are neutral."""
        digest = hashlib.sha256(np.array(self.layers).tobytes())
        for name in self.actions:
            digest.update(name.encode() + np.asarray(getattr(self, name), np.float32).tobytes())
        return digest.hexdigest()[:16] if self.actions else ""

    def only(self, *names: str) -> Tuning:
        return Tuning(self.layers, **{name: getattr(self, name) for name in names})

    def without(self, *names: str) -> Tuning:
        return self.only(*(name for name in ACTIONS if name not in names))

    def taking(self, name: str, other: Tuning, model: Model) -> Tuning:
        """With `other`'s value of one action, in the layers that `other` has. The result has the model's layers."""
        fields: dict[str, Any] = {each: getattr(self, each) for each in ACTIONS}
        fields.update(zip(ROUTER_ACTIONS, self.dense(model), strict=True))
        if name in ROUTER_ACTIONS:
            rows = np.isin(model.layers, other.layers)
            fields[name][rows] = other.dense(model)[ROUTER_ACTIONS.index(name)][rows]
        else:
            fields[name] = getattr(other, name)
        return Tuning(model.layers, **fields)

    def dense(self, model: Model) -> tuple[Array, Array, Array]:
        """tau [L], bias [L, E] and cooldown [L] of the model's layers, as new arrays."""
        size = len(model.layers)
        arrays = np.ones(size, np.float32), np.zeros((size, model.experts), np.float32), np.zeros(size, bool)
        _, theirs, ours = np.intersect1d(model.layers, self.layers, return_indices=True)
        for array, name in zip(arrays, ROUTER_ACTIONS, strict=True):
            if (values := getattr(self, name)) is not None:
                array[theirs] = values[ours]
        return arrays

    def check(self, experts: int) -> None:
        """Refuses values that are out of range, or for another shape."""
        for name, shape in zip(ROUTER_ACTIONS, ((), (experts,), ()), strict=True):
            if (values := getattr(self, name)) is not None and values.shape != (len(self.layers), *shape):
                raise MoescopeError(f"{name} does not fit {len(self.layers)} layers of {experts} experts")
        for name in self.actions:
            values = np.asarray(getattr(self, name), np.float64).round(6)  # As float32, 0.1 is not 0.1.
            for value in (np.maximum(abs(values).max(), BIAS.limits[0]),) if name == "bias" else values.flat:
                ACTIONS[name].check(value)

    def ranges(self, model: Model) -> dict[str, tuple[float, float]]:
        """The lowest and the highest value in the model's layers, of each action that is not neutral."""
        values = vars(self) | dict(zip(ROUTER_ACTIONS, self.dense(model), strict=True))
        ends = {name: np.array([np.min(values[name]), np.max(values[name])], np.float64) for name in self.actions}
        return {name: tuple(pair.round(6).tolist()) for name, pair in ends.items()}

    def packed(self, prefix: str) -> tuple[dict[str, Any], dict[str, Array]]:
        """JSON, and arrays whose names start with `prefix`."""
        fields = {name: getattr(self, name) for name in self.actions}
        arrays = {prefix + name: fields.pop(name) for name in ROUTER_ACTIONS if name in fields}
        return fields | {"layers": self.layers}, arrays

    @classmethod
    def unpacked(cls, fields: dict[str, Any], arrays: dict[str, Array], prefix: str) -> Tuning:
        router: dict[str, Any] = {name: arrays.get(prefix + name) for name in ROUTER_ACTIONS}
        return replace(cls(**fields), layers=tuple(fields["layers"]), **router)


@dataclass(frozen=True)
class Forecast:
    """What K candidate tunings would have done in L layers. NaN where a layer had no sample."""

    elbi: Array  # [K, L]
    entropy: Array  # [K, L]
    moved: Array  # [K, L] share of routing weight, counted from the first candidate
    tokens: Array  # [L]
