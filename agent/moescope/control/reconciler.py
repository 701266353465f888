"""Keeps one engine's tuning at what the changes add up to, through restarts and failures on either side."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from moescope.api.control import NOBODY, Author
from moescope.control.changes import Change, ChangeSet, combined
from moescope.control.channel import Channel
from moescope.control.journal import Journal
from moescope.errors import MoescopeError
from moescope.exchange.tuning import address_of
from moescope.monitor.engine import Engine
from moescope.routing.actions import ROUTER_ACTIONS
from moescope.routing.tally import Tally
from moescope.settings.agent import Settings

_RENEWALS = 4  # per lease
_REPEAT_SECONDS = 2.0
_IDLE_SECONDS = 3.0  # A rank that is this far behind the others is idle, and must not hold up the controller.


class Reconciler:
    def __init__(self, engine: Engine, settings: Callable[[], Settings], journal: Journal) -> None:
        self.engine = engine
        self.settings = settings
        self.channel = Channel(engine, settings().folder)
        self.changes = self._stored_changes()
        self.wanted = combined(self.changes.all, engine.model)
        self.guarded: list[Change] = []  # not wanted yet, because a dry run has to pass first
        self.settled = True  # every rank that is not idle applies the wanted tuning
        self.write_error = ""  # while it is set, the engine or the stored changes are behind
        self._journal = journal
        self._instances: set[str] = set()
        self._unapplied_at = time.monotonic()  # when no rank had the wanted tuning yet
        self._was_steered = False
        self._applied_digests: set[str] = {""}
        self._since: tuple[float, Tally] | None = None  # when a rank's tuning last changed, and the totals then
        self.drop(self.changes.of("automatic"), "lapsed", "the agent restarted")

    @property
    def pending(self) -> bool:
        """Some rank has yet to take up the wanted tuning."""
        return bool(self.channel.lagging(self.wanted.digest))

    def note(self, action: str, source: str, outcome: str, text: str, author: Author = NOBODY) -> None:
        self._journal.write(self.engine.labels, action, source, outcome, text, author)

    def add(self, *changes: Change) -> None:
        """If they cannot be stored and sent, the config's stay pending, and for others it raises MoescopeError."""
        before = self.changes.all
        self.changes.add(changes)
        self.commit(only_if_stored=True)
        if (error := self.write_error) and changes[0].source != "config":
            self.changes.all = [*before, *changes]
            self.drop(changes, "failed", error)
            raise MoescopeError(f"nothing has changed: {error}")

    def drop(self, changes: Iterable[Change], outcome: str = "", why: str = "it was replaced") -> None:
        """With an `outcome`, the journal says so."""
        gone = [change for change in changes if change in self.changes.all]
        for change in gone:
            self.changes.all.remove(change)
            change.error = why
            if outcome:
                self.note(change.action, change.source, outcome, f"{change.text}: {why}", change.author)
        if gone:
            self.commit()

    def commit(self, *, news: bool = True, only_if_stored: bool = False) -> None:
        """Stores the changes and sends their schedule. If either fails, `tick` tries again."""
        wanted, self.write_error = combined(self.changes.all, self.engine.model), ""
        if wanted.digest != self.wanted.digest:
            self.wanted, self.settled, self._unapplied_at = wanted, False, time.monotonic()
        lease_ends = time.monotonic() + self.settings().controller.lease_seconds
        self._write(self.changes.save)
        if not (only_if_stored and self.write_error):
            self._write(lambda: self.channel.send(self.changes.stages(lease_ends), news=news))

    def recent(self) -> Tally:
        """The routing under the present tuning: the window's, if that is all of one piece and not empty."""
        window, whole = self.engine.window, self.settings().window_seconds
        if self._since is None:
            return window if window.tokens.any() else self.engine.totals()
        changed, totals = self._since
        return window if window.tokens.any() and time.monotonic() - changed > whole else self.engine.totals() - totals

    def tick(self, now: float) -> None:
        channel = self.channel
        channel.listen(self.engine)
        self.drop([change for change in self.changes.all if now >= change.expires], "lapsed", "its time is up")
        if not channel.unreachable:
            self._follow_restarts()
            self._follow_reports(now)
        # An engine follows only schedules that were written after it started, so they are repeated until it has.
        waiting = self.pending or channel.dry_runs or any(report.problem for report in channel.reports.values())
        every = min(self.settings().controller.lease_seconds / _RENEWALS, _REPEAT_SECONDS)
        if self.write_error or ((waiting or self.changes.of("automatic")) and now - channel.written >= every):
            self.commit(news=False)
        # The steps that the monitor reads next may still be from before a return to neutral.
        actions = {*self.wanted.actions, *(action for report in channel.reports.values() for action in report.actions)}
        steered = not actions.isdisjoint(ROUTER_ACTIONS)
        self.engine.steered, self._was_steered = steered or self._was_steered, steered

    def _follow_restarts(self) -> None:
        model, instances = self.engine.model, set(self.channel.reports)
        if instances == self._instances and self.changes.fits(model):
            return
        if self._instances and instances.isdisjoint(self._instances):
            self.drop(self.changes.of("automatic"), "lapsed", "the engine restarted")
        if not self.changes.fits(model):
            routers = [change for change in self.changes.all if change.action in ROUTER_ACTIONS]
            self.drop(routers, "lapsed", "the engine has another checkpoint")
        self._instances = instances
        self.changes.digests.update(zip(model.layers, model.digests, strict=False))
        # Even with no change to send, an idle rank may hold an unread schedule from an earlier agent.
        if self.changes.all or any(map(os.path.exists, self.channel.paths())):
            self.commit()

    def _follow_reports(self, now: float) -> None:
        channel = self.channel
        if (digests := {report.digest for report in channel.reports.values()}) != self._applied_digests:
            self._applied_digests, self._since = digests, (now, self.engine.totals())
        for change in list(self.changes.all):
            if why := channel.refusal(change.action):
                self.drop([change], "failed", why)
        for report in channel.lagging(self.wanted.digest):
            if error := channel.failure(report, now):
                kept = channel.changes_behind(report) or ()
                new = [change for change in self.changes.all if change not in kept]
                # The config asks only once, so its changes get a try of their own before they are blamed.
                self.drop([change for change in new if change.source != "config"] or new, "failed", error)
                break
        if self.wanted.digest not in digests:
            self._unapplied_at = now
        self.settled = not self.pending or now - self._unapplied_at > _IDLE_SECONDS
        if self.settled and (fresh := self.changes.mark_applied()):
            for change in fresh:
                self.note(change.action, change.source, "applied", change.text, change.author)
            self.commit(news=False)

    def _write(self, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            self.write_error = f"the agent cannot write to {self.changes.path.parent}: {error.strerror}"

    def _stored_changes(self) -> ChangeSet:
        folder, key = self.settings().folder.agent, self.engine.key
        path = folder / f"{address_of(*key)}.changes"
        # Release 0.1.0 named the file by the two labels alone, so the checkpoint tells whose it is.
        old = ChangeSet(folder / f"{address_of(*key[:2])}.changes")
        if old.all and old.fits(self.engine.model):
            with suppress(OSError):
                old.path.replace(path)
        return ChangeSet(path)
