"""Publishes recorded routing as an engine would."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from moescope.exchange.folder import Folder
from moescope.exchange.rank import Identity
from moescope.exchange.writer import RankWriter
from moescope.routing.model import Model

if TYPE_CHECKING:
    from moescope.formats import Recording

# A replay outruns the agent, so the folder has to hold all of it.
_STEPS_BYTES = 48 << 20


def replay_writer(folder: Folder, model: Model) -> RankWriter:
    return RankWriter(folder, Identity(model, kind="replay", engine="replay"), _STEPS_BYTES)


def replay(recordings: Sequence[Recording], folder: Folder, step_tokens: int, name: str | None = None) -> None:
    """Consecutive recordings of one model are one run of it. Raises OSError if the folder cannot be written."""
    for model, group in groupby(recordings, lambda recording: _named(recording.model, name)):
        run = list(group)
        cells = sum(recording.tokens for recording in run) / step_tokens * len(model.layers) * model.experts
        with closing(replay_writer(folder, model)) as writer:
            for recording in run:
                for steps in recording.steps(step_tokens):
                    room = 0.75 * _STEPS_BYTES / (cells * steps.counts.itemsize)
                    writer.add(steps.thinned(max(2, int(len(steps) * room))))
                    writer.publish()


def _named(model: Model, name: str | None) -> Model:
    # A bare trace is named after its file, which would make each kind of traffic a model of its own.
    own = model.name if model.fingerprint else f"trace-{len(model.layers)}x{model.experts}"
    return replace(model, name=name or own)
