"""One engine as a part of the fleet: its card, the trial that it is in, and the decisions that hold for it."""

from __future__ import annotations

import hashlib
import logging
import time

import numpy as np

from moescope.api.control import Request
from moescope.api.fleet import Decision, EngineCard, TrialOrder
from moescope.control import status
from moescope.control.loop import ControlLoop, EngineLoop
from moescope.errors import MoescopeError
from moescope.exchange.tuning import address_of
from moescope.fleet.decisions import DecisionLog, overrules, seconds_left
from moescope.fleet.trial import Trial
from moescope.fleet.values import change_from
from moescope.monitor.engine import Engine
from moescope.routing.actions import ACTIONS, ROUTER_ACTIONS

log = logging.getLogger("moescope")


class Member:
    """Call it under the monitor's lock."""

    def __init__(self, engine: Engine, control: ControlLoop) -> None:
        self.engine = engine  # A restart on other weights replaces it.
        self._control = control
        self._path = control.monitor.folder.agent / f"{address_of(*engine.key)}.decisions"
        self.log = DecisionLog.read(self._path)
        self._trial: Trial | None = None

    @property
    def loop(self) -> EngineLoop:
        return self._control.of(self.engine)

    def card(self) -> EngineCard:
        engine, model, reconciler = self.engine, self.engine.model, self.loop.reconciler
        return EngineCard(
            *engine.labels,
            shape=hashlib.sha256(ascii((model.layers, model.experts, model.top_k)).encode()).hexdigest()[:12],
            checkpoint=model.fingerprint,
            routers=model.router_fingerprint,
            running=not engine.stale,
            conditions=[each.condition for each in engine.health.verdicts if each.severity != "info"],
            tokens_per_second=float(np.nansum(engine.tokens_per_second)),
            in_force=[change.text for change in status.in_force(reconciler)],
            pending=reconciler.pending,
            unsteerable=reconciler.channel.unreachable,
            refusals={action: why for action in ACTIONS if (why := reconciler.channel.refusal(action))},
            decisions=self.log.stamps,
        )

    def tick(self, now: float) -> None:
        if self._trial:
            self._trial.tick(now)
        if self.log.waiting and self._is_ready():
            self._apply_waiting()
            self._save()

    def start_trial(self, order: TrialOrder) -> Trial:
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
        """Raises MoescopeError if one cannot be carried out.

        A reset or the end of a freeze that comes from a peer may be older than this pod. So it counts only where it
        overrules a decision that this pod has followed, and otherwise leaves alone what a person has set here.
        """
        followed = self.log.decisions
        try:
            for decision in self.log.merge(decisions):
                lifts = any(overrules(decision, old) for old in followed if old.frozen or old.changes)
                if decision.frozen is not None:
                    if decision.frozen or lifts or from_command:
                        self._control.freeze(decision.frozen, decision.author)
                elif decision.reset:
                    if lifts or from_command:
                        self._reset(decision)
                elif not self._keeps_trial(decision):
                    self.log.waiting.add(decision.stamp)
        except MoescopeError:
            self.log.decisions = followed  # So that it is news again the next time.
            raise
        self._save()

    def _reset(self, decision: Decision) -> None:
        if error := self._control.submit(self.engine, Request(reset=True), decision.author).error:
            raise MoescopeError(error)

    def _keeps_trial(self, decision: Decision) -> bool:
        trial = self._trial
        return trial is not None and trial.order.id == decision.trial and trial.keep(seconds_left(decision))

    def _is_ready(self) -> bool:
        return not self.loop.reconciler.channel.unreachable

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
                    text = f"the fleet's {values.text} was not taken: {error}"
                    reconciler.note(values.action, "manual", "noted", text, decision.author)

    def _save(self) -> None:
        try:
            self.log.write(self._path)
        except OSError as error:
            log.warning("the fleet's decisions will not survive a restart of the agent: %s", error)
