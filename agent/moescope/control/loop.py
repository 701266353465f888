"""The control loop: each engine's jobs, a person's before the controller's."""

import os
from functools import partial

from moescope.api.control import NOBODY, Author, EngineControl, Recommendation, Request
from moescope.control import status
from moescope.control.advice import advice, needed_actions
from moescope.control.automatic import Controller, allowed
from moescope.control.checks.checker import Checker
from moescope.control.config import ConfigFollower
from moescope.control.jobs import Job
from moescope.control.journal import Journal
from moescope.control.manual import carry_out, check_request
from moescope.control.placement.placer import ACTION as PLACEMENT
from moescope.control.placement.placer import Placer
from moescope.control.recent import RecentWork
from moescope.control.reconciler import Reconciler
from moescope.errors import MoescopeError
from moescope.exchange.rank import EngineKey
from moescope.monitor.engine import Engine
from moescope.monitor.monitor import Monitor
from moescope.routing.actions import ACTIONS

_SHOWN_ENTRIES = 20
_REMEMBERED_JOBS = 64


class EngineLoop:
    """One engine's share of the loop."""

    def __init__(self, reconciler: Reconciler, checker: Checker) -> None:
        self.reconciler = reconciler
        self.checker = checker
        self.controller = Controller(reconciler)
        self.placer = Placer(reconciler, checker)
        self.config = ConfigFollower(reconciler)
        self._changing: list[Job] = []  # a person's latest request that is not a dry run
        self._dry_runs: list[Job] = []

    def tick(self, now: float, frozen: bool) -> None:
        self.reconciler.tick(now)
        self.checker.tick(now)
        self._dry_runs = [job for job in self._dry_runs if job.running]
        for job in (*self._changing, *self._dry_runs, *self.config.jobs):
            job.advance()
        self.config.tick()
        # A change that only waits for an idle rank must not hold up the controller.
        busy = any(job.state in ("sampling", "measuring") for job in self._changing)
        self.controller.tick(now, frozen=frozen, may_start=not busy)
        self.placer.tick(now, frozen=frozen)

    def start(self, request: Request, author: Author) -> Job:
        """A dry run disturbs no other job."""
        if not request.dry_run:
            for job in self._changing:
                job.cancel("a later request took its place; `rebalance --status` shows what is in force")
        if request.reset:  # Without the rest, the controller would undo it at once.
            self.controller.cancel()
            self.controller.rest(self.reconciler.settings().controller.review_seconds)
        job = Job(partial(carry_out, request, self.reconciler, author))
        if request.dry_run:
            self._dry_runs.append(job)
        else:
            self._changing = [job]
        if request.reset and self.placer.reset(author):
            job.lines.append("The engine's own policy places the experts again after its next steps.")
        return job

    def cancel(self, why: str) -> None:
        self.controller.cancel()
        self.config.cancel()
        self.placer.cancel(why)
        for job in (*self._changing, *self._dry_runs):
            job.cancel(why)


class ControlLoop:
    """Call it under the monitor's lock."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.journal = Journal(monitor.state_dir / "journal.jsonl")
        self._loops: dict[EngineKey, EngineLoop] = {}
        self.jobs = RecentWork[Job](
            _REMEMBERED_JOBS,
            displaced="too many later requests are waiting",
            unknown="the agent does not know this request, perhaps after a restart; see `rebalance --status`",
        )
        self._flag = monitor.folder.agent / "frozen"
        self.frozen_by_hand = os.path.exists(self._flag)

    @property
    def frozen(self) -> bool:
        return self.frozen_by_hand or self.monitor.settings().controller.frozen

    def of(self, engine: Engine) -> EngineLoop:
        if engine.key not in self._loops:
            reconciler = Reconciler(engine, self.monitor.settings, self.journal)
            self._loops[engine.key] = EngineLoop(reconciler, Checker(engine, self.monitor))
        loop = self._loops[engine.key]
        if loop.reconciler.engine is not engine:
            loop.cancel("the engine has changed")
            loop.reconciler.engine = loop.checker.engine = engine
        return loop

    def tick(self, now: float) -> None:
        loops = {engine.key: self.of(engine) for engine in self.monitor.engines}
        for key in self._loops.keys() - loops.keys():
            self._loops.pop(key).cancel("the engine has ended")
        for loop in loops.values():
            loop.tick(now, self.frozen)

    def close(self) -> None:
        """Automatic changes end now, rather than with their leases."""
        for loop in self._loops.values():
            loop.cancel("the agent is stopping")
            loop.placer.close()
            loop.reconciler.drop(loop.reconciler.changes.of("automatic"), "lapsed", "the agent stopped")

    def submit(self, engine: Engine, request: Request, author: Author = NOBODY) -> Job:
        loop = self.of(engine)
        check_request(request, loop.reconciler)
        return self.jobs.add(loop.start(request, author))

    def freeze(self, frozen: bool, author: Author = NOBODY) -> None:
        """Changes that have been verified stay in force. It outlasts a restart of the agent."""
        if not frozen and self.monitor.settings().controller.frozen:
            raise MoescopeError("the config has `controller.frozen`; change it there")
        if frozen != self.frozen_by_hand:
            self.frozen_by_hand = frozen
            for loop in self._loops.values():
                text = f"automation {'frozen' if frozen else 'unfrozen'}"
                loop.reconciler.note("freeze", "manual", "noted", text, author)
        try:
            self._flag.touch() if frozen else self._flag.unlink(missing_ok=True)
        except OSError as error:
            raise MoescopeError(f"done, but only until the agent restarts: {error}") from None

    def describe(self, engine: Engine) -> EngineControl:
        reconciler, placer = self.of(engine).reconciler, self.of(engine).placer
        return EngineControl(
            *engine.labels,
            frozen=self.frozen,
            auto=allowed(reconciler.settings()) + [PLACEMENT] * placer.automatic,
            in_force=status.in_force(reconciler) + placer.in_force(),
            pending="; ".join(filter(None, (status.pending(reconciler), placer.pending))) or None,
            recommendations=[
                self._recommendation(engine, action, verdicts[0].condition)
                for action, verdicts in needed_actions(engine).items()
            ],
            journal=self.journal.of(engine.labels)[:_SHOWN_ENTRIES],
            refusals={action: why for action in ACTIONS if (why := reconciler.channel.refusal(action))},
        )

    def _recommendation(self, engine: Engine, action: str, condition: str) -> Recommendation:
        controller, settings = self.of(engine).controller, self.monitor.settings()
        text, command = advice(action, engine, settings)
        if action == PLACEMENT and (placer := self.of(engine).placer).automatic:
            why = placer.held_back or placer.stopped
        elif action in allowed(settings):
            why = controller.held_back(action) or controller.stopped.get(action, "")
        else:
            return Recommendation(action, condition, text, command)
        why = "automation is frozen" if self.frozen else why
        text += f" The controller has stopped: {why}." if why else " The controller is seeing to it."
        return Recommendation(action, condition, text, command)
