"""The closed loop: which action a condition calls for, and each action's prediction, change, check and undoing."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from moescope.control.advice import cache_choice, calls
from moescope.control.changes import Change
from moescope.control.channel import Link
from moescope.control.jobs import Job, Waiting, apply, dry_run, figures, measure
from moescope.errors import MoescopeError
from moescope.routing.measures import Measures, elbi, layer_mean, ratio
from moescope.routing.steps import Array
from moescope.routing.tuning import Tuning
from moescope.settings.agent import Settings
from moescope_rebalance import router
from moescope_rebalance.controller import Pacing, delivered, is_worthwhile, limited_tau, steady_elbi

_FLAGS = {"tau": "tau", "bias": "bias", "capacity": "capacity_factor", "cache": "cache_size"}
_OFF_BASELINE = 0.15  # nats, in the mean of the layers that have an automatic temperature
_NEAR_BASELINE = 0.05  # ELBI
_SAMPLE_SECONDS = 10.0  # No one is waiting, and one prompt is a poor sample of the traffic.

Check = Waiting[tuple[bool, str]]  # whether the change has worked, and the figures that say so


def allowed(settings: Settings) -> list[str]:
    return [action for flag, action in _FLAGS.items() if flag in (*settings.auto, "cache")]


class Automatic:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.action = ""  # of the latest job
        self.said: dict[str, str] = {}  # each action's last word
        self.at_budget: set[str] = set()
        self._pacing: dict[str, Pacing] = defaultdict(Pacing)
        self._cures = {
            "cache_size": self._cache,
            "tau": self._tau,
            "capacity_factor": self._capacity,
            "bias": self._bias,
        }

    def held_back(self, action: str) -> str:
        """Why the controller may not take the action now, or else nothing."""
        link = self.link
        if link.wanted.paused:
            return "the hook is paused"
        if link.of("manual", action) or link.of("config", action):
            return "it is set by hand or in the config"
        if action != "cache_size" and link.engine.health.critical:
            return "no setting mends a critical fault"
        if action == "tau" and "cooldown" in link.wanted.actions:
            return "a cool-down is in force"
        return link.refusal(action) or (link.refusal("dry_run") if action in ("tau", "bias") else "")

    def next_job(self, now: float) -> Job | None:
        link, called = self.link, calls(self.link.engine)
        self.at_budget &= {*called, *(change.action for change in link.of("automatic"))}
        for action in (action for action in self._cures if action in allowed(link.settings())):
            layers = {layer for verdict in called.get(action, ()) for layer in verdict.layers}
            if action == "tau":
                layers |= self._overtaken()
            # A bias is reviewed even without a complaint: the traffic that it was fitted on may have gone.
            wanted = layers or (action == "bias" and link.of("automatic", "bias"))
            if self._pacing[action].is_due(now, layers) and wanted and not (link.pending or self.held_back(action)):
                self.action = action
                return Job(partial(self._run, action, layers))
        return None

    def rest(self, seconds: float) -> None:
        for action in self._cures:
            self._pacing[action].rest(time.monotonic(), seconds)

    def _run(self, action: str, layers: set[int], job: Job) -> Waiting[None]:
        link, limits, pacing = self.link, self.link.settings().controller, self._pacing[action]
        try:
            verdict = yield from self._cures[action](np.isin(link.engine.model.layers, list(layers)))
        except MoescopeError as error:
            verdict = str(error)
            pacing.rest(time.monotonic(), limits.review_seconds)
        finally:
            self.rest(limits.pause_seconds)
        if verdict is None:
            self.said.pop(action, None)
            return
        pacing.settle(time.monotonic(), limits.review_seconds, layers)
        if verdict != self.said.get(action):
            link.note(action, "automatic", "stopped", verdict)
        self.said[action] = verdict

    def _act(self, change: Change, check: Callable[[], Check]) -> Waiting[None]:
        """Keeps the change only if the check passes. Earlier ones stay beneath it until then."""
        link, earlier = self.link, self.link.of("automatic", change.action)
        kept, words = False, "it was interrupted before its effect was measured"
        try:
            yield from apply(link, change)
            kept, words = yield from check()
        except MoescopeError as error:
            words = str(error)
        finally:
            if not kept:
                link.drop([change], "rolled_back", words)
        if not kept or change.error:
            raise MoescopeError(f"{change.text} is not in force: {change.error}")
        link.drop([*earlier, *([] if change.tuning.actions else [change])])
        link.note(change.action, "automatic", "verified", f"{change.text}: {words}")

    # Each cure gets the layers [L] that call for it. It returns None after a change, or why it has made none.

    def _tau(self, flagged: Array) -> Waiting[str | None]:
        link, model, limits = self.link, self.link.engine.model, self.link.settings().controller
        target, before = link.engine.health.baseline.entropy, link.wanted
        if not link.engine.health.judge.ready:
            return "there is no baseline yet whose entropy a temperature could restore"
        tau = before.dense(model)[0]
        grid = [Tuning(model.layers, tau * factor) for factor in router.TAU_FACTORS.tolist()]
        forecast = yield from dry_run(link, [Tuning(), *grid], _SAMPLE_SECONDS)
        entropy = forecast.entropy[1:]
        wanted = router.restoring_tau(entropy, target, tau, flagged, model.experts)
        new = limited_tau(wanted, tau, limits.tau_step, limits.tau_limit)
        rows = abs(np.log(new / tau)) > 1e-3
        self.at_budget.discard("tau")
        if not rows.any():
            stuck = (wanted != tau).any()
            return (
                f"tau is at its limit of {limits.tau_limit:g}"
                if stuck
                else "entropy is as near the baseline's as tau takes it"
            )
        moved = layer_mean(router.at_factors(forecast.moved[1:], new / tau))
        if moved > limits.restore_budget:
            self.at_budget.add("tau")
            return f"tau would move {moved:.0%} of routing weight, beyond its budget of {limits.restore_budget:.0%}"
        goal, was = layer_mean(target[rows]), layer_mean(entropy[len(grid) // 2, rows])
        predicted = layer_mean(router.at_factors(entropy, new / tau)[rows])

        def check() -> Check:
            live, old = yield from self._against(before)
            after, without = layer_mean(live.entropy[0, rows]), layer_mean(old.entropy[0, rows])
            worked = delivered(abs(was - goal) - abs(predicted - goal), abs(without - goal) - abs(after - goal))
            return worked, f"entropy is {after:.2f} nats, against {without:.2f} without it and a baseline of {goal:.2f}"

        why = f", to take entropy from {was:.2f} to {predicted:.2f} nats"
        change = Change.of("tau", "automatic", new, model, rows | (new != 1), why)
        yield from self._act(change, check)
        return None

    def _bias(self, flagged: Array) -> Waiting[str | None]:
        link, model, settings = self.link, self.link.engine.model, self.link.settings()
        limits, before = settings.controller, link.wanted
        tau, bias, cooldown = before.dense(model)
        rows = flagged | bias.any(axis=1)
        usual = link.engine.health.baseline.tally.counts if settings.profile == "adaptive" else None
        enough = settings.conditions.elbi if usual is None else layer_mean(elbi(usual)[rows]) - _NEAR_BASELINE
        if (short := limits.verify_tokens - link.recent().tokens.max()) > 0:
            yield from measure(link, short, math.inf)
        excess = router.excess_load(link.recent().counts, usual) * flagged[:, None]
        # Half of today's bias leaves room in the budget for what the traffic needs now.
        starts = (bias, bias / 2) if bias.any() else (bias,)
        steps = [router.bias_candidates(start, excess, limits.bias_limit, limits.bias_step)[:7] for start in starts]
        candidates = np.concatenate([np.zeros_like(bias)[None], *steps])
        candidates[2:] = candidates[2:].clip(bias - limits.bias_step, bias + limits.bias_step)
        forecast = yield from dry_run(
            link, [Tuning(model.layers, tau, each, cooldown) for each in candidates], _SAMPLE_SECONDS
        )
        balance = router.means(steady_elbi(forecast.elbi, forecast.tokens, model.experts, model.top_k)[:, rows])
        moved = router.means(forecast.moved)
        if not np.isfinite(balance).all():
            return "these layers gave no finite logits to fit a bias on"
        for change in link.of("automatic", "bias"):
            change.moved = moved[1]
        blend = router.within_budget(np.minimum(balance, enough), moved, limits.budget)
        self.at_budget = self.at_budget - {"bias"} | ({"bias"} if blend.at_budget else set())
        predicted, cost = float(blend.weights @ balance), float(blend.weights @ moved)
        if bias.any() and not blend.weights[1:].any():
            link.drop(link.of("automatic", "bias"), "lapsed", "the traffic no longer gains from it")
            return None
        if not is_worthwhile(min(predicted, enough) - balance[1], moved[1], limits.budget):
            if blend.at_budget:
                return f"the bias has reached its budget, which is to move {limits.budget:.1%} of routing weight"
            return f"a bias within {limits.bias_limit:g} has no more balance to give"

        def check() -> Check:
            live, old = yield from self._against(before)
            after, without = (
                layer_mean(steady_elbi(each.elbi[0], each.tokens, model.experts, model.top_k)[rows])
                for each in (live, old)
            )
            # A cut back into the budget is not meant to gain.
            worked = moved[1] > limits.budget or delivered(predicted - balance[1], after - without)
            return worked, f"ELBI is {after:.3f}, against {without:.3f} without it"

        why = f", to take ELBI from {balance[1]:.3f} to {predicted:.3f} by moving {cost:.1%} of routing weight"
        change = Change.of("bias", "automatic", np.tensordot(blend.weights, candidates, 1), model, rows, why)
        change.moved = cost
        yield from self._act(change, check)
        return None

    def _cache(self, flagged: Array) -> Waiting[str | None]:
        link = self.link
        if (found := cache_choice(link.engine, link.settings())) is None:
            return "there are no steps to predict the cache's misses from"
        cache, choice = found
        if choice.size <= cache.size:
            limit = {"maximum": "its maximum", "memory": "the free memory"}.get(choice.limit or "")
            return (
                f"the cache needs {choice.needed} experts a layer, beyond {limit}"
                if limit
                else "the cache is large enough"
            )
        was = float(link.engine.misses.ratios()[cache.size])
        why = f", to take misses from {was:.1%} to {choice.miss_ratio:.1%}"
        change = Change.of("cache_size", "automatic", choice.size, link.engine.model, why=why)
        yield from self._act(change, partial(self._fell, "cache_miss", "miss the cache", was, choice.miss_ratio))
        return None

    def _capacity(self, flagged: Array) -> Waiting[str | None]:
        link, limits = self.link, self.link.settings().controller
        if (short := limits.verify_tokens - link.recent().tokens.max()) > 0:
            yield from measure(link, short, math.inf)
        factor = link.engine.latest.reports.get("capacity_factor")
        dropped = Measures.of(link.recent(), link.engine.model.top_k).overflow_dropped
        if not (isinstance(factor, int | float) and (dropped > link.settings().conditions.overflow).any()):
            return "few routes are dropped now"
        if factor >= limits.capacity_limit:
            return f"the capacity factor is at its limit of {limits.capacity_limit:g}"
        new, was = round(min(factor * limits.capacity_step, limits.capacity_limit), 3), layer_mean(dropped)
        change = Change.of("capacity_factor", "automatic", new, link.engine.model, why=f", against {was:.1%} dropped")
        # Even if all of the overflow is on one expert, more capacity saves this much of it.
        saved = min(was, (new - factor) / link.engine.model.experts)
        yield from self._act(change, partial(self._fell, "dropped", "are dropped", was, was - saved))
        return None

    def _against(self, before: Tuning) -> Waiting[tuple[router.Forecast, router.Forecast]]:
        """What the engine does now, and what the settings `before` would have made of the same traffic."""
        engine, start = self.link.engine, self.link.engine.totals()
        old = yield from dry_run(self.link, [before], math.inf)
        while not (seen := self.link.engine.totals() - start).tokens.any():
            yield "measuring"
        live = Measures.of(seen, engine.model.top_k)
        return router.Forecast(live.elbi[None], live.router_entropy[None], old.moved, seen.tokens), old

    def _fell(self, signal: str, verb: str, was: float, predicted: float) -> Check:
        model = self.link.engine.model
        seen = yield from measure(self.link, self.link.settings().controller.verify_tokens, 30)
        after = figures(seen, model.top_k, np.ones(len(model.layers), bool))[signal]
        if math.isnan(after):
            return False, "there was no traffic to measure its effect on"
        return delivered(was - predicted, was - after), f"{after:.1%} of routes {verb}, against {was:.1%} before"

    def _overtaken(self) -> set[int]:
        """The layers of an automatic temperature whose fault has gone. The fixed profile has no verdict for that."""
        engine, changes = self.link.engine, self.link.of("automatic", "tau")
        if not changes:
            return set()
        rows = self.link.wanted.dense(engine.model)[0] != 1
        window = engine.health.judge.window
        off = ratio(window.entropy, window.entropy_weight) - engine.health.baseline.entropy
        return set(changes[-1].tuning.layers) if abs(layer_mean(off[rows])) > _OFF_BASELINE else set()
