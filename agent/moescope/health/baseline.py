"""What a checkpoint's routing looks like while it is healthy."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from moescope.errors import MoescopeError
from moescope.formats import Recording
from moescope.routing.measures import mean_entropy
from moescope.routing.model import Model
from moescope.routing.steps import Array
from moescope.routing.tally import Tally

_SCALARS = ("tokens", "entropy", "entropy_weight", "sampled", "distinct", "inputs", "compared", "kept")


@dataclass(frozen=True)
class Baseline:
    tally: Tally  # in the layers of the model that is judged; the counts may be fractions
    pinned: bool = False  # a pinned baseline learns nothing
    origin: Model | None = None  # whose routing it was, in the judged model's layers; None if it was learned here

    @classmethod
    def of(cls, recording: Recording, model: Model) -> Baseline:
        """A file's routing, pinned for `model`. Layers match in order, since a trace need not number them."""
        theirs, tally = recording.model, recording.tally()
        if "top_k" in recording.assumed:
            tally = replace(tally, tokens=tally.counts.sum(axis=1) / model.top_k)
            theirs = replace(theirs, top_k=model.top_k)
        if _shape(theirs) != _shape(model):
            raise MoescopeError(f"the baseline has {_shape(theirs)}, but the model has {_shape(model)}; use its own")
        return cls(tally, True, replace(theirs, layers=model.layers))

    def foreign_to(self, model: Model) -> bool:
        """Whether it is known to come from a checkpoint with other routers."""
        theirs = self.origin.router_fingerprint if self.origin else ""
        return bool(theirs and model.router_fingerprint and theirs != model.router_fingerprint)

    @property
    def entropy(self) -> Array:
        """Mean router entropy in nats, or NaN where it is not known. [L]"""
        return mean_entropy(self.tally)

    def learned(self, healthy: Tally, memory_tokens: int) -> Baseline:
        """With `healthy` added. Past `memory_tokens`, older tokens fade to make room."""
        return self if self.pinned else Baseline(remembered(self.tally, healthy, memory_tokens))


def remembered(old: Tally, new: Tally, memory_tokens: float) -> Tally:
    """Their sum, in which `old` has faded so far that no layer has more than `memory_tokens`."""
    return summed(old, new, np.clip((memory_tokens - new.tokens) / np.maximum(old.tokens, 1), 0, 1))


def summed(old: Tally, new: Tally, weight: Array | float = 1) -> Tally:
    """Of the fields that a reference needs. `weight` [L] applies to `old`."""
    sums = {name: getattr(old, name) * weight + getattr(new, name) for name in _SCALARS}
    return old.with_fields(counts=old.counts * np.reshape(weight, (-1, 1)) + new.counts, **sums)


def _shape(model: Model) -> str:
    return f"{len(model.layers)} layers of {model.experts} experts, top-{model.top_k}"
