"""Turns frames back into what a rank published. Only the agent's side does this, so the hook needs no msgspec."""

import time
from dataclasses import replace

import msgspec
import numpy as np

from moescope.exchange.frames import BadFrame, Frame
from moescope.exchange.rank import Batch, Identity, RankHeader, RankState, as_label
from moescope.routing.model import Model
from moescope.routing.placement import Placement
from moescope.routing.steps import PHASES, Array, Steps
from moescope.routing.tally import FIELDS, Tally


def decode_state(frame: Frame, known: Placement | None = None) -> RankState:
    """If its placement is the `known` one, it gets that very object, with all that has been worked out for it."""
    header, arrays = frame
    try:
        rank = msgspec.convert(header, RankHeader)
        sums = {name: arrays[name] for name in FIELDS if name in arrays} | {"counts": arrays["counts"]}
        if len(sums) < len(FIELDS):  # An earlier release lacks some of them.
            sums = vars(Tally.zeros(len(rank.identity.model.layers), rank.identity.model.experts)) | sums
        totals = Tally(**sums)
        placement = _placement(arrays["slots"], int(header["devices"]), known) if "slots" in arrays else None
    except (KeyError, TypeError, ValueError) as error:
        raise BadFrame(f"a rank's state is malformed: {error!r}") from None
    who, model = rank.identity, rank.identity.model
    if totals.counts.shape != (len(model.layers), model.experts):
        raise BadFrame("a rank's totals do not fit its model")
    if rank.beat > time.monotonic() + 1:  # The folder has outlived a reboot, and the clock has started again.
        rank = replace(rank, started=0.0, beat=0.0)
    if any(text != as_label(text) for text in (model.name, who.kind, who.engine, who.version)):
        rank = replace(rank, identity=_labelled(who))
    return RankState(**vars(rank), totals=totals, placement=placement)


def decode_batch(frame: Frame, model: Model) -> Batch:
    header, arrays = frame
    try:
        device_routes = arrays.pop("device_routes", None)
        steps = Steps(**arrays)
        if steps.counts.shape[1:] != (len(model.layers), model.experts) or steps.phase.max() >= len(PHASES):
            raise ValueError("they do not fit the model")
        passes = msgspec.convert(header.get("passes"), list[tuple[int, float]] | None)
        if passes is not None and len(passes) != len(steps):
            raise ValueError("not each of them has a number")
        return Batch(steps, float(header["beat"]), device_routes, passes)
    except (KeyError, TypeError, ValueError) as error:
        raise BadFrame(f"a rank's steps are malformed: {error!r}") from None


def _placement(slots: Array, devices: int, known: Placement | None) -> Placement:
    if known and known.devices == devices and np.array_equal(known.narrow_slots, slots):
        return known
    return Placement(slots.astype(np.int64), devices)


def _labelled(who: Identity) -> Identity:
    model = replace(who.model, name=as_label(who.model.name))
    return replace(
        who, model=model, kind=as_label(who.kind), engine=as_label(who.engine), version=as_label(who.version)
    )
