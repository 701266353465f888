"""The facts about a model that give its step records a meaning."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from moescope.errors import MoescopeError, within

MAX_LAYERS = 512
MAX_EXPERTS = 8192
MAX_TOP_K = 128


@dataclass(frozen=True)
class Parameters:
    """Parameter counts of a model, or of one pipeline stage of it."""

    total: int
    routed: int  # in routed experts, chosen or not
    lookup: int = 0  # in embedding tables that no token is multiplied with


@dataclass(frozen=True)
class Model:
    name: str
    layers: tuple[int, ...]  # the model's own numbers of its routed layers, ascending
    experts: int  # logical, routed
    top_k: int
    digests: tuple[str, ...] = ()  # of each layer's router weights; empty where they are not known
    scoring: str = "softmax"  # or "sigmoid", or "sqrtsoftplus"
    corrected: bool = False  # selects with a correction bias or by group, so temperature changes the choice
    parameters: Parameters | None = None
    weights: tuple[str, ...] = ()  # each layer's digest of its experts, correction bias and precision, where known

    def __post_init__(self) -> None:
        within("layers", len(self.layers), MAX_LAYERS)
        within("experts", self.experts, MAX_EXPERTS)
        within("experts a token", self.top_k, min(MAX_TOP_K, self.experts))
        if list(self.layers) != sorted(set(self.layers)) or not 0 <= self.layers[0] <= self.layers[-1] < MAX_LAYERS:
            raise MoescopeError(f"layer numbers must ascend, each once, from 0 to at most {MAX_LAYERS - 1}")

    @property
    def fingerprint(self) -> str:
        """Identifies the checkpoint, however it is split over ranks. Empty if the routers are not known.

        In what release 0.1.0 wrote, only the routers are known, and it is their fingerprint.
        """
        return _fingerprint(self.digests + self.weights) if any(self.digests) else ""

    @property
    def router_fingerprint(self) -> str:
        """Checkpoints that share it number their experts alike, as a quantised one and its original do."""
        return _fingerprint(self.digests)

    def differs_from(self, other: Model) -> bool:
        """Whether they are known to be two checkpoints, by the digests that both have."""
        pairs = (self.digests, other.digests), (self.weights, other.weights)
        return any(any(ours) and any(theirs) and ours != theirs for ours, theirs in pairs)

    def activation_ratios(self) -> dict[str, float]:
        """The share of the model that one token uses, three ways. Empty if the parameters are not known."""
        if (size := self.parameters) is None or size.total <= size.lookup:
            return {}
        chosen = size.routed * self.top_k / self.experts
        active = chosen + size.total - size.routed
        return {
            "routed": chosen / size.total,
            "active": active / size.total,
            "flops": (active - size.lookup) / (size.total - size.lookup),
        }


def joined(stages: Iterable[Model]) -> Model:
    """The model that pipeline stages make together. Repeats of a stage count once."""
    parts = list({stage.layers: stage for stage in stages}.values())
    first = parts[0]
    if len(parts) == 1:
        return first
    layers = tuple(sorted({layer for part in parts for layer in part.layers}))
    digests = {layer: digest for part in parts for layer, digest in zip(part.layers, part.digests, strict=False)}
    weights = {layer: digest for part in parts for layer, digest in zip(part.layers, part.weights, strict=False)}
    sizes = [part.parameters for part in parts if part.parameters]
    whole = Parameters(sum(s.total for s in sizes), sum(s.routed for s in sizes), sum(s.lookup for s in sizes))
    return Model(
        first.name,
        layers,
        first.experts,
        first.top_k,
        tuple(digests.get(layer, "") for layer in layers),
        first.scoring,
        any(part.corrected for part in parts),
        whole if len(sizes) == len(parts) else None,
        tuple(weights.get(layer, "") for layer in layers) if weights else (),
    )


def _fingerprint(digests: tuple[str, ...]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:12] if any(digests) else ""
