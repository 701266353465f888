"""Work that waits for the engine, as generators that the control loop advances, and the steps that all of it shares."""

import math
import secrets
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import numpy as np

from moescope.api.control import JobState, JobStatus
from moescope.control.changes import Change
from moescope.control.reconciler import Reconciler
from moescope.errors import MoescopeError
from moescope.exchange.tuning import DryRun
from moescope.routing.actions import ROUTER_ACTIONS
from moescope.routing.measures import elbi, layer_mean, mean_entropy, ratio
from moescope.routing.steps import Array
from moescope.routing.tally import Tally
from moescope.routing.tuning import Forecast, Tuning
from moescope_rebalance import bias, temperature

T = TypeVar("T")
Waiting = Generator[tuple[JobState, str], None, T]  # yields the job's state, and what it waits for

SAMPLE_SECONDS = 5.0  # After this long a slow engine answers a dry run from the tokens that it has.
GIVE_UP_SECONDS = 600.0
_TOKENS_WITH_A_SAMPLE = 1024  # The hook samples logits at least this often, where it can see them.
_TOO_LITTLE_TRAFFIC = (
    "nothing has changed yet. The engine has had too little traffic to try this on; "
    f"the agent goes on waiting for up to {GIVE_UP_SECONDS / 60:g} minutes."
)
_HOW_TO_FORCE = {"manual": "; add --force to go ahead", "config": "; set `controller.force` to go ahead"}


class Job:
    def __init__(self, work: Callable[["Job"], Waiting[None]]) -> None:
        self.id = secrets.token_hex(8)
        self.state: JobState = "pending"
        self.error = self.waiting = ""
        self.lines: list[str] = []
        self.figures: dict[str, dict[str, float]] = {}
        self._work = work(self)
        self.advance()

    @property
    def running(self) -> bool:
        return self.state not in ("done", "failed")

    def advance(self) -> None:
        if not self.running:
            return
        try:
            self.state, self.waiting = next(self._work, ("done", ""))
        except MoescopeError as error:
            self.state, self.error = "failed", str(error)
        except Exception as error:
            self.state, self.error = "failed", repr(error)
            raise

    def cancel(self, why: str) -> None:
        if self.running:
            self._work.close()
            self.state, self.error = ("done", "") if self.state == "measuring" else ("failed", why)

    def status(self) -> JobStatus:
        known = {
            name: {signal: value for signal, value in column.items() if math.isfinite(value)}
            for name, column in self.figures.items()
        }
        return JobStatus(self.id, self.state, self.error, list(self.lines), known, self.waiting * self.running)


def dry_run(
    reconciler: Reconciler,
    candidates: Sequence[Tuning],
    patience: float = SAMPLE_SECONDS,
    give_up: float = GIVE_UP_SECONDS,
) -> Waiting[Forecast]:
    """Has the engine try the candidates on its next tokens. A dry run that is under way waits for this one."""
    channel, window = reconciler.channel, reconciler.engine.window
    if reconciler.wanted.paused:
        raise MoescopeError("the hook is paused, so there is nothing to try it on; run `rebalance --resume`")
    if window.tokens.max() > _TOKENS_WITH_A_SAMPLE and not window.sampled.any():
        raise MoescopeError("the engine does not show its router's logits, so nothing can be tried dry")
    if why := channel.refusal("dry_run"):
        raise MoescopeError(why)
    routers = tuple(candidate.only(*ROUTER_ACTIONS) for candidate in candidates)
    asked = DryRun(secrets.token_hex(8), routers, reconciler.settings().controller.sample_tokens, patience)
    deadline = time.monotonic() + give_up
    channel.dry_runs.append(asked)
    try:
        reconciler.commit()
        while (forecast := channel.forecast(asked)) is None:
            if why := channel.refusal("dry_run") or reconciler.write_error:
                raise MoescopeError(why)
            if time.monotonic() > deadline:
                raise MoescopeError(f"the engine had too little traffic for a dry run in {give_up:.0f} s")
            yield "sampling", _TOO_LITTLE_TRAFFIC
        return forecast
    finally:
        channel.dry_runs.remove(asked)
        reconciler.commit()


