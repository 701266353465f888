"""The closed loop: it gathers what each action's `propose` and `verify` need, and carries out what they say."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from moescope.control.advice import cache_choice, needed_actions
from moescope.control.changes import Change
from moescope.control.jobs import Job, Waiting, apply, dry_run, measure, signals, try_biases
from moescope.control.reconciler import Reconciler
from moescope.errors import MoescopeError
from moescope.routing.actions import ACTIONS
from moescope.routing.measures import elbi, mean_entropy, ratio
from moescope.routing.steps import Array
from moescope.routing.tuning import Forecast, Tuning
from moescope.settings.agent import Settings
from moescope_rebalance import bias, cache, capacity, temperature
from moescope_rebalance.decision import NoChange, Proposal, Verification
from moescope_rebalance.pacing import Pacing

# What changes no output is first, and what costs quality last.
_ORDER = ("cache_size", "tau", "capacity_factor", "bias")
_SAMPLE_SECONDS = 10.0  # No one is waiting, and one prompt is a poor sample of the traffic.
_MEASURE_SECONDS = 30.0
_MAX_RETRY_SECONDS = 30.0  # between dry runs of a temperature that seems to overshoot, and turns out to be needed


def allowed(settings: Settings) -> list[str]:
    return [name for name, action in ACTIONS.items() if action.auto in (*settings.auto, "cache")]


class Controller:
    """Runs one job at a time."""

    def __init__(self, reconciler: Reconciler) -> None:
        self.job: Job | None = None
        self.stopped: dict[str, str] = {}  # why each action's last job changed nothing
        self.at_budget: set[str] = set()
        self._reconciler = reconciler
        self._action = ""  # of the job
        self._pacing: dict[str, Pacing] = defaultdict(Pacing)
        self._retry_at, self._retry_seconds = 0.0, 1.0
        self._others: list[Change] = []

    def tick(self, now: float, *, frozen: bool, may_start: bool) -> None:
        reconciler, may = self._reconciler, allowed(self._reconciler.settings())
        unwanted = [change for change in reconciler.changes.of("automatic") if change.action not in may]
        reconciler.drop(unwanted, "lapsed", "it is no longer in `auto`")
        others = [change for change in reconciler.changes.all if change.source != "automatic"]
        if others != self._others:  # Their effect would be taken for the job's own.
            self._others = others
            self.rest(reconciler.settings().controller.pause_seconds)
            self.cancel()
        if frozen or self._action not in may:
            self.cancel()
        if self.job and self.job.running:
            self.job.advance()
        elif not frozen and may_start:
            self._start(now, may)

    def cancel(self) -> None:
        if self.job:
            self.job.cancel("it was interrupted")

    def rest(self, seconds: float) -> None:
        for action in _ORDER:
            self._pacing[action].rest(time.monotonic(), seconds)

    def held_back(self, action: str, *, withdrawing: bool = False) -> str:
        """Why the controller may not take the action now, or else nothing."""
        reconciler, channel = self._reconciler, self._reconciler.channel
        if reconciler.wanted.paused:
            return "the hook is paused"
        if not withdrawing:
            if reconciler.changes.of("manual", action) or reconciler.changes.of("config", action):
                return "it is set by hand or in the config"
            if action != "cache_size" and reconciler.engine.health.critical:
                return "no action mends a critical fault"
        if action == "tau" and "cooldown" in reconciler.wanted.actions:
            return "a cool-down is in force"
        return channel.refusal(action) or (channel.refusal("dry_run") if ACTIONS[action].router else "")

    def _start(self, now: float, may: list[str]) -> None:
        reconciler, needed = self._reconciler, needed_actions(self._reconciler.engine)
        own = {change.action for change in reconciler.changes.of("automatic")}
        self.at_budget &= {*needed, *own}
        if not reconciler.settled:
            return
        layers = {action: {layer for verdict in needed.get(action, ()) for layer in verdict.layers} for action in may}
        # A temperature whose fault has gone harms a healthy model, so no pause or earlier failure holds this back.
        overshooting = self._overshooting(layers["tau"]) if "tau" in own else set()
        if not overshooting:
            self._retry_at, self._retry_seconds = now, 1.0
        elif now >= self._retry_at and not self.held_back("tau", withdrawing=True):
            self._action, self.job = "tau", Job(partial(self._withdraw_tau, overshooting))
            return
        for action in filter(may.__contains__, _ORDER):
            # A bias is reviewed even without a complaint: the traffic that it was fitted on may have gone.
            wanted = layers[action] or (action == "bias" and action in own)
            if self._pacing[action].is_due(now, layers[action]) and wanted and not self.held_back(action):
                self._action, self.job = action, Job(partial(self._run, action, layers[action]))
                return

    def _overshooting(self, flagged: set[int]) -> set[int]:
        reconciler = self._reconciler
        health, layers = reconciler.engine.health, reconciler.engine.model.layers
        if reconciler.changes.of("manual", "tau") or reconciler.changes.of("config", "tau"):
            return set()
        tau, entropy = reconciler.wanted.dense(reconciler.engine.model)[0], mean_entropy(health.judge.window)
        rows = temperature.overshooting(tau, entropy, health.baseline.entropy, np.isin(layers, list(flagged)))
        return set(np.array(layers)[rows].tolist())

    def _withdraw_tau(self, layers: set[int], _: Job) -> Waiting[None]:
        try:
            decision = yield from self._propose_tau(np.isin(self._reconciler.engine.model.layers, list(layers)))
            if isinstance(decision, Proposal) and decision.withdraws:
                yield from self._carry_out("tau", decision)
        finally:
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)

    def _run(self, action: str, layers: set[int], _: Job) -> Waiting[None]:
        reconciler, limits, pacing = self._reconciler, self._reconciler.settings().controller, self._pacing[action]
        proposers: dict[str, Callable[[Array], Waiting[Proposal | NoChange]]] = {
            "cache_size": self._propose_cache_size,
            "tau": self._propose_tau,
            "capacity_factor": self._propose_capacity_factor,
            "bias": self._propose_bias,
        }
        try:
            decision = yield from proposers[action](np.isin(reconciler.engine.model.layers, list(layers)))
            self.at_budget = self.at_budget - {action} | ({action} if decision.at_budget else set())
            if isinstance(decision, Proposal):
                yield from self._carry_out(action, decision)
                self.stopped.pop(action, None)
                return
            why = decision.reason
            for change in reconciler.changes.of("automatic", action) if math.isfinite(decision.moved) else ():
                change.moved = decision.moved
        except MoescopeError as error:
            why = str(error)
            pacing.rest(time.monotonic(), limits.review_seconds)
        finally:
            self.rest(limits.pause_seconds)
        pacing.settle(time.monotonic(), limits.review_seconds, layers)
        if why != self.stopped.get(action):
            reconciler.note(action, "automatic", "stopped", why)
        self.stopped[action] = why

    def _carry_out(self, action: str, proposal: Proposal) -> Waiting[None]:
        """Keeps a change only if it is verified. Earlier ones stay beneath it until then."""
        reconciler, before = self._reconciler, self._reconciler.wanted
        earlier = reconciler.changes.of("automatic", action)
        if proposal.withdraws and np.all(proposal.value == ACTIONS[action].neutral):
            reconciler.drop(earlier, "lapsed", proposal.reason)
            return
        change = Change.of(action, "automatic", proposal.value, reconciler.engine.model, proposal.rows)
        change.text, change.moved = f"{change.text}, {proposal.reason}", proposal.moved
        if proposal.withdraws:
            reconciler.add(change)
            reconciler.drop(earlier)
            return
        verification = Verification(False, "it was interrupted before its effect was measured")
        try:
            yield from apply(reconciler, [change])
            verification = yield from self._verify(action, proposal, before)
        except MoescopeError as error:
            verification = Verification(False, str(error))
        finally:
            if not verification.worked:
                reconciler.drop([change], "rolled_back", verification.text)
        if not verification.worked or change.error:
            raise MoescopeError(f"{change.text} was not kept: {change.error or verification.text}")
        reconciler.drop(earlier)
        reconciler.note(action, "automatic", "verified", f"{change.text}: {verification.text}")

    def _verify(self, action: str, proposal: Proposal, before: Tuning) -> Waiting[Verification]:
        reconciler, engine, start = self._reconciler, self._reconciler.engine, self._reconciler.engine.totals()
        if not ACTIONS[action].router:
            seen = yield from measure(reconciler, reconciler.settings().controller.verify_tokens, _MEASURE_SECONDS)
            verify, signal = (cache.verify, "cache_miss") if action == "cache_size" else (capacity.verify, "dropped")
            return verify(proposal, signals(seen)[signal])
        # What the engine does now is compared with what the old tuning would have made of the same traffic.
        without = yield from dry_run(reconciler, [before], math.inf)
        while not (seen := engine.totals() - start).tokens.any():
            yield "measuring", ""
        if action == "tau":
            return temperature.verify(proposal, engine.health.baseline.entropy, mean_entropy(seen), without.entropy[0])
        live = Forecast(elbi(seen.counts)[None], mean_entropy(seen)[None], without.moved, seen.tokens)
        return bias.verify(proposal, live, without, engine.model)

    # Each of these gets the layers [L] that need its action.

    def _propose_tau(self, flagged: Array) -> Waiting[Proposal | NoChange]:
        reconciler, limits, in_force = self._reconciler, self._reconciler.settings().controller, self._reconciler.wanted
        model, health = reconciler.engine.model, reconciler.engine.health
        if not health.judge.ready:
            return NoChange("there is no baseline yet whose entropy a temperature could restore")
        forecast = yield from dry_run(reconciler, temperature.candidates(model, in_force), _SAMPLE_SECONDS)
        bounds = {"step": limits.tau_step, "limit": limits.tau_limit, "budget": limits.restore_budget}
        tau, target = in_force.dense(model)[0], health.baseline.entropy
        return temperature.propose(forecast, tau, target, flagged, model.experts, **bounds)

    def _propose_bias(self, flagged: Array) -> Waiting[Proposal | NoChange]:
        reconciler, model, settings = self._reconciler, self._reconciler.engine.model, self._reconciler.settings()
        limits, rows = settings.controller, flagged | reconciler.wanted.dense(model)[1].any(axis=1)
        target = reconciler.engine.health.baseline.tally.counts if settings.profile == "adaptive" else None
        enough = settings.conditions.elbi if target is None else bias.enough_elbi(target, rows)
        yield from self._enough_traffic()
        aim = {"target": target, "flagged": flagged, "step": limits.bias_step}
        tried, forecast = yield from try_biases(
            reconciler, limits.verify_tokens, _SAMPLE_SECONDS, limits.bias_limit, **aim
        )
        return bias.propose(tried, forecast, rows, model, enough=enough, budget=limits.budget)

    def _propose_cache_size(self, flagged: Array) -> Waiting[Proposal | NoChange]:
        yield from ()  # The miss curve needs no dry run.
        engine = self._reconciler.engine
        status, choice = engine.latest.reports.cache, cache_choice(engine, self._reconciler.settings())
        return cache.propose(choice, engine.misses.ratios(), status.size if status else 0)

    def _propose_capacity_factor(self, flagged: Array) -> Waiting[Proposal | NoChange]:
        yield from self._enough_traffic()
        engine, settings, recent = self._reconciler.engine, self._reconciler.settings(), self._reconciler.recent()
        limits = settings.controller
        bounds = {
            "tolerated": settings.conditions.overflow,
            "step": limits.capacity_step,
            "limit": limits.capacity_limit,
        }
        dropped = ratio(recent.dropped, recent.droppable)
        return capacity.propose(engine.latest.reports.capacity_factor, dropped, engine.model.experts, **bounds)

    def _enough_traffic(self) -> Waiting[None]:
        short = self._reconciler.settings().controller.verify_tokens - self._reconciler.recent().tokens.max()
        if short > 0:
            yield from measure(self._reconciler, short)
