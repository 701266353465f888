"""What a rank publishes, and how that is laid out in frames."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from moescope.exchange.frames import BadFrame
from moescope.routing.model import MAX_EXPERTS, MAX_LAYERS, Model, Parameters
from moescope.routing.placement import Placement
from moescope.routing.steps import PHASES, Array, Steps
from moescope.routing.tally import FIELDS, Tally

MAX_LABEL = 256

Frame = tuple[dict[str, Any], dict[str, Array]]


@dataclass(frozen=True)
class Identity:
    """Who a rank is. A rank records only the tokens that it owns, so ranks merge by addition."""

    model: Model  # the layers that this rank holds
    kind: str  # "transformers", "vllm", "sglang", "deepspeed" or "replay"
    engine: str  # the `engine` label, shared by all ranks of one engine in every pod
    version: str = ""  # the engine's
    rank: int = 0
    ranks: int = 1  # of the whole engine; an agent that sees fewer has a partial view
    home: int | None = None  # the device of the placement that this rank's tokens sit on, if there is just one
    gpus: tuple[str, ...] = ()  # NVML's UUIDs


@dataclass(frozen=True)
class RankState:
    instance: str  # random, and new with every start
    identity: Identity
    totals: Tally  # since the start
    started: float  # time.monotonic(), which the containers of one machine share
    beat: float  # the same clock, at publishing
    batches: tuple[int, int] = (0, 0)  # the range of batch numbers that are in the folder
    placement: Placement | None = None
    # JSON by topic. "process": see exchange.usage. "error": why recording stopped. "unseen": {"layers", "remedy"}.
    # "note": a sentence for the page.
    reports: dict[str, Any] = field(default_factory=dict)

    def frame(self) -> Frame:
        model = self.identity.model
        header = {
            "instance": self.instance,
            "identity": vars(self.identity)
            | {"model": vars(model) | {"parameters": model.parameters and vars(model.parameters)}},
            "started": self.started,
            "beat": self.beat,
            "batches": self.batches,
            "devices": self.placement and self.placement.devices,
            "reports": self.reports,
        }
        return header, vars(self.totals) | ({"slots": self.placement.slots} if self.placement else {})

    @classmethod
    def of(cls, header: dict[str, Any], arrays: dict[str, Array]) -> RankState:
        try:
            identity = _identity(header["identity"])
            totals = Tally(**{name: arrays[name] for name in FIELDS})
            if totals.counts.shape != (len(identity.model.layers), identity.model.experts):
                raise ValueError("its totals do not fit its model")
            first, stop = map(int, header["batches"])
            started, beat = float(header["started"]), float(header["beat"])
            if beat > time.monotonic() + 1:  # The folder has outlived a reboot, and the clock has started again.
                started = beat = 0.0
            return cls(
                str(header["instance"]),
                identity,
                totals,
                started,
                beat,
                (first, stop),
                Placement(arrays["slots"], int(header["devices"])) if "slots" in arrays else None,
                dict(header["reports"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise BadFrame(f"a rank's state is malformed: {error!r}") from None


@dataclass(frozen=True)
class Batch:
    """The steps that a rank finished between two heartbeats."""

    steps: Steps
    beat: float
    device_routes: Array | None = None  # [L, D], summed over the steps, under the placement of their time

    def frame(self) -> Frame:
        routes = {} if self.device_routes is None else {"device_routes": self.device_routes}
        return {"beat": self.beat}, self.steps.arrays() | routes

    @classmethod
    def of(cls, header: dict[str, Any], arrays: dict[str, Array], model: Model) -> Batch:
        try:
            device_routes = arrays.pop("device_routes", None)
            steps = Steps(**arrays)
            if steps.counts.shape[1:] != (len(model.layers), model.experts) or steps.phase.max() >= len(PHASES):
                raise ValueError("they do not fit the model")
            return cls(steps, float(header["beat"]), device_routes)
        except (KeyError, TypeError, ValueError) as error:
            raise BadFrame(f"a rank's steps are malformed: {error!r}") from None


def narrowed(counts: Array) -> Array:
    """The same counts in the smallest type that holds them: most steps fit in a byte per expert."""
    return counts.astype(np.min_scalar_type(int(counts.max())), copy=False)


def as_label(text: object) -> str:
    """Valid Unicode of a bounded length. A path need be neither."""
    return str(text)[:MAX_LABEL].encode(errors="replace").decode()


def _identity(fields: dict[str, Any]) -> Identity:
    facts = fields["model"]
    sequences = {"layers": tuple(map(int, facts["layers"])), "digests": tuple(facts["digests"])}
    model = Model(**facts | sequences | {"parameters": facts["parameters"] and Parameters(**facts["parameters"])})
    if not (0 < len(model.layers) <= MAX_LAYERS and 0 < model.top_k <= model.experts <= MAX_EXPERTS):
        raise ValueError(f"the limits are {MAX_LAYERS} layers and {MAX_EXPERTS} experts")
    texts: dict[str, Any] = {name: as_label(fields[name]) for name in ("kind", "engine", "version")}
    model = replace(model, name=as_label(model.name))
    return replace(Identity(**fields), model=model, gpus=tuple(fields["gpus"]), **texts)
