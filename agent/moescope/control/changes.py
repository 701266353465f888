"""The changes that someone wants in an engine, the tuning that they add up to, and the file that keeps them."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from moescope.api.control import NOBODY, Author
from moescope.errors import MoescopeError
from moescope.exchange.frames import BadFrame, read_frame, write_frame
from moescope.health.verdict import numbers
from moescope.routing.actions import ACTIONS
from moescope.routing.model import Model
from moescope.routing.steps import Array
from moescope.routing.tuning import Tuning

SOURCES = ("automatic", "config", "manual")  # a later one overrides an earlier one
MAX_CHANGES = 32


@dataclass(eq=False)
class Change:
    """One action's value, wanted by one source."""

    action: str  # or "reset", which only marks the end of other changes
    source: str
    tuning: Tuning  # its value, in the layers that it touches
    text: str
    expires: float = math.inf  # time.monotonic()
    applied: bool = False  # the engine has taken it up
    moved: float = math.nan  # the share of routing weight, as last predicted
    error: str = ""  # why it is no longer wanted
    author: Author = NOBODY
    on_trial: bool = False  # the fleet may yet undo it, so the changes that it covers are kept

    @classmethod
    def of(cls, action: str, source: str, value: Array | float, model: Model, rows: Array | None = None) -> Self:
        """A router's value is [L] or [L, E], or one for all layers. It is taken in `rows` [L], by default all."""
        layers, where = [], ""
        values: Any = value
        if ACTIONS[action].router:
            rows = np.ones(len(model.layers), bool) if rows is None else rows
            layers = np.array(model.layers)[rows].tolist()
            values = np.asarray(value, bool if action == "cooldown" else np.float32)
            values = values[rows] if values.ndim else np.full(len(layers), values)
            where = " in all layers" if rows.all() else f" in {numbers('layer', layers)}"
        text = ACTIONS[action].describe(float(np.min(values)), float(np.max(values))) + where
        return cls(action, source, Tuning(tuple(layers), **{action: values}), text)

    @property
    def is_spent(self) -> bool:
        """Whether it only ends other changes, and is of no more use once it is applied."""
        return self.action in ("reset", "paused") and not self.tuning.actions and self.expires == math.inf

    def replaces(self, earlier: "Change") -> bool:
        """Whether a person's change covers the earlier one for as long as that would last."""
        same = self.source == "manual" and earlier.source != "config" and self.action == earlier.action
        covers = self.expires >= earlier.expires and set(self.tuning.layers) >= set(earlier.tuning.layers)
        return same and covers and not self.on_trial


def combined(changes: Iterable[Change], model: Model) -> Tuning:
    tuning = Tuning()
    for change in reversed(visible(changes)):
        tuning = tuning.taking(change.action, change.tuning, model)
    return tuning


def visible(changes: Iterable[Change]) -> list[Change]:
    """Those that decide some value because no other overrides it, from the strongest to the weakest."""
    found, decided = [], set[tuple[str, int | None]]()
    for change in sorted(changes, key=lambda change: SOURCES.index(change.source))[::-1]:
        values = {(change.action, layer) for layer in change.tuning.layers or (None,)}
        if change.action in ACTIONS and not values <= decided:
            found.append(change)
            decided |= values
    return found


class ChangeSet:
    """It is kept in the exchange folder, so that it outlasts the agent and the engine, but not the pod."""

    def __init__(self, path: Path) -> None:
        """Empty, where the file is missing or damaged."""
        self.path = path
        self.all: list[Change] = []  # oldest first
        self.digests: dict[int, str] = {}  # by layer, of the routers that the changes are meant for
        with suppress(OSError, BadFrame, KeyError, TypeError, ValueError):
            self._load()
        self._saved = set(self.all)

    def of(self, source: str, *actions: str) -> list[Change]:
        return [each for each in self.all if each.source == source and (not actions or each.action in actions)]

    def fits(self, model: Model) -> bool:
        """False if the model is another checkpoint than the changes are meant for."""
        return all(self.digests.get(layer, own) == own for layer, own in zip(model.layers, model.digests, strict=False))

    def add(self, changes: Sequence[Change]) -> None:
        # An idle engine's queue must not fill up. Applied changes stay for now, to return to if the new ones fail.
        kept = [old for old in self.all if old.applied or not any(new.replaces(old) for new in changes)]
        if len(kept) + len(changes) > MAX_CHANGES:
            raise MoescopeError(f"at most {MAX_CHANGES} changes can be in force; run `rebalance --reset` first")
        self.all = [*kept, *changes]

    def mark_applied(self) -> list[Change]:
        """Returns those for which that is news, and forgets the ones that they have made useless."""
        fresh = [change for change in self.all if not change.applied]
        for change in fresh:
            change.applied = True
        self.all = [
            old
            for at, old in enumerate(self.all)
            if not (old.is_spent or any(new.replaces(old) for new in self.all[at + 1 :]))
        ]
        return fresh

    def stages(self, lease_ends: float) -> list[tuple[list[Change], float]]:
        """What is to hold until each deadline, if the engine hears no more from the agent."""
        ends = {change: lease_ends if change.source == "automatic" else change.expires for change in self.all}
        return [([each for each in ends if ends[each] >= deadline], deadline) for deadline in sorted({*ends.values()})]

    def save(self) -> None:
        """Raises OSError if a restarted agent would lack a person's change, or bring back one that has ended."""
        rows, arrays = [], {}
        for at, change in enumerate(self.all):
            fields, named = change.tuning.packed(f"{at}.")
            until = time.time() + change.expires - time.monotonic() if math.isfinite(change.expires) else None
            rows.append([change.action, change.source, fields, change.text, until, change.applied])
            arrays.update(named)
        try:
            authors = [vars(change.author) for change in self.all]
            write_frame(self.path, {"changes": rows, "digests": list(self.digests.items()), "authors": authors}, arrays)
            self._saved = set(self.all)
        except OSError:
            if not self._saved.issubset(self.all):
                self.path.unlink(missing_ok=True)
                self._saved = set()
            if not self._saved.issuperset(self.of("manual", *ACTIONS)):
                raise

    def _load(self) -> None:
        header, arrays = read_frame(self.path)
        changes = []
        for at, (action, source, fields, text, until, applied) in enumerate(header["changes"]):
            expires = math.inf if until is None else time.monotonic() + until - time.time()
            changes.append(Change(action, source, Tuning.unpacked(fields, arrays, f"{at}."), text, expires, applied))
        for change, author in zip(changes, header.get("authors", ()), strict=False):  # Earlier releases name none.
            change.author = Author(**author)
        self.all, self.digests = changes, dict(header["digests"])
