"""Reads a recording for all that the report needs. Its memory does not depend on the recording's length."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from moescope.formats import STEP_TOKENS, Recording
from moescope.health.baseline import Baseline
from moescope.health.evidence import BUCKETS
from moescope.health.judge import Judge
from moescope.health.rules import BY_REFERENCE, BY_THEMSELVES
from moescope.health.stretches import GRAIN_TOKENS, stretches
from moescope.health.verdict import CONDITIONS, Verdict
from moescope.report.course import Course
from moescope.report.episodes import EpisodeLog, placed
from moescope.routing.cache import MissCurve
from moescope.routing.measures import ratio
from moescope.routing.placement import Placement
from moescope.routing.steps import Array, Steps
from moescope.routing.tally import CAPACITY_FACTOR, Tally, overflow_routes
from moescope.settings.conditions import ConditionSettings, Profile

CAPACITY_FACTORS = (1.0, 1.25, 1.5, 2.0, 3.0, 4.0)
FINE_WINDOWS = 64  # A trace up to this long is judged in steps of one bucket.
JOINED_WINDOWS = 8  # In a longer one, up to so many consecutive windows that route alike are judged as one.


@dataclass(frozen=True)
class ScanOptions:
    profile: Profile
    limits: ConditionSettings
    capacity_factor: float = CAPACITY_FACTOR
    step_tokens: int = STEP_TOKENS
    devices: int | None = None  # that hold the experts in order
    with_course: bool = False


@dataclass(frozen=True)
class Scan:
    tally: Tally
    episodes: list[Verdict]  # worst first, and then in their order
    overflowed: set[str]  # the conditions whose last episode stands for several
    judged: bool  # the file has enough tokens for a verdict
    compared: bool  # and so has the baseline
    coarse: bool  # it was judged by whole steps and windows
    routed_until: Array  # [L] tokens gone by at the end of the last step in which each layer had a route
    overflow: Array  # [CAPACITY_FACTORS] over all layers
    miss_curve: Array  # [E + 1]
    miss_stride: int  # the curve rests on one step in so many
    course: Course | None


def scan(recording: Recording, options: ScanOptions, pinned: Baseline | None = None) -> Scan:
    model, limits = recording.model, options.limits
    layers = len(model.layers)
    placement = Placement.in_order(layers, model.experts, options.devices) if options.devices else None
    in_order, whole = (Judge(model, options.profile, limits, pinned) for _ in range(2))
    history, curve = EpisodeLog(in_order, placement), MissCurve(layers, model.experts, window=None)
    total, beyond, routed_until = Tally.zeros(layers, model.experts), np.zeros(len(CAPACITY_FACTORS)), np.zeros(layers)
    coarse = recording.stepwise and recording.tokens > FINE_WINDOWS * limits.window_tokens
    bucket = limits.window_tokens // BUCKETS
    window = limits.window_tokens
    grain, longest = (window, JOINED_WINDOWS * window) if coarse else (GRAIN_TOKENS, window // 2)
    # The `fixed` profile judges modelled overflow, so it must see the steps that were asked for.
    judged_step = options.step_tokens if options.profile == "fixed" else STEP_TOKENS if coarse else bucket

    course = Course(model, recording.tokens) if options.with_course and recording.stepwise else None

    def judge(steps: Steps) -> None:
        if course:
            course.add(steps)
        for stretch in stretches(steps, limits, grain, longest):
            history.add(Tally.of(stretch, options.capacity_factor if options.profile == "fixed" else None))

    done = 0
    for steps in recording.steps(options.step_tokens) if recording.stepwise else ():
        curve.feed(steps)
        routes = np.einsum("sle->sl", steps.counts).astype(np.int64)  # A trace's type of count can hold this sum.
        beyond += [overflow_routes(steps.counts, routes, factor).sum() for factor in CAPACITY_FACTORS]
        total += Tally.of(steps, options.capacity_factor)
        ends = np.minimum((done + 1 + np.arange(len(steps))) * options.step_tokens, recording.tokens)
        routed_until, done = np.maximum(routed_until, (ends[:, None] * (routes > 0)).max(axis=0)), done + len(steps)
        if judged_step == options.step_tokens:
            judge(steps)
    for steps in recording.steps(judged_step) if recording.stepwise and judged_step != options.step_tokens else ():
        judge(steps)
    total = placed(total if recording.stepwise else recording.tally(), placement)
    whole.feed(total)
    # One window of mixed traffic differs from the mean of it all, so between files only the wholes can drift.
    episodes = [episode for episode in history.episodes if not (pinned and episode.condition == "drift")]
    episodes += _of_the_whole(whole.verdicts, episodes)
    return Scan(
        total,
        sorted(episodes, key=lambda episode: list(CONDITIONS).index(episode.condition)),
        history.overflowed,
        whole.judged or any(episode.severity != "info" for episode in episodes),
        whole.ready,
        coarse,
        routed_until,
        ratio(beyond, total.counts.sum() * recording.stepwise),
        curve.ratios(),
        curve.stride if recording.stepwise else 1,
        course,
    )


def _of_the_whole(verdicts: list[Verdict], episodes: list[Verdict]) -> list[Verdict]:
    """What only the sum of all tokens shows. A collapse that is summed with healthy tokens looks like less."""
    broken = {layer for episode in episodes if episode.severity == "critical" for layer in episode.layers}
    known = {episode.condition for episode in episodes}
    if known & (BY_THEMSELVES | BY_REFERENCE).keys():
        known.add("drift")  # The fault has moved the load.
    return [
        replace(verdict, tokens=None, detected=None)
        for verdict in verdicts
        if verdict.condition not in known and not broken >= set(verdict.layers)
    ]
