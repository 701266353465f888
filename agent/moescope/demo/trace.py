"""Replays the packaged Granite traces in a loop, with the checks that were recorded beside them."""

from __future__ import annotations

import itertools
import threading
from contextlib import closing
from dataclasses import replace

from moescope.control.loop import ControlLoop
from moescope.demo import files
from moescope.demo.checks import DemoChecks
from moescope.demo.fault import Fault, collapsed_rows, note
from moescope.exchange.replay import replay_writer
from moescope.formats import Recording, open_routing
from moescope.formats.check import read_check
from moescope.routing.model import Model
from moescope.routing.steps import Steps

_STEP_TOKENS = 32
_BLOCK_TOKENS = 384
_BLOCK_SECONDS = 0.5


def play(control: ControlLoop, fault: Fault, stop: threading.Event) -> None:
    recording = open_routing(files.HEALTHY_TRACE)
    model = recording.model
    with closing(replay_writer(control.monitor.folder, model)) as writer:
        for batch in recording.steps(_STEP_TOKENS):  # Once at full speed, so that the page opens on a full heatmap.
            writer.add(batch)
        writer.publish()
        checks = DemoChecks(control, lambda kind: read_check(files.check_file(kind)))
        pairs = zip(_blocks(recording), _blocks(open_routing(files.BROKEN_EXPERT_TRACE)), strict=True)
        for healthy, broken in itertools.cycle(pairs):
            kind = fault.current
            writer.reports.note = note(kind, model)
            writer.add(_collapsed(healthy, model) if kind == "collapse" else broken if kind else healthy)
            writer.publish()
            checks.follow(kind)
            if stop.wait(_BLOCK_SECONDS):
                return


def _blocks(recording: Recording) -> list[Steps]:
    return [block for batch in recording.steps(_STEP_TOKENS) for block in batch.blocks(_BLOCK_TOKENS)]


def _collapsed(steps: Steps, model: Model) -> Steps:
    rows, counts = collapsed_rows(model), steps.counts.copy()
    counts[:, rows] = 0
    counts[:, rows, : model.top_k] = steps.tokens[:, rows, None]
    return replace(steps, counts=counts)
