"""An action as a generator that the control loop advances on every tick, and the waits that all actions share."""

from __future__ import annotations

import math
import secrets
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from moescope.control.changes import Change
from moescope.control.channel import Link
from moescope.errors import MoescopeError
from moescope.exchange.tuning import DryRun
from moescope.routing.measures import Measures, layer_mean, ratio
from moescope.routing.steps import Array
from moescope.routing.tally import Tally
from moescope.routing.tuning import ROUTER_ACTIONS, Tuning
from moescope_rebalance.router import Forecast

T = TypeVar("T")
Waiting = Generator[str, None, T]  # yields what it waits for: "sampling", "pending" or "measuring"

SAMPLE_SECONDS = 5.0  # After this long a slow engine answers a dry run from the tokens that it has.
GIVE_UP_SECONDS = 600.0


class Job:
    def __init__(self, work: Callable[[Job], Waiting[None]]) -> None:
        self.id = secrets.token_hex(8)
        self.state = "pending"  # as in Waiting, or "done" or "failed"
        self.error = ""
        self.lines: list[str] = []  # for the person who asked; it only grows
        self.figures: dict[str, dict[str, float]] = {}  # by column, then by signal
        self._work = work(self)

    @property
    def running(self) -> bool:
        return self.state not in ("done", "failed")

    def advance(self) -> None:
        try:
            self.state = next(self._work, "done")
        except MoescopeError as error:
            self.state, self.error = "failed", str(error)
        except Exception as error:
            self.state, self.error = "failed", repr(error)
            raise

    def cancel(self, why: str) -> None:
        if self.running:
            self._work.close()
            self.state, self.error = ("done", "") if self.state == "measuring" else ("failed", why)

    def describe(self) -> dict[str, Any]:
        known = {
            name: {signal: value for signal, value in column.items() if math.isfinite(value)}
            for name, column in self.figures.items()
        }
        return {"id": self.id, "state": self.state, "error": self.error, "lines": list(self.lines), "figures": known}


def dry_run(link: Link, candidates: Sequence[Tuning], patience: float = SAMPLE_SECONDS) -> Waiting[Forecast]:
    """Has the engine's shadow router try the candidates on its next tokens."""
    window = link.engine.window
    if link.wanted.paused:
        raise MoescopeError("the hook is paused, so there is nothing to try it on; run `rebalance --resume`")
    if window.tokens.max() > 1024 and not window.sampled.any():
        raise MoescopeError("the engine does not show its router's logits, so nothing can be tried dry")
    routers = tuple(candidate.only(*ROUTER_ACTIONS) for candidate in candidates)
    trial = DryRun(secrets.token_hex(8), routers, link.settings().controller.sample_tokens, patience)
    deadline = time.monotonic() + GIVE_UP_SECONDS
    try:
        while time.monotonic() < deadline:
            if why := link.refusal("dry_run"):
                raise MoescopeError(why)
            if link.trial is not trial:
                link.ask(trial)
            reports = [state.reports.get("forecast") for state in link.engine.ranks]
            ours = [report for report in reports if isinstance(report, dict) and report.get("id") == trial.id]
            if error := next((report["error"] for report in ours if "error" in report), None):
                raise MoescopeError(f"the dry run failed in the engine: {error}")
            layers = link.engine.model.layers
            if {layer for report in ours for layer in report["layers"]} == set(layers):
                return Forecast.of(ours, layers)
            yield "sampling"
    finally:
        if link.trial is trial:
            link.ask(None)
    raise MoescopeError(f"the engine had too little traffic for a dry run in {GIVE_UP_SECONDS:.0f} s")


def apply(link: Link, *changes: Change) -> Waiting[None]:
    """Waits until every rank has taken up the changes. They stay wanted if the job is cancelled."""
    link.add(*changes)
    while not all(change.confirmed for change in changes):
        if error := next((change.error for change in changes if change.error), None):
            raise MoescopeError(f"nothing has changed: {error}")
        yield "pending"


def measure(link: Link, tokens: int, patience: float, give_up: float = GIVE_UP_SECONDS) -> Waiting[Tally]:
    """The next `tokens`; after `patience` seconds any will do, and after `give_up` seconds none."""
    start, started = link.engine.totals(), time.monotonic()
    while True:
        seen, waited = link.engine.totals() - start, time.monotonic() - started
        if seen.tokens.max() >= (tokens if waited < patience else 1) or waited >= give_up:
            return seen
        yield "measuring"


def figures(tally: Tally, top_k: int, rows: Array) -> dict[str, float]:
    """The signals that actions move, as means over `rows` [L]."""
    measures = Measures.of(tally, top_k)
    return {
        "tokens": float(tally.tokens.max()),
        "elbi": layer_mean(measures.elbi[rows]),
        "entropy": layer_mean(measures.router_entropy[rows]),
        "cache_miss": float(ratio(tally.cache_misses.sum(), tally.cache_lookups.sum())),
        "dropped": float(ratio(tally.dropped.sum(), tally.droppable.sum())),
    }