def apply(reconciler: Reconciler, changes: Sequence[Change], *, force: bool = False) -> Waiting[list[str]]:
    """The one way in for a person, the config and the controller. Returns what it had to try first, in words.

    It waits until the engine has the changes. Once they are sent, they stay wanted even if the job is cancelled.
    """
    reconciler.channel.require([change.action for change in changes])
    tried = [] if force else (yield from _guard(reconciler, changes))
    reconciler.add(*changes)
    while True:
        if error := next((change.error for change in changes if change.error), None):
            raise MoescopeError(f"the change was withdrawn: {error}")
        # Only a person is kept waiting for idle ranks.
        if all(change.applied for change in changes) and not (changes[0].source == "manual" and reconciler.pending):
            return tried
        yield "pending", _progress(reconciler)


def _guard(reconciler: Reconciler, changes: Sequence[Change]) -> Waiting[list[str]]:
    """Refuses a temperature or a cool-down that would upset a router whose choice it changes."""
    model, source = reconciler.engine.model, changes[0].source
    risky = [change for change in changes if {"tau", "cooldown"} & set(change.tuning.actions)]
    if not (model.corrected and risky):
        return []
    reconciler.guarded += changes
    try:
        while source == "config" and reconciler.wanted.paused:  # The config asks only once, so it waits for good.
            yield "sampling", ""
        changed = reconciler.wanted
        for change in changes:  # On top of everything, even where a person's change hides them for now.
            changed = changed.taking(change.action, change.tuning, model)
        candidates = temperature.guard_candidates(reconciler.wanted, changed)
        forecast = yield from dry_run(
            reconciler, candidates, give_up=math.inf if source == "config" else GIVE_UP_SECONDS
        )
    finally:
        reconciler.guarded = [change for change in reconciler.guarded if change not in changes]
    harmful, figures = temperature.harm(forecast, np.isin(model.layers, risky[0].tuning.layers))
    if harmful:
        raise MoescopeError(f"nothing has changed: {figures}{_HOW_TO_FORCE.get(source, '')}")
    return [f"Tried first, since {figures}."]


def measure(
    reconciler: Reconciler, tokens: float, patience: float = math.inf, give_up: float = GIVE_UP_SECONDS
) -> Waiting[Tally]:
    """The next `tokens`; after `patience` seconds any will do, and after `give_up` seconds none."""
    start, started = reconciler.engine.totals(), time.monotonic()
    while True:
        seen, waited = reconciler.engine.totals() - start, time.monotonic() - started
        if seen.tokens.max() >= (tokens if waited < patience else 1) or waited >= give_up:
            return seen
        yield "measuring", ""


def try_biases(
    reconciler: Reconciler, tokens: int, patience: float, bound: float, **aim: Any
) -> Waiting[tuple[list[Tuning], Forecast]]:
    """Waits for `tokens` of load under the present tuning, and tries `bias.candidates` for it."""
    # A dry run is the wait, since it refuses where no traffic can come.
    if reconciler.recent().tokens.max() < tokens:
        yield from dry_run(reconciler, [reconciler.wanted], patience)
    tried = bias.candidates(reconciler.engine.model, reconciler.wanted, reconciler.recent().counts, bound, **aim)
    return tried, (yield from dry_run(reconciler, tried, patience))


def signals(tally: Tally, rows: Array | slice = slice(None)) -> dict[str, float]:
    """The figures that actions move. ELBI and entropy are means over `rows` [L]."""
    return {
        "tokens": float(tally.tokens.max()),
        "elbi": layer_mean(elbi(tally.counts)[rows]),
        "entropy": layer_mean(mean_entropy(tally)[rows]),
        "cache_miss": float(ratio(tally.cache_misses.sum(), tally.cache_lookups.sum())),
        "dropped": float(ratio(tally.dropped.sum(), tally.droppable.sum())),
    }


def _progress(reconciler: Reconciler) -> str:
    ranks = len(reconciler.channel.reports)
    if 0 < (done := ranks - len(reconciler.channel.lagging(reconciler.wanted.digest))) < ranks:
        return (
            f"in force on {done} of {ranks} ranks. Each of the others is idle, and takes this up before its next step."
        )
    return "not in force yet. The engine is idle or in a long step, and takes this up before its next."
