"""Moves one engine's experts, for a person or in the loop, and then measures the balance and checks the model."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from functools import partial

import numpy as np

from moescope.api.check import FAILING
from moescope.api.control import NOBODY, Author, InForce
from moescope.api.placement import BalancerStatus, PlacementRequest
from moescope.control.advice import needed_actions
from moescope.control.checks.checker import Checker
from moescope.control.jobs import Job, Waiting, measure
from moescope.control.placement.channel import BalancerChannel
from moescope.control.placement.planning import start_review
from moescope.control.reconciler import Reconciler
from moescope.errors import MoescopeError
from moescope.routing.measures import balancedness
from moescope.routing.placement import Placement, fault_of
from moescope.routing.steps import Array
from moescope_rebalance.placement.review import MIN_SAMPLES
from moescope_rebalance.placement.verdict import balance, copies

ACTION = "placement"

_MEASURE_SECONDS = (10.0, 20.0)  # until any tokens will do, and until none
_CHECK_SECONDS = 120.0  # A check waits in the engine's queue like any request.
_WAITING = "not in force yet. The engine moves its experts between steps, so it needs traffic for that."


class Placer:
    """Runs one job at a time. Call it under the monitor's lock."""

    def __init__(self, reconciler: Reconciler, checker: Checker) -> None:
        self.channel = BalancerChannel(reconciler.engine, reconciler.settings().folder)
        self.stopped = ""  # why the last review moved nothing
        self._reconciler = reconciler
        self._checker = checker
        self._job: Job | None = None
        self._job_is_automatic = False
        self._reviewed_at = self._rest_until = -math.inf

    @property
    def automatic(self) -> bool:
        return ACTION in self._reconciler.settings().auto

    @property
    def held_back(self) -> str:
        """Why the controller may not move experts now, or else nothing."""
        worst = self._checker.describe().worst
        if self._reconciler.engine.health.critical or (worst and worst.verdict in FAILING):
            return "no expert is moved while the model is at fault"
        return self.channel.refusal

    @property
    def pending(self) -> str:
        """What this agent has ordered and the ranks have yet to do, or else nothing."""
        order = self.channel.order
        with suppress(MoescopeError):
            if order.id and not self.channel.follows(order):
                what = "moescope's placement" if order.source else "a return to the engine's own placement policy"
                return f"{what}, within the engine's next steps"
        return ""

    def balancer(self) -> BalancerStatus:
        nodes, groups = next(((report.nodes, report.groups) for report in self.channel.reports), (1, 1))
        return BalancerStatus(self.channel.refusal, nodes, groups)

    def in_force(self) -> list[InForce]:
        if not (source := self.channel.source):
            return []
        ranks = [rank.instance for rank in self.channel.ranks]
        return [InForce(ACTION, "moescope's placement, in place of the engine's policy", source, None, ranks)]

    def tick(self, now: float, *, frozen: bool) -> None:
        self.channel.listen(self._reconciler.engine)
        if self._job_is_automatic and (frozen or not self.automatic):
            self.cancel("it was interrupted")
        if self._job and self._job.running:
            self._job.advance()
        elif self.automatic and not frozen and self._is_due(now) and not self.held_back:
            self._job, self._job_is_automatic = Job(self._review), True
        if self.channel.order.source == "automatic":
            with suppress(MoescopeError):  # The lease then lapses, and the engine's own policy takes over.
                if self.automatic:
                    self.channel.renew(self._reconciler.settings().controller.lease_seconds)
                else:
                    self._release("automatic", "it is no longer in `auto`")

    def start(self, request: PlacementRequest, author: Author) -> Job:
        current = self._current()
        try:
            slots = np.array(request.slots, np.int64)
        except (ValueError, OverflowError):
            raise MoescopeError("a placement is a table of layers by slots, with an expert's number in each") from None
        if why := fault_of(slots, current.slots.shape, self._reconciler.engine.model.experts):
            raise MoescopeError(why)
        self.cancel("a later request took its place; `rebalance --status` shows what is in force")
        self._job, self._job_is_automatic = Job(partial(self._move, slots, "manual", author)), False
        return self._job

    def cancel(self, why: str) -> None:
        if self._job:
            self._job.cancel(why)

    def reset(self, author: Author) -> bool:
        """Returns whether there was anything to hand back to the engine's own policy."""
        self.cancel("it was reset")
        self._rest_until = time.monotonic() + self._reconciler.settings().controller.review_seconds
        return self._release("manual", "it was reset", author)

    def close(self) -> None:
        """An automatic order ends now, rather than with its lease."""
        if self.channel.order.source == "automatic":
            with suppress(MoescopeError):
                self._release("automatic", "the agent stopped")

    def _is_due(self, now: float) -> bool:
        engine, settings = self._reconciler.engine, self._reconciler.settings()
        wait = settings.controller.review_seconds
        if ACTION in needed_actions(engine):  # After one window, all samples are new.
            wait = min(wait, settings.window_seconds)
        return len(engine.samples) >= MIN_SAMPLES and now >= max(self._reviewed_at + wait, self._rest_until)

    def _current(self) -> Placement:
        placement = self._reconciler.engine.placement
        if self.channel.refusal or placement is None:
            raise MoescopeError(f"cannot move the experts: {self.channel.refusal or 'their placement is not known'}")
        return placement

    def _review(self, job: Job) -> Waiting[None]:
        samples, balancer = self._reconciler.engine.samples.counts(), self.balancer()
        try:
            # The engine's own policy stops first, or it could move the experts that the plan starts from.
            if not self.channel.source:
                yield from self._order("automatic")
            planning = start_review(samples, self._current(), balancer.nodes, balancer.groups)
            while not planning.done():
                yield "sampling", ""
            plan = planning.result()
            if not (why := plan.objection or self.held_back):
                yield from self._move(plan.placement.slots, "automatic", NOBODY, job)
        except MoescopeError as error:
            why = str(error)
            if self.channel.order.source == "automatic" and not self.held_back:
                self._release("automatic", why)
        finally:
            self._reviewed_at = time.monotonic()
        if why and why != self.stopped:
            self._reconciler.note(ACTION, "automatic", "stopped", why)
        self.stopped = why

    def _order(self, source: str, slots: Array | None = None) -> Waiting[None]:
        lease = self._reconciler.settings().controller.lease_seconds if source == "automatic" else math.inf
        order = self.channel.send(source, slots, lease)
        while not self.channel.follows(order):
            yield "pending", _WAITING

    def _move(self, slots: Array, source: str, author: Author, job: Job) -> Waiting[None]:
        def say(outcome: str, text: str) -> None:
            self._reconciler.note(ACTION, source, outcome, text, author)
            job.lines.append(f"{text[0].upper()}{text[1:]}.")

        old = self._current()
        try:
            yield from self._order(source, slots)
            if not np.array_equal((new := self._current()).slots, slots):
                self.channel.release()
                raise MoescopeError("the engine did not take the placement, so its own policy goes on; see its log")
        except MoescopeError as error:
            self._reconciler.note(ACTION, source, "failed", str(error), author)
            raise
        say("applied", f"the engine has moved {copies(old, new).sum():,} experts to other GPUs")
        checking = self._ask_for_check()
        say(*(yield from self._measure(old)))
        verdict, words = (yield from self._check()) if checking is None else ("unknown", checking)
        if verdict in FAILING:
            say("failed", f"the model is {verdict} after the move: {words}")
            raise MoescopeError("the move may have damaged the weights; see `moescope check`, and restart the engine")
        say("noted", f"the check after the move says `{verdict}`: {words}")

    def _measure(self, old: Placement) -> Waiting[tuple[str, str]]:
        """An outcome for the journal, and its text."""
        tokens = self._reconciler.settings().controller.verify_tokens
        seen = yield from measure(self._reconciler, tokens, *_MEASURE_SECONDS)
        if not seen.counts.any():
            return "noted", "there was no traffic to measure the balance on"
        before, after = balance(old, seen.counts), balancedness(seen.device_routes)
        text = f"the balancedness over the next {seen.tokens.max():,.0f} tokens was {after:.3f}"
        return "verified" if after > before else "noted", f"{text}, against {before:.3f} with the old placement"

    def _ask_for_check(self) -> str | None:
        """Why no check can run, or else None."""
        if not self._reconciler.settings().check.enabled:
            return "`check.enabled` is off"
        try:
            self._checker.ask()
        except MoescopeError as error:
            return str(error)
        return None

    def _check(self) -> Waiting[tuple[str, str]]:
        """The verdict of the check that was asked for, and its words."""
        deadline = time.monotonic() + _CHECK_SECONDS
        while (status := self._checker.describe()).running:
            if time.monotonic() > deadline:
                return "unknown", "it has not ended yet; see `moescope status`"
            yield "measuring", ""
        if status.failed or status.worst is None:
            return "unknown", status.problem.rstrip(".")
        return status.worst.verdict, status.worst.summary.rstrip(".")

    def _release(self, source: str, why: str, author: Author = NOBODY) -> bool:
        if released := self.channel.release():
            self._reconciler.note(ACTION, source, "lapsed", f"the engine's own policy takes over, since {why}", author)
        return released
