"""The traffic that `rebalance plan` and `rebalance size` work from: files, Prometheus or the live agent."""

from __future__ import annotations

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from moescope.cli.client import Client
from moescope.cli.rebalance.prometheus import prometheus_load
from moescope.errors import MoescopeError, printable, within
from moescope.formats import STEP_TOKENS, Recording, open_routing, read_load_document, samples
from moescope.formats.recording import MAX_TOKENS
from moescope.routing.model import Parameters
from moescope_rebalance.placement.planner import most_varying_slots
from moescope_rebalance.placement.traffic import Traffic

MAX_FILES = 1024
_KEPT_COUNTS = 1 << 23  # of long traces: 64 MiB as the planner holds them
_KEPT_STEPS = (32, 1024)  # whatever the model's size. Fewer would not stand for a trace, and more teach nothing new.


@dataclass(frozen=True)
class Loads:
    layers: tuple[int, ...]
    traffic: Traffic
    test: Traffic | None = None
    notes: tuple[str, ...] = ()
    depth: int = 0  # all the model's layers, where the source tells of dense ones at the end
    parameters: Parameters | None = None

    @property
    def experts(self) -> int:
        return int(self.traffic.series[0].shape[3])

    def tested_on(self, paths: Sequence[Path], step_tokens: int | None) -> Loads:
        """With those files as the traffic to score on. Their layers pair with the load's in order."""
        if not paths:
            return self
        test = from_files(paths, self.experts, step_tokens)
        if len(test.layers) != len(self.layers):
            raise MoescopeError(f"--test has {len(test.layers)} routed layers and the load has {len(self.layers)}")
        return replace(self, test=test.traffic, notes=self.notes + test.notes)


def check_files(paths: Sequence[Path]) -> None:
    """A file that came twice would pass for unseen traffic."""
    within("files", len(paths) or 1, MAX_FILES)
    seen = set()
    for path in paths:
        if (real := path.resolve()) in seen:
            raise MoescopeError(printable(f"{path} is given twice; a plan is scored on other traffic than its own"))
        seen.add(real)


def from_files(paths: Sequence[Path], experts: int | None, step_tokens: int | None) -> Loads:
    """Each file with steps is a series of its own. Those with only sums make one series together, in their order."""
    step_tokens = STEP_TOKENS if step_tokens is None else step_tokens
    if not 1 <= step_tokens <= MAX_TOKENS:
        raise MoescopeError(f"--step-tokens must be from 1 to {MAX_TOKENS:,}, not {step_tokens}")
    recordings = _open_alike(paths, experts)
    model, notes = recordings[0].model, []
    for path, recording in zip(paths, recordings, strict=True):
        notes += [f"{path}: {note}" for note in recording.notes]
    if all("experts" in recording.assumed for recording in recordings):
        notes.append(
            f"The load does not say how many experts there are; its ids suggest {model.experts}. Give --experts."
        )
    if len({recording.model.fingerprint for recording in recordings} - {""}) > 1:
        notes.append("The files come from different router weights, whose experts may not be the same ones.")
    if model.experts > most_varying_slots(len(model.layers)):
        series = [recording.tally().counts[None, None] for recording in recordings]
    else:
        most = int(np.clip(_KEPT_COUNTS // (samples.PARTS * len(model.layers) * model.experts), *_KEPT_STEPS))
        steps = sum(length for recording in recordings if (length := samples.length(recording, step_tokens)) > 1)
        if (stride := max(-(-steps // most), 1)) > 1:
            notes.append(f"Of {steps:,} steps, one in {stride} is used.")
        series = [samples.series(recording, step_tokens, stride) for recording in recordings]
    for path, counts in zip(paths, series, strict=True):
        if not counts.any():
            raise MoescopeError(printable(f"{path}: it holds no route; record while the model has traffic"))
    sums = [counts.sum(axis=1, keepdims=True, dtype=np.int64) for counts in series if len(counts) == 1]
    series = [counts for counts in series if len(counts) > 1] + ([np.concatenate(sums)] if sums else [])
    depth = max(recording.depth for recording in recordings)
    return Loads(model.layers, Traffic(tuple(series)), notes=tuple(notes), depth=depth, parameters=model.parameters)


def _open_alike(paths: Sequence[Path], experts: int | None) -> list[Recording]:
    """Files of one model. One that does not say how many experts there are has as many as the others."""
    recordings = [open_routing(path, experts=experts) for path in paths]
    first, most = recordings[0].model, max(recording.model.experts for recording in recordings)
    for at, (path, recording) in enumerate(zip(paths, recordings, strict=True)):
        model = recording.model
        if model.layers != first.layers:
            ours, theirs = (f"{len(one.layers)} layers from {one.layers[0]}" for one in (model, first))
            raise MoescopeError(printable(f"{path} routes in other layers than {paths[0]}: {ours}, against {theirs}"))
        if model.experts < most:
            if "experts" not in recording.assumed:
                raise MoescopeError(printable(f"{path} has {model.experts} experts, and another file has {most}"))
            recordings[at] = replace(open_routing(path, experts=most), assumed=recording.assumed)
    return recordings


def from_prometheus(url: str, over: str, pairs: list[str], allow_partial: bool, **named: str | None) -> Loads:
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise MoescopeError(f"--label takes NAME=VALUE, not {wrong[0]!r}")
    labels = {name: value for name, value in named.items() if value}
    for name, value in (pair.split("=", 1) for pair in pairs):
        if labels.setdefault(name, value) != value:
            raise MoescopeError(f"the label {name!r} has two different values; give one")
    layers, counts, notes = prometheus_load(url, over, labels, allow_partial)
    return Loads(layers, Traffic((counts[:, None],)), notes=tuple(notes))


def from_agent(client: Client, over: str) -> Loads:
    if over not in ("window", "total"):
        raise MoescopeError(f"from the agent, --over is window or total, not {over!r}; a duration needs --prometheus")
    recording = read_load_document(client.call("GET", "load", object, over=over))
    counts = recording.tally().counts[None]
    if over == "window":
        with suppress(MoescopeError):  # A replay has no samples, nor has an agent of an earlier release.
            kept = np.load(io.BytesIO(client.call("GET", "placement/samples", bytes)))
            counts = kept if len(kept) > 1 and kept.shape[1:] == counts.shape[1:] else counts
    return Loads(recording.model.layers, Traffic((counts[:, None],)))
