"""The one pass over a recording. Its memory does not depend on the recording's length."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from moescope.formats import STEP_TOKENS, Recording
from moescope.health.baseline import Baseline
from moescope.health.judge import Judge
from moescope.health.verdict import CONDITIONS
from moescope.report.episodes import Episode, EpisodeLog, placed
from moescope.routing.cache import MissCurve
from moescope.routing.measures import ratio
from moescope.routing.placement import Placement
from moescope.routing.steps import Array
from moescope.routing.tally import CAPACITY_FACTOR, Tally, overflow_routes
from moescope.settings.conditions import ConditionSettings, Profile

CAPACITY_FACTORS = (1.0, 1.25, 1.5, 2.0, 3.0, 4.0)


@dataclass(frozen=True)
class ScanOptions:
    profile: Profile
    limits: ConditionSettings
    capacity_factor: float = CAPACITY_FACTOR
    step_tokens: int = STEP_TOKENS
    devices: int | None = None  # that hold the experts in order


@dataclass(frozen=True)
class Scan:
    tally: Tally
    episodes: list[Episode]  # worst first
    judged: bool  # the file has enough tokens for a verdict
    compared: bool  # and so has the baseline
    coarse: bool  # it was judged by whole windows
    overflow: Array  # [CAPACITY_FACTORS] over all layers
    miss_curve: Array  # [E + 1]
    miss_stride: int  # the curve rests on one step in so many


def scan(recording: Recording, options: ScanOptions, pinned: Baseline | None = None) -> Scan:
    model = recording.model
    layers = len(model.layers)
    placement = Placement.in_order(layers, model.experts, options.devices) if options.devices else None
    in_order, whole = (Judge(model, options.profile, options.limits, pinned) for _ in range(2))
    history = EpisodeLog(in_order, recording.tokens * recording.stepwise, placement)
    curve = MissCurve(layers, model.experts, window=None)
    beyond = np.zeros(len(CAPACITY_FACTORS))
    for steps in recording.steps(options.step_tokens) if recording.stepwise else ():
        curve.feed(steps)
        routes = np.einsum("sle->sl", steps.counts).astype(np.int64)  # A trace's type of count can hold this sum.
        beyond += [overflow_routes(steps.counts, routes, factor).sum() for factor in CAPACITY_FACTORS]
        for block in steps.blocks(history.block_tokens):
            history.add(Tally.of(block, options.capacity_factor))
    history.finish()
    total = placed(history.total if recording.stepwise else recording.tally(), placement)
    whole.feed(total)
    if pinned:
        # One window of mixed traffic differs from the mean of it all, so between files only the wholes can drift.
        history.episodes.pop("drift", None)
    # The sum of a healthy stretch and a collapsed one looks like a lesser fault.
    broken = {
        layer
        for held in history.episodes.values()
        if held.verdict.severity == "critical"
        for layer in held.verdict.layers
    }
    overall = {verdict.condition: Episode(verdict) for verdict in whole.verdicts if not broken >= set(verdict.layers)}
    episodes = overall | history.episodes
    return Scan(
        total,
        [episodes[name] for name in CONDITIONS if name in episodes],
        whole.judged,
        whole.ready,
        history.coarse,
        ratio(beyond, history.total.counts.sum()),
        curve.ratios(),
        curve.stride if recording.stepwise else 1,
    )
