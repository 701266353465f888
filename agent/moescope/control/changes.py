"""The changes that someone wants in an engine, and the settings that they add up to."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moescope.exchange.frames import BadFrame, read_frame, write_frame
from moescope.formats.bias import bias_from, read_bias_file
from moescope.health.verdict import numbers
from moescope.routing.model import Model
from moescope.routing.steps import Array
from moescope.routing.tuning import ACTIONS, Tuning
from moescope.settings.controller import ControllerSettings

SOURCES = ("automatic", "config", "manual")  # a later one overrides an earlier one


@dataclass(eq=False)
class Change:
    action: str  # a field of Tuning, or "reset"
    source: str
    tuning: Tuning  # its value, in the layers that it touches
    text: str
    expires: float = math.inf  # time.monotonic()
    moved: float = math.nan  # the share of routing weight, as last predicted
    confirmed: bool = False  # every rank has acknowledged it
    error: str = ""  # why it is no longer wanted

    @classmethod
    def of(
        cls, action: str, source: str, value: Array | float, model: Model, rows: Array | None = None, why: str = ""
    ) -> Change:
        """A router's setting is [L] or [L, E], or one for all layers, of which `rows` [L] are taken."""
        if action in ("cache_size", "capacity_factor", "paused"):
            words = f"{action.replace('_', ' ')} {value:g}"
            words = f"the hook {'paused' if value else 'resumed'}" if action == "paused" else words
            return cls(action, source, Tuning(**{action: value}), words + why)  # type: ignore[arg-type]
        rows = np.ones(len(model.layers), bool) if rows is None else rows
        layers = np.array(model.layers)[rows].tolist()
        values = np.asarray(value, bool if action == "cooldown" else np.float32)
        values = values[rows] if values.ndim else np.full(len(layers), values)
        low, high = f"{values.min():.3g}", f"{values.max():.3g}"
        words = {
            "tau": f"tau {low}" if low == high else f"tau {low} to {high}",
            "bias": f"a bias within {abs(values).max():.3g}" if values.any() else "no bias",
            "cooldown": "cool-down" if values.any() else "no cool-down",
        }[action]
        where = "all layers" if rows.all() else numbers("layer", layers)
        tuning = Tuning(tuple(layers), **{action: values})  # type: ignore[arg-type]
        return cls(action, source, tuning, f"{words} in {where}{why}")

    @property
    def is_spent(self) -> bool:
        """Whether it only ends other changes, and is of no more use once it is confirmed."""
        return self.action in ("reset", "paused") and not self.tuning.actions and self.expires == math.inf

    def hides(self, other: Change) -> bool:
        """Whether `other`, an earlier change, will never show from under this one."""
        if self is other or self.action != other.action or other.source == "config":
            return False
        return self.expires >= other.expires and set(self.tuning.layers) >= set(other.tuning.layers)


def combined(changes: Sequence[Change], model: Model) -> Tuning:
    tuning = Tuning()
    for change in sorted(changes, key=lambda change: SOURCES.index(change.source)):
        if change.action in ACTIONS:
            tuning = tuning.taking(change.action, change.tuning, model)
    return tuning


def stages(changes: Sequence[Change], model: Model, lease_ends: float) -> tuple[tuple[Tuning, float], ...]:
    """The settings from now on, each with its deadline, for an engine that hears no more from the agent."""
    ends = [lease_ends if change.source == "automatic" else change.expires for change in changes]
    return tuple(
        (combined([change for change, end in zip(changes, ends, strict=True) if end >= deadline], model), deadline)
        for deadline in sorted(set(ends))
    )


def standing(settings: ControllerSettings, model: Model) -> Iterator[Change]:
    """The changes that the config asks for. A bad bias file raises MoescopeError, after the others."""
    if settings.tau is not None:
        yield Change.of("tau", "config", settings.tau, model)
    if settings.cooldown:
        yield Change.of("cooldown", "config", True, model)
    if settings.bias_file:
        yield Change.of("bias", "config", bias_from(read_bias_file(settings.bias_file), model), model)


def save_changes(path: Path, changes: Sequence[Change], digests: dict[int, str]) -> None:
    """`digests` are of the routers that the changes are meant for."""
    rows, arrays = [], {}
    for at, change in enumerate(changes):
        fields, named = change.tuning.packed(f"{at}.")
        until = time.time() + change.expires - time.monotonic() if math.isfinite(change.expires) else None
        rows.append([change.action, change.source, fields, change.text, until, change.confirmed])
        arrays.update(named)
    write_frame(path, {"changes": rows, "digests": list(digests.items())}, arrays)


def load_changes(path: Path) -> tuple[list[Change], dict[int, str]]:
    """Nothing, where the file is missing or damaged."""
    try:
        header, arrays = read_frame(path)
        changes = []
        for at, (action, source, fields, text, until, confirmed) in enumerate(header["changes"]):
            expires = math.inf if until is None else time.monotonic() + until - time.time()
            tuning = Tuning.unpacked(fields, arrays, f"{at}.")
            changes.append(Change(action, source, tuning, text, expires, confirmed=confirmed))
        return changes, dict(header["digests"])
    except (OSError, BadFrame, KeyError, TypeError, ValueError):
        return [], {}
