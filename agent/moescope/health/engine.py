"""One engine's verdicts in time: what a Judge needs from the clock, the disk and the settings."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from moescope.api.check import FAILING, CheckReport
from moescope.api.health import BaselineStatus, Health
from moescope.errors import MoescopeError
from moescope.exchange.rank import RankState
from moescope.health.baseline import Baseline
from moescope.health.checks.compare import verdict_of
from moescope.health.judge import Judge
from moescope.health.notices import Notices
from moescope.health.predecessor import Predecessors
from moescope.health.rules.ranks import engine_stalled, slow_rank
from moescope.health.store import BaselineStore, read_baseline
from moescope.health.verdict import Verdict
from moescope.routing.model import Model
from moescope.routing.tally import Tally
from moescope.settings.files import written_at

if TYPE_CHECKING:
    from moescope.settings.agent import Settings

SAVE_SECONDS = 60

log = logging.getLogger(__name__)


class EngineHealth:
    """A problem with a file never stops the judging. It is logged once, and `describe` shows it until it is over."""

    def __init__(self, model: Model, settings: Callable[[], Settings], state_dir: Path) -> None:
        self.model = model
        self.judge = Judge(model, settings().profile, settings().conditions)
        self.retesting = False  # a critical verdict has been starved of tokens, so the gateway should send some
        self.fed = 0.0  # tokens so far
        self.check: CheckReport | None = None  # the latest of the worst replica
        self._notices = Notices(model.name)
        self._of_ranks: list[Verdict] = []
        self._cleared_at = -math.inf  # when the latest check began, if it found nothing
        self._check_decides = False
        self._settings = settings
        self._store = BaselineStore(state_dir, model)
        self._predecessors = Predecessors(state_dir, model)
        self._problems: dict[str, str] = {}
        self._snapshot: Path | None = None
        self._file: tuple[Path, int | None] | None = None  # the settings' baseline, and when it was written
        self._saved, self._saved_at = self.baseline, -math.inf
        self._tokens, self._tokens_since = 0.0, math.inf  # towards a fresh judgement
        self._restore()
        self._follow_settings()

    @property
    def baseline(self) -> Baseline:
        return self.judge.baseline

    @property
    def verdicts(self) -> list[Verdict]:
        """The conditions that hold, worst first."""
        return self._notices.verdicts

    @property
    def trusted_baseline(self) -> Baseline | None:
        """The one to hand to another pod, with its `origin`: this engine's own, or else the one that it was given."""
        own = replace(self.baseline, origin=self.baseline.origin or self.model)
        return own if self.judge.ready else self.judge.predecessor

    @property
    def assured(self) -> bool:
        """Whether a fault would have shown: the check had a reference, or without checks, every rule applies."""
        if self.check:
            return self.check.verdict != "unknown"
        return self.judge.judged and (self.judge.ready or self.judge.profile == "fixed")

    @property
    def judged(self) -> bool:
        """Whether enough tokens, or a check with a reference, have given a verdict."""
        return self.judge.judged or (self.check is not None and self.check.verdict != "unknown")

    @property
    def suspect(self) -> bool:
        return self.check is not None and self.check.verdict in FAILING

    def take_check(self, report: CheckReport | None, began: float | None, *, decides_gateway: bool) -> None:
        """`decides_gateway`: checks are running, so users' requests need not test a model with a critical condition."""
        self._check_decides = decides_gateway
        if report is not self.check:
            self.check = report
            self._announce()
        self._cleared_at = -math.inf if began is None or self.suspect else began
        self.retesting = self.retesting and not self.suspect

    def feed(self, block: Tally, steered: bool = False, actions: Collection[str] = ()) -> None:
        """`actions` are those of the router that ranks say were in force."""
        self._tokens += block.tokens.max()
        self.fed += block.tokens.max()
        window = self.judge.window
        self.judge.feed(block, steered=steered, suspect=self.suspect)
        self._notices.note_block(self.judge.tokens, actions)
        if self.judge.window is not window:
            self._announce()

    def tick(self, now: float, ranks: Sequence[RankState] = ()) -> None:
        self._follow_settings()
        was_slow = any(verdict.condition == "slow_rank" for verdict in self._of_ranks)
        if (found := list(filter(None, (engine_stalled(ranks), slow_rank(ranks, was_slow))))) != self._of_ranks:
            self._of_ranks = found
            self._announce()
        limits = self.judge.settings
        # Users' requests cannot show that a stall is over, and would only hang.
        testable = self.critical and all(verdict.condition != "engine_stalled" for verdict in self.critical)
        if not testable or self._tokens >= limits.window_tokens + limits.confirm_tokens:
            self._tokens, self._tokens_since = 0, now
        self._tokens_since = min(self._tokens_since, now)
        starved = 0 < limits.retest_seconds <= now - self._tokens_since
        cleared = self._cleared_at > self._tokens_since or not self._check_decides
        self.retesting = starved and cleared and not self.suspect
        # A young baseline is worth saving as often as it doubles.
        doubled = self.baseline.tally.tokens.max() > 2 * self._saved.tally.tokens.max()
        if doubled or now - self._saved_at >= SAVE_SECONDS:
            self._saved_at = now
            self._save()

    @property
    def critical(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.severity == "critical"]

    def pin(self, baseline: Baseline | None = None) -> None:
        """Pins that baseline, or the present one, for this checkpoint until `reset`."""
        self._refuse_if_configured()
        baseline = replace(baseline or self.baseline, pinned=True)
        self.judge.require_enough(baseline)
        self._store.save(baseline)
        self._rebase(baseline)

    def adopt(self, baseline: Baseline) -> None:
        """Takes a peer's baseline, or an earlier checkpoint's, in place of all that was learned here.

        If it comes from other routers, only what does not depend on the experts' numbers is compared with it, while
        this engine learns its own.
        """
        foreign = baseline.foreign_to(self.model)
        with self._noting(self._store.learned.parent.name, "The baseline will not survive a restart"):
            self._store.remove(self._store.learned)
            if foreign:
                self._predecessors.keep(baseline)
            else:
                self._store.save(baseline)
        self._rebase(*((None, replace(baseline, pinned=False)) if foreign else (baseline,)))

    def reset(self) -> None:
        """Forgets the baseline, pinned or learned, and learns from what comes next."""
        self._refuse_if_configured()
        self._store.remove(self._store.pinned)
        self._store.remove(self._store.learned)
        self._predecessors.dismiss()
        self._problems.clear()
        self._rebase(None)

    def close(self) -> None:
        self._save()

    def describe(self, stale: bool = False) -> Health:
        """The verdicts of a `stale` engine are about the past, and are left out."""
        verdicts = [] if stale else self._notices.conditions()
        judged, snapshot = self.judged and not stale, str(self._snapshot) if self._snapshot else None
        return Health(self.judge.profile, judged, self.retesting, verdicts, snapshot, self.describe_baseline())

    def describe_baseline(self) -> BaselineStatus:
        return BaselineStatus(
            state="pinned" if self.baseline.pinned else "ready" if self.judge.ready else "learning",
            tokens=round(self.baseline.tally.tokens.max()),
            file=str(self._file[0]) if self._file and "settings" not in self._problems else None,
            notes=[*self._problems.values(), *self._foreign()],
        )

    def _announce(self) -> None:
        # A damaged model routes otherwise too, which must not be put down to the traffic.
        routing = [verdict for verdict in self.judge.verdicts if verdict.condition != "drift" or not self.suspect]
        checked = verdict_of(self.check) if self.check else None
        for verdict in self._notices.update(filter(None, (checked, *routing, *self._of_ranks))):
            if verdict.severity == "critical" and verdict.tokens and (keep := self.judge.settings.snapshots):
                with self._noting("snapshot", "No snapshot was saved"):
                    self._snapshot = self._store.snapshot(verdict.condition, self.judge.since(verdict.tokens[0]), keep)

    def _follow_settings(self) -> None:
        settings, judge = self._settings(), self.judge
        if (settings.profile, settings.conditions.window_tokens) != (judge.profile, judge.settings.window_tokens):
            self.judge = Judge(self.model, settings.profile, settings.conditions, self.baseline)
            self.judge.predecessor = judge.predecessor
            self._announce()
        self.judge.settings = settings.conditions

        path = settings.baseline
        file = (path, written_at(path)) if path else None
        if file == self._file:
            return
        self._save()
        self._file = file
        with self._noting("settings", "The configured baseline is not in use"):
            if path:
                baseline = read_baseline(path, self.model)
                self.judge.require_enough(baseline)
                self._rebase(baseline)
                return
        self._restore()

    def _restore(self) -> None:
        baseline = None
        for path, pinned in ((self._store.learned, False), (self._store.pinned, True)):
            with self._noting(path.parent.name, "A stored baseline was ignored"):
                if os.path.exists(path):
                    baseline = replace(read_baseline(path, self.model), pinned=pinned)
        self._rebase(baseline, self._predecessors.find(baseline))

    def _rebase(self, baseline: Baseline | None, predecessor: Baseline | None = None) -> None:
        self.judge.rebase(baseline, predecessor)
        self._saved = self.baseline
        self._announce()
        for note in self._foreign():
            log.warning("%r: %s", self.model.name, note)

    def _save(self) -> None:
        if self.baseline is not self._saved and self.judge.ready:
            self._saved = self.baseline
            with self._noting(self._store.learned.parent.name, "The baseline will not survive a restart"):
                self._store.save(self.baseline)

    def _foreign(self) -> list[str]:
        return ["The pinned baseline comes from another checkpoint."] if self.baseline.foreign_to(self.model) else []

    def _refuse_if_configured(self) -> None:
        if self.describe_baseline().file:
            raise MoescopeError("the agent's `baseline` setting pins a file; change or remove that setting instead")

    @contextmanager
    def _noting(self, subject: str, consequence: str) -> Iterator[None]:
        try:
            yield
            self._problems.pop(subject, None)
        except MoescopeError as error:
            problem = f"{consequence}: {error}"
            if subject not in self._problems:
                log.warning("%r: %s", self.model.name, problem)
            self._problems[subject] = problem
