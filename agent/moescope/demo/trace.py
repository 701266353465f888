"""Replays the packaged Granite trace in a loop."""

from __future__ import annotations

import itertools
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from moescope.demo.fault import Fault, faulty_rows
from moescope.exchange.folder import Folder
from moescope.exchange.replay import replay_writer
from moescope.formats import open_routing
from moescope.routing.steps import Steps

_STEP_TOKENS = 32
_BLOCK_TOKENS = 384
_BLOCK_SECONDS = 0.5


def play(folder: Folder, fault: Fault, stop: threading.Event) -> None:
    recording = open_routing(Path(__file__).with_name("granite.npz"))
    batches = list(recording.steps(_STEP_TOKENS))
    with closing(replay_writer(folder, recording.model)) as writer:
        for batch in batches:  # Once at full speed, so that the page opens on a full heatmap.
            writer.add(batch)
        for steps in itertools.cycle([block for batch in batches for block in batch.blocks(_BLOCK_TOKENS)]):
            injected = fault.injected
            writer.reports.note = fault.note(recording.model) if injected else None
            writer.add(_collapsed(steps, recording.model.top_k) if injected else steps)
            writer.publish()
            if stop.wait(_BLOCK_SECONDS):
                return


def _collapsed(steps: Steps, top_k: int) -> Steps:
    rows = faulty_rows(steps.counts.shape[1])
    counts = steps.counts.copy()
    counts[:, rows] = 0
    counts[:, rows, :top_k] = steps.tokens[:, rows, None]
    return replace(steps, counts=counts)
