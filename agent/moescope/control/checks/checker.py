"""One engine's checks over time. Call it under the monitor's lock; it never waits for the engine."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from moescope.api.check import FAILING, VERDICTS, CheckReport, CheckStatus, worst_of
from moescope.control.checks.problems import Mendable, NotReady, Unresponsive
from moescope.control.checks.round import Outcome, Round
from moescope.control.checks.targets import SERVERS, replicas_of, tuning_of, with_holders
from moescope.control.checks.timing import Signs, Timing
from moescope.errors import MoescopeError
from moescope.health.checks.references import References
from moescope.health.checks.store import ReferenceStore
from moescope.health.verdict import CHECK_CONDITIONS
from moescope.monitor.engine import Engine
from moescope.monitor.monitor import Monitor
from moescope.routing.check import Check

_DISABLED = "`check.enabled` is false, so checks run only when they are asked for"
_UNRESPONSIVE_REMEDY = "See in the engine's log whether its HTTP server has started, and is still running."
# A check takes a megabyte at 61 x 256. A person may compare each replica's with a file, and others need only the worst.
_ALL_KEPT_SECONDS = 600.0

log = logging.getLogger("moescope")


class _Running(NamedTuple):
    future: Future[Outcome]
    work: Round
    signs: Signs
    began: float
    asked: bool


class Checker:
    def __init__(self, engine: Engine, monitor: Monitor) -> None:
        self.engine = engine  # A restart on other weights replaces it.
        self.rounds: Counter[str] = Counter()  # by the worst verdict, or "failed"
        self.acceptances = 0  # by a person, of the model as it is
        self.held = False  # no round starts, since a peer may be about to give a reference
        self._monitor = monitor
        self._store = ReferenceStore(monitor.state_dir, engine.key)
        self._timing = Timing()
        self._reports: dict[int, CheckReport] = {}
        self._unsteered: dict[int, CheckReport] = {}  # the last reports made without steering
        self._checks: dict[int, Check] = {}  # the latest, by replica
        self._all_kept_until = 0.0
        self._tuning = ""  # the steering under which they ran
        self._judged: tuple[Signs, float] | None = None  # of the reports, and when their round began
        self._running: _Running | None = None
        self._asked = self._cannot_run = False
        self._given = False  # its reports come through `take_report`
        self._unresponsive_since: dict[frozenset[str], float] = {}  # of the ranks that were last tried
        self._problem = self._remedy = self._store_problem = ""
        # A stored reference of other weights is read only for the first check, since a peer may have a better one.
        stored = self._load()
        is_ours = stored.plain is not None and stored.plain.model.fingerprint == engine.model.fingerprint
        self._references: References | None = stored if is_ours else None

    @property
    def reference(self) -> Check | None:
        """The one in use, unless it has failed the list itself."""
        return None if self._references is None or self._references.doubted else self._references.plain

    @property
    def first_is_due(self) -> bool:
        """No check has been judged against the present reference, and one is to come."""
        return self._monitor.settings().check.enabled and not (self._judged or (self._problem and self._cannot_run))

    def ask(self) -> None:
        """Starts a round now, or after the one that is running. Raises MoescopeError if none can run."""
        if self._given and self._reports:  # Whoever gives them keeps them current.
            return
        replicas_of(self.engine)
        self._asked = True
        self.tick(self.engine.now)

    def tick(self, now: float) -> None:
        if self._running and self._running.future.done():
            self._finish(now)
        if not any(each.verdict in FAILING for each in self._reports.values()):
            self._drop_reports_of_other_ranks()
        if not self._running:
            self._start_if_due(now)
        checks_run = self._monitor.settings().check.enabled and not self._problem
        began = self._judged[1] if self._judged else None
        self.engine.health.take_check(self._worst_report(), began, decides_gateway=checks_run)

    def accept(self) -> None:
        """Takes the model as it is for the reference. One that is not finite is found again by the next check."""
        self.acceptances += 1
        self.adopt(None if self._tuning else self._worst_check())

    def adopt(self, reference: Check | None) -> None:
        """Drops every verdict, and checks again against this reference."""
        self._asked = self._asked or (self._running is not None and self._running.asked)
        self._references, self._running = References(reference), None
        self._save(reference)
        self._reports, self._unsteered, self._judged = {}, {}, None
        self._timing.forget()
        self.tick(self.engine.now)

    def take_report(self, report: CheckReport, check: Check) -> None:
        """Of a check that was run elsewhere, on an engine that cannot be asked for one, as in the demo."""
        self._reports, self._judged = {0: report}, (self._signs(), self.engine.now)
        self._checks, self._given = {0: check}, True
        self.tick(self.engine.now)

    def latest(self, replica: int | None = None) -> Check:
        """By default that of the worst replica."""
        if (check := self._worst_check() if replica is None else self._checks.get(replica)) is None:
            if replica in self._reports:
                raise MoescopeError("only the worst replica's check is kept, unless it was asked for; start a check")
            raise MoescopeError(f"no check of {'this engine' if replica is None else 'that replica'} has run yet")
        if self._tuning:
            raise MoescopeError("steering was in force, so this check compares with no other; run `rebalance --reset`")
        return check

    def placed(self, report: CheckReport) -> CheckReport:
        """A report on one of the latest checks, with the replica, the ranks and the GPUs that it blames."""
        report, name = with_holders(report, self.engine), f"Replica {report.replica}: "
        if len(self._reports) > 1 and report.verdict in FAILING:
            return replace(report, summary=name + report.summary.removeprefix(name))
        return report

    def describe(self) -> CheckStatus:
        age = self.engine.now - self._judged[1] if self._judged else None
        problem = self._problem or ("" if self._monitor.settings().check.enabled else _DISABLED)
        reports, running = list(self._reports.values()), self._asked or self._running is not None
        failed = bool(self._problem)
        if self._given and reports:
            problem, failed = "", False
        remedy = self._remedy if failed else ""
        return CheckStatus(self._worst_report(), reports, age, problem, running, failed, self._store_problem, remedy)

    def _worst_report(self) -> CheckReport | None:
        return worst_of(self._reports.values())

    def _worst_check(self) -> Check | None:
        """Of the replicas whose routers were seen, if there is one."""

        def order(number: int) -> tuple[bool, int]:
            report = self._reports.get(number)
            return bool(self._checks[number].sketches.seen.any()), VERDICTS.index(report.verdict) if report else 0

        return self._checks[max(self._checks, key=order)] if self._checks else None

    def _signs(self) -> Signs:
        engine, health = self.engine, self.engine.health
        ranks = engine.ranks
        reloads = sum(rank.reports.checkable.reloads for rank in ranks if rank.reports.checkable)
        placements = tuple(rank.placement.digest for rank in ranks if rank.placement)
        computation = engine.model.fingerprint, reloads, tuning_of(engine)
        setup = placements, self._monitor.settings().check
        raised = frozenset(verdict.condition for verdict in health.verdicts if verdict.severity != "info")
        conditions = raised.difference(CHECK_CONDITIONS)
        instances = frozenset(rank.instance for rank in ranks)
        return Signs(instances, computation, setup, conditions, bool(health.critical), health.fed)

    def _start_if_due(self, now: float) -> None:
        settings = self._monitor.settings()
        try:
            replicas = replicas_of(self.engine)
        except MoescopeError as error:
            self._asked = False
            self._note(error)
            return
        signs, limits = self._signs(), (settings.check.interval_seconds, settings.conditions.retest_seconds)
        if not self._timing.failures:
            self._problem = ""
        if not self._asked and not (settings.check.enabled and self._timing.is_due(signs, now, *limits)):
            if not settings.check.enabled:
                self._drop_reports_of_other_ranks()
            return
        if self.held:
            return
        asked, self._asked = self._asked, False
        if self._references is None or (self._references.pinned and not settings.check.reference):
            self._references = self._load()
        state = self.engine.model, tuning_of(self.engine), self._references, self._unsteered
        work, future = Round(replicas, *state, settings.check, self._monitor.folder), Future[Outcome]()
        threading.Thread(target=_run, args=(work, future), name="check", daemon=True).start()
        self._running = _Running(future, work, signs, now, asked)

    def _finish(self, now: float) -> None:
        assert self._running
        (future, work, signs, began, asked), self._running = self._running, None
        interval, current = work.settings.interval_seconds, self._signs()
        error = future.exception()
        # Ranks that have just started get the whole time anew.
        since = self._unresponsive_since.get(signs.instances, began)
        self._unresponsive_since = {signs.instances: since} if isinstance(error, Unresponsive) else {}
        if error is not None:
            self._timing.failed(now, interval, not_ready=isinstance(error, NotReady))
            if isinstance(error, Unresponsive) and now - since >= work.settings.timeout_seconds:
                error = Mendable(str(error), _UNRESPONSIVE_REMEDY)
            self.rounds["failed"] += not isinstance(error, NotReady)
            self._note(error)
            return
        if (current.instances, current.computation) != (signs.instances, signs.computation):
            # What it saw may be of neither state.
            self._asked = self._asked or asked
            self._timing.failed(now, interval, not_ready=True)
            return
        outcome, self._problem = future.result(), ""
        references = outcome.references
        if references.plain is not work.references.plain and not (references.pinned or references.doubted):
            self._save(references.plain)
        self._references, self._judged = references, (signs, began)
        self._checks, self._tuning = dict(sorted(outcome.checks.items())), work.tuning
        self._reports = {number: outcome.reports[number] for number in self._checks}
        self._reports = {number: self.placed(report) for number, report in self._reports.items()}
        self._all_kept_until = now + _ALL_KEPT_SECONDS if asked else self._all_kept_until
        if now >= self._all_kept_until:
            kept = self._worst_check()
            self._checks = {number: check for number, check in self._checks.items() if check is kept}
        if not work.tuning:
            self._unsteered = self._reports
        worst = self._worst_report()
        assert worst
        self.rounds[worst.verdict] += 1
        self._timing.checked(signs, now)

    def _note(self, error: BaseException) -> None:
        problem = str(error) if isinstance(error, MoescopeError) else f"{type(error).__name__}: {error}"
        self._cannot_run = not isinstance(error, NotReady)
        if self._cannot_run:
            self._drop_reports_of_other_ranks()
            if problem != self._problem and self.engine.latest.identity.kind in SERVERS:
                trace = None if isinstance(error, MoescopeError) else error
                log.warning("%r cannot be checked: %s", self.engine.model.name, problem, exc_info=trace)
        self._problem, self._remedy = problem, error.remedy if isinstance(error, Mendable) else ""

    def _drop_reports_of_other_ranks(self) -> None:
        """After a restart a bad verdict holds until the next check, if there will be one. A good one never does."""
        if self._judged and self._judged[0].instances != {rank.instance for rank in self.engine.ranks}:
            self._reports, self._unsteered, self._judged, self._checks = {}, {}, None, {}

    def _load(self) -> References:
        try:
            return References(self._store.load())
        except MoescopeError as error:
            self._note_store(f"The stored reference check was ignored: {error}")
            return References()

    def _save(self, check: Check | None) -> None:
        try:
            self._store.save(check)
        except MoescopeError as error:
            self._note_store(f"The reference check will not survive a restart: {error}")

    def _note_store(self, problem: str) -> None:
        if problem != self._store_problem:
            log.warning("%r: %s", self.engine.model.name, problem)
        self._store_problem = problem


def _run(work: Round, future: Future[Outcome]) -> None:
    try:
        future.set_result(work.run())
    except Exception as error:
        future.set_exception(error)
