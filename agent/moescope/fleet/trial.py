"""One pod's part in `rebalance --all`: it takes the changes on a lease, and judges them.

The lease is in the engine's schedule. So unless someone renews it, or the fleet keeps the changes, they end by
themselves, whichever of the command, its agent and this agent has died.
"""

import math
import time

from moescope.api.check import CheckReport
from moescope.api.control import MAX_WAIT_SECONDS
from moescope.api.fleet import TrialRequest, TrialStatus
from moescope.control.changes import Change, combined
from moescope.control.jobs import Job, Waiting, apply, dry_run, measure, signals
from moescope.control.loop import EngineLoop
from moescope.control.manual import MEASURE_SECONDS, changes_for, check_request
from moescope.errors import MoescopeError
from moescope.fleet import worse
from moescope.fleet.values import change_from, values_of
from moescope.routing.actions import ROUTER_ACTIONS, check_range

_NOTHING_TO_GO_BY = "it had no traffic and cannot be checked, so nothing shows what the change does; add --force"


class Trial:
    """Call it under the monitor's lock."""

    def __init__(self, order: TrialRequest, loop: EngineLoop) -> None:
        """Raises MoescopeError for what is wrong at first sight."""
        check_range("the lease", order.lease_seconds, 1, MAX_WAIT_SECONDS, " seconds")
        check_range("the wait", order.wait_seconds, 0, MAX_WAIT_SECONDS, " seconds")
        self.order = order
        self.ended = False  # kept or undone
        self._reconciler, self._checker = loop.reconciler, loop.checker
        self._changes = [change_from(each, loop.reconciler.engine.model, order.author) for each in order.changes]
        if order.request:
            check_request(order.request, loop.reconciler)
        if not (order.request.actions if order.request else self._changes):
            raise MoescopeError("a trial needs something to change")
        self._held = self._conditions()
        self._sent = False
        self._failure = self._judged_by = ""
        self._moved = time.monotonic()  # when the job reached its present state
        self._lease_ends = self._moved + order.lease_seconds
        self._job = Job(self._run)

    def status(self) -> TrialStatus:
        figures = self._job.status().figures
        if failure := self._failure or self._job.error:
            return TrialStatus("failed", failure, figures, [])
        if self._job.running and not self._has_waited_in_vain():
            return TrialStatus("trying", "", figures, [])
        changes = [values_of(change) for change in self._changes] if self.order.request else []
        return TrialStatus("idle" if self._job.running else "passed", self._judged_by, figures, changes)

    def tick(self, now: float) -> None:
        if self.ended:
            return
        if now >= self._lease_ends:
            self.undo("`rebalance --all` was not heard from any more", "lapsed")
            return
        state = self._job.state
        self._job.advance()
        if self._job.state != state:
            self._moved = now
        if failure := self._job.error or self._trouble():
            self.undo(failure)
        elif self._job.state == "pending" and self._steers and not self._checker.describe().running:
            self._ask_for_check()  # An idle server takes the changes up with the check's first step.

    def renew(self) -> None:
        if not self.ended:
            self._lease_ends = time.monotonic() + self.order.lease_seconds
            self._expire_at(self._lease_ends)

    def keep(self, seconds: float) -> bool:
        """The changes now hold for `seconds`. False if they are not there to keep."""
        if self.ended or not self._sent or self._missing():
            self.undo("the fleet's changes take their place")
            return False
        self.ended = True
        self._job.cancel("")
        for change in self._changes:
            change.on_trial = False
            self._reconciler.note(change.action, "manual", "noted", f"{change.text}: kept in all pods", change.author)
        self._expire_at(time.monotonic() + seconds)
        return True

    def undo(self, why: str, outcome: str = "rolled_back") -> None:
        if not self.ended:
            self.ended, self._failure = True, why
            self._job.cancel(why)
            self._reconciler.drop(self._changes, outcome, why)

    @property
    def _steers(self) -> bool:
        return any(change.action in ROUTER_ACTIONS for change in self._changes)

    def _run(self, job: Job) -> Waiting[None]:
        reconciler, order = self._reconciler, self.order
        if order.request:
            self._changes = yield from changes_for(order.request, reconciler, order.author)
            yield from self._try_bias_dry()
        checks = self._checker.describe().replicas if self._steers else []
        if self._steers and not checks:
            checks = yield from self._check()
        before = reconciler.recent()
        for change in self._changes:
            change.on_trial, change.expires = True, self._lease_ends
        for waiting in apply(reconciler, self._changes, force=order.force or not order.guarded):
            self._sent = self._sent or waiting[0] == "pending"
            yield waiting
        self._sent = True
        if reconciler.wanted.paused or all(change.action == "paused" for change in self._changes):
            return

        patience = (order.wait_seconds,) * 2 if order.request else MEASURE_SECONDS
        if checks and not reconciler.engine.window.tokens.any():  # No traffic is worth waiting for.
            patience = (0, 0)
        after = yield from measure(reconciler, reconciler.settings().controller.verify_tokens, *patience)
        job.figures = {"before": signals(before), "after": signals(after)}
        health = reconciler.engine.health
        usual = health.baseline.entropy if health.judge.ready else None
        limits = reconciler.settings().conditions
        self._refuse(worse.in_misses_and_drops(before, after, limits))
        self._refuse(worse.in_entropy(before, after, usual, limits) if self._steers else "")
        self._judged_by = f"{after.tokens.max():,.0f} tokens"
        if checks:
            if not (again := (yield from self._check())):
                raise MoescopeError(f"its check no longer runs: {self._checker.describe().problem}")
            job.figures["before"]["loss"], job.figures["after"]["loss"] = _worst_loss(checks), _worst_loss(again)
            self._refuse(worse.in_check(checks, again))
            self._judged_by += " and a check"
        elif order.request and not after.tokens.any():
            self._refuse(_NOTHING_TO_GO_BY)
        elif self._steers:
            self._judged_by += f", with no check ({self._checker.describe().problem})"

    def _try_bias_dry(self) -> Waiting[None]:
        """A bias that is fitted here has had its dry run."""
        reconciler, request = self._reconciler, self.order.request
        if request and request.bias_document is not None and not self.order.force:
            candidate = combined([*reconciler.changes.all, *self._changes], reconciler.engine.model)
            self._refuse(worse.in_balance((yield from dry_run(reconciler, [reconciler.wanted, candidate]))))

    def _check(self) -> Waiting[list[CheckReport]]:
        """Each replica's report, or none if no check can run."""
        if not self._ask_for_check():
            return []
        while (status := self._checker.describe()).running:
            yield "measuring", ""
        return [] if status.failed else status.replicas

    def _ask_for_check(self) -> bool:
        try:
            self._checker.ask()
        except MoescopeError:
            return False
        return True

    def _refuse(self, why: str) -> None:
        if why and not self.order.force:
            raise MoescopeError(why)

    def _trouble(self) -> str:
        """It is looked for until the last wave has passed, since a condition can take more tokens to show."""
        if not self._reconciler.engine.up:
            return "its engine has stopped, or is not heard from"
        if not self._sent:
            return "it had too little traffic for a dry run" if self._has_waited_in_vain() else ""
        if missing := self._missing():
            return f"the change was withdrawn: {missing[0].error or 'another one took its place'}"
        raised = [name for name in self._conditions() if name not in self._held]
        return f"it has raised {', '.join(raised)}" if raised else ""

    def _missing(self) -> list[Change]:
        return [change for change in self._changes if change not in self._reconciler.changes.all]

    def _has_waited_in_vain(self) -> bool:
        checking = self._job.state == "pending" and self._steers and self._checker.describe().running
        waited = time.monotonic() - self._moved
        # A server that answers its checks and still does not take the changes up is given one more wait.
        return self._job.state != "measuring" and waited > self.order.wait_seconds * (2 if checking else 1)

    def _conditions(self) -> list[str]:
        severities = ("critical",) if self.order.force else ("warning", "critical")
        return [each.condition for each in self._reconciler.engine.health.verdicts if each.severity in severities]

    def _expire_at(self, deadline: float) -> None:
        for change in self._changes:
            change.expires = deadline
        if self._sent:
            self._reconciler.commit(news=False)


def _worst_loss(reports: list[CheckReport]) -> float:
    return max((report.loss for report in reports if report.loss is not None), default=math.nan)
