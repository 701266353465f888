"""Keeps one engine's settings at what the changes add up to, and follows its ranks' answers."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from moescope.control.changes import Change, combined, load_changes, save_changes, stages, standing
from moescope.control.journal import Journal
from moescope.errors import MoescopeError
from moescope.exchange.tuning import DryRun, Schedule, TuningReport, schedule_path, write_schedule
from moescope.monitor.engine import Engine
from moescope.routing.tally import Tally
from moescope.routing.tuning import ROUTER_ACTIONS, Tuning
from moescope.settings.agent import Settings

MAX_CHANGES = 32
_RENEWALS = 4  # per lease


class Link:
    """A person's changes are kept in the exchange folder, so they outlast the agent and the engine but not the pod."""

    def __init__(self, engine: Engine, settings: Callable[[], Settings], journal: Journal) -> None:
        self.engine = engine
        self.settings = settings
        self.answers: list[TuningReport | None] = []  # of the running ranks
        self.wanted = Tuning()
        self.trial: DryRun | None = None
        self.active = False  # there are or were orders, so the engine may hold settings that are not its own
        self._journal = journal
        self._path = schedule_path(settings().folder, engine.key[1], engine.key[0])
        self._id = self._failed = self._unwritten = ""
        self._written = -1e9
        self._ranks: set[str] | None = None
        self._config: object = None
        self._was_steered = False
        self._since: tuple[float, Tally] | None = None  # when the settings last changed, and the totals then
        self._digest = ""
        self.changes, self._digests = load_changes(self._path.with_suffix(".changes"))
        self.drop(self.of("automatic"), "lapsed", "the agent restarted")
        if self.changes or self._path.exists():
            self._send()

    @property
    def pending(self) -> bool:
        """Some rank has yet to take up the settings."""
        return self.active and any(answer and answer.digest != self.wanted.digest for answer in self.answers)

    def of(self, source: str, *actions: str) -> list[Change]:
        return [c for c in self.changes if c.source == source and (not actions or c.action in actions)]

    def refusal(self, action: str) -> str:
        """Why the engine cannot do the action or a "dry_run", or else nothing."""
        ranks = self.engine.ranks
        if self.engine.latest.identity.kind == "replay":
            return "a replayed trace cannot be steered"
        if not ranks:
            return "the engine is not running"
        if ranks[0].identity.rank and self.engine.partial:
            return "rank 0 of this engine is not here; ask the agent beside it"
        refusals = (
            answer.refusals.get(action) if answer else "its hook is still starting, or takes no orders"
            for answer in self.answers
        )
        return next(filter(None, refusals), "")

    def note(self, action: str, source: str, outcome: str, text: str) -> None:
        self._journal.write(self.engine.labels, action, source, outcome, text)

    def add(self, *changes: Change) -> None:
        if len(self.changes) + len(changes) > MAX_CHANGES:
            raise MoescopeError(f"at most {MAX_CHANGES} changes can be in force; run `rebalance --reset` first")
        # A queue of changes for an idle engine must not fill up. Confirmed ones stay, to return to after a failure.
        self.changes = [c for c in self.changes if c.confirmed or not any(new.hides(c) for new in changes)]
        self.changes += changes
        self._send()

    def drop(self, changes: Iterable[Change], outcome: str = "", why: str = "it was replaced") -> None:
        """With an `outcome`, the journal says so."""
        gone = [change for change in changes if change in self.changes]
        for change in gone:
            self.changes.remove(change)
            change.error = why
            if outcome:
                self.note(change.action, change.source, outcome, f"{change.text}: {why}")
        if gone:
            self._send()

    def ask(self, trial: DryRun | None) -> None:
        self.trial = trial
        self._send()

    def recent(self) -> Tally:
        """The routing under the present settings: the window's, if that is all of one piece and not empty."""
        window, whole = self.engine.window, self.settings().window_seconds
        if self._since is None:
            return window if window.tokens.any() else self.engine.totals()
        changed, totals = self._since
        return window if window.tokens.any() and time.monotonic() - changed > whole else self.engine.totals() - totals

    def tick(self, now: float) -> None:
        self.answers = [TuningReport.of(state.reports.get("steering")) for state in self.engine.ranks]
        self.drop([change for change in self.changes if now >= change.expires], "lapsed", "its time is up")
        if not self.refusal(""):
            self._follow_engine()
            self._follow_config()
            for change in list(self.changes):
                if why := self.refusal(change.action):
                    self.drop([change], "failed", why)
            self._follow_answers(now)
        # The steps that the monitor reads next may still be from before a return to neutral.
        actions = {*self.wanted.actions, *(action for answer in self.answers if answer for action in answer.actions)}
        steered = not actions.isdisjoint(ROUTER_ACTIONS)
        self.engine.steered, self._was_steered = steered or self._was_steered, steered

    def _follow_engine(self) -> None:
        model, ranks = self.engine.model, {state.instance for state in self.engine.ranks}
        if ranks == self._ranks:
            return
        if self._ranks and ranks.isdisjoint(self._ranks):
            self.drop(self.of("automatic"), "lapsed", "the engine restarted")
        digests = dict(zip(model.layers, model.digests, strict=False))
        if any(self._digests.get(layer, digest) != digest for layer, digest in digests.items()):
            self.drop(self.of("manual", *ROUTER_ACTIONS), "lapsed", "the engine has another checkpoint")
        self._ranks, self._digests, self._config = ranks, self._digests | digests, None
        if self.active or any(answer and answer.digest for answer in self.answers):  # Its files may have been lost.
            self._send()

    def _follow_config(self) -> None:
        limits, written = self.settings().controller, None
        with suppress(OSError):  # Reading it will name the cause.
            written = limits.bias_file and limits.bias_file.stat().st_mtime_ns
        if (config := (limits.tau, limits.cooldown, limits.bias_file, written)) == self._config:
            return
        self._config = config
        changes: list[Change] = []
        try:
            changes.extend(standing(limits, self.engine.model))
        except MoescopeError as error:
            self.note("bias", "config", "failed", str(error))
        old = self.of("config")
        same = {c.tuning.digest for c in old} & {c.tuning.digest for c in changes}
        if new := [change for change in changes if change.tuning.digest not in same]:
            self.changes += new
            self._send()
        self.drop([change for change in old if change.tuning.digest not in same], "lapsed", "the config has changed")

    def _follow_answers(self, now: float) -> None:
        answers = [answer for answer in self.answers if answer]
        if (digest := answers[0].digest) != self._digest:
            self._digest, self._since = digest, (now, self.engine.totals())
        if not self.pending:
            self._confirm()
        elif self._failed != self._id:
            errors = (answer.problem or (answer.error if answer.orders == self._id else "") for answer in answers)
            if error := self._unwritten or next(filter(None, errors), ""):
                self._failed = self._id
                # With nothing new to blame, it is a restarted engine that cannot take what the last one did.
                self.drop([change for change in self.changes if not change.confirmed] or self.changes, "failed", error)
        # An engine obeys only orders that were written after it started, so those that it has not taken are repeated.
        waiting = self.pending or self.trial or self.of("automatic")
        if waiting and now - self._written >= min(self.settings().controller.lease_seconds / _RENEWALS, 2):
            self._write()

    def _confirm(self) -> None:
        if not (fresh := [change for change in self.changes if not change.confirmed]):
            return
        for change in fresh:
            change.confirmed = True
            self.note(change.action, change.source, "applied", change.text)
        manual = [change for change in fresh if change.source == "manual"]
        self.changes = [
            change
            for at, change in enumerate(self.changes)
            if not (change.is_spent or any(new.hides(change) for new in self.changes[at:] if new in manual))
        ]
        self._save()

    def _send(self) -> None:
        self._id, self.active = secrets.token_hex(8), True
        self.wanted = combined(self.changes, self.engine.model)
        self._save()
        self._write()

    def _save(self) -> None:
        with suppress(OSError):  # The orders will fail too, and say why.
            kept = [change for change in self.changes if change.source != "config"]
            save_changes(self._path.with_suffix(".changes"), kept, self._digests)

    def _write(self) -> None:
        self._written = time.monotonic()
        ahead = stages(self.changes, self.engine.model, self._written + self.settings().controller.lease_seconds)
        try:
            write_schedule(self._path, Schedule(self._id, ahead, self.trial))
            self._unwritten = ""
        except OSError as error:
            self._unwritten = f"the agent cannot write to {self._path.parent}: {error.strerror}"
