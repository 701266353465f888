"""One engine as a part of the fleet: its card, the trial that it is in, and the decisions that hold for it."""

from __future__ import annotations

import hashlib
import logging
import time

import numpy as np

from moescope.api.control import Request
from moescope.api.fleet import ABOUT_SPEED, Decision, EngineCard, TrialRequest
from moescope.control import status
from moescope.control.loop import ControlLoop, EngineLoop
from moescope.errors import MoescopeError
from moescope.exchange.tuning import address_of
from moescope.fleet.decisions import DecisionLog, overrules, seconds_left
from moescope.fleet.trial import Trial
from moescope.fleet.values import change_from
from moescope.monitor.engine import Engine
from moescope.monitor.status import engine_status
from moescope.routing.actions import ACTIONS, ROUTER_ACTIONS

_USUAL_IF_FIXED = ("entropy_shift", "hot_expert", "expert_imbalance")  # Healthy models cross the fixed limits.
_CHECK_SECONDS = 30.0  # for which a pod that has traffic may lack the fleet's changes, waiting for its first check

log = logging.getLogger("moescope")


class Member:
    """Call it under the monitor's lock."""

    def __init__(self, engine: Engine, control: ControlLoop) -> None:
        self.engine = engine  # A restart on other weights replaces it.
        self._control = control
        self._path = control.monitor.folder.agent / f"{address_of(*engine.key)}.decisions"
        self.log = DecisionLog.read(self._path)
        self._trial: Trial | None = None
        self._unused_at = time.monotonic()  # when the engine had last had no token yet

    @property
    def loop(self) -> EngineLoop:
        return self._control.of(self.engine)

    def card(self) -> EngineCard:
        engine, model, reconciler = self.engine, self.engine.model, self.loop.reconciler
        conditions = [verdict.condition for verdict in engine.health.verdicts if verdict.severity != "info"]
        harmless = ABOUT_SPEED + _USUAL_IF_FIXED * (reconciler.settings().profile == "fixed")
        return EngineCard(
            *engine.labels,
            shape=hashlib.sha256(ascii((model.layers, model.experts, model.top_k)).encode()).hexdigest()[:12],
            checkpoint=model.fingerprint,
            routers=model.router_fingerprint,
            running=not engine.stale,
            conditions=conditions,
            harmed=any(condition not in harmless for condition in conditions),
            tokens_per_second=float(np.nansum(engine.tokens_per_second)),
            in_force=[change.text for change in status.in_force(reconciler)],
            pending=reconciler.pending,
            unsteerable=reconciler.channel.unreachable,
            refusals={action: why for action in ACTIONS if (why := reconciler.channel.refusal(action))},
            decisions=self.log.stamps,
            status=engine_status(engine),
            check=engine.health.check.verdict if engine.health.check else None,
        )

    def tick(self, now: float) -> None:
        if self._trial:
            self._trial.tick(now)
        if not self.engine.health.fed:
            self._unused_at = now
        if self.log.waiting and self._is_ready(now):
            self._apply_waiting()
            self._save()

    def start_trial(self, order: TrialRequest) -> Trial:
        if self._trial and self._trial.order.id == order.id:  # The answer to the first try was lost.
            return self._trial
        if self._trial and not self._trial.ended:
            raise MoescopeError(f"another `rebalance --all` is under way, by {self._trial.order.author.by}")
        self._trial = Trial(order, self.loop)
        return self._trial

    def trial(self, id: str) -> Trial:
        if self._trial is None or self._trial.order.id != id:
            raise MoescopeError("its agent does not know this change, perhaps after a restart")
        return self._trial

    def undo_trial(self, why: str, id: str | None = None) -> None:
        if self._trial and id in (None, self._trial.order.id):
            self._trial.undo(why)

    def take(self, decisions: list[Decision], *, from_command: bool) -> None:
        """One that cannot be carried out raises MoescopeError for a command, and otherwise goes to the journal."""
        followed = self.log.decisions
        for decision in self.log.merge(decisions):
            # A reset or an unfreeze from a peer may be older than this pod, and must not undo what was set here since.
            lifts = from_command or any(overrules(decision, old) for old in followed if old.frozen or old.changes)
            try:
                self._follow(decision, lifts)
            except MoescopeError as error:
                if from_command:
                    self.log.decisions = followed  # So that it is news again when the command repeats it.
                    raise
                action = "reset" if decision.reset else "freeze" if decision.frozen else "unfreeze"
                self._note_untaken(action, f"--{action}", decision, error)
        self._save()

    def _follow(self, decision: Decision, lifts: bool) -> None:
        if decision.changes:
            if not self._keeps_trial(decision):
                self.log.waiting.add(decision.stamp)
        elif decision.frozen is not None and (decision.frozen or lifts):
            self._control.freeze(decision.frozen, decision.author)
        elif decision.reset and lifts:
            job = self._control.submit(self.engine, Request(reset=True), decision.author)
            if job.error:
                raise MoescopeError(job.error)

    def _keeps_trial(self, decision: Decision) -> bool:
        trial = self._trial
        return trial is not None and trial.order.id == decision.trial and trial.keep(seconds_left(decision))

    def _is_ready(self, now: float) -> bool:
        """The first check comes first, since one under steering cannot be compared with the reference."""
        unchecked = self.loop.checker.first_is_due and now - self._unused_at < _CHECK_SECONDS
        return not (unchecked or self.loop.reconciler.channel.unreachable)

    def _apply_waiting(self) -> None:
        reconciler, model = self.loop.reconciler, self.engine.model
        waiting, self.log.waiting = self.log.waiting, set()
        for decision in (each for each in self.log.decisions if each.stamp in waiting and seconds_left(each) > 0):
            for values in decision.changes:
                try:
                    if values.action in ROUTER_ACTIONS and model.router_fingerprint not in decision.routers:
                        raise MoescopeError("it was tried only on other routers")
                    change = change_from(values, model, decision.author)
                    change.expires = time.monotonic() + seconds_left(decision)
                    reconciler.channel.require([change.action])
                    reconciler.add(change)
                except MoescopeError as error:
                    self._note_untaken(values.action, values.text, decision, error)

    def _note_untaken(self, action: str, what: str, decision: Decision, error: MoescopeError) -> None:
        text = f"not taken from the fleet: {what}, since {error}"
        self.loop.reconciler.note(action, "manual", "noted", text, decision.author)

    def _save(self) -> None:
        try:
            self.log.write(self._path)
        except OSError as error:
            log.warning("the fleet's decisions will not survive a restart of the agent: %s", error)
