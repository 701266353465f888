"""The agent's line to one engine: it writes the schedule, and reads what each rank says that it applies."""

import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from moescope.control.changes import Change, combined
from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from moescope.exchange.rank import RankState
from moescope.exchange.reports import TuningReport
from moescope.exchange.tuning import DryRun, Schedule, address_of, write_schedule
from moescope.monitor.engine import Engine
from moescope.routing.measures import ratio
from moescope.routing.tuning import Forecast

_REMEMBERED_TUNINGS = 128
_PROBLEM_SECONDS = 3.0  # A rank's problem with the file may be from before the latest write, which mends it.


class Channel:
    def __init__(self, engine: Engine, folder: Folder) -> None:
        self.dry_runs: list[DryRun] = []  # the engine works on the last one, and the others wait
        self.written = -np.inf  # when the agent last tried
        self._folder = folder
        self._id, self._issued = "", -np.inf
        self._sent: dict[str, list[Change]] = {}  # by the digest of the tuning that they add up to
        self.listen(engine)

    def listen(self, engine: Engine) -> None:
        """Takes note of what the running ranks have published."""
        self._engine = engine
        self.ranks: list[RankState] = engine.ranks
        self.reports: dict[str, TuningReport] = {
            rank.instance: rank.reports.steering for rank in self.ranks if rank.reports.steering
        }

    @property
    def unreachable(self) -> str:
        """Why no schedule of this agent's would be followed, or else nothing."""
        if self._engine.latest.identity.kind == "replay":
            return "a replayed trace cannot be steered"
        if not self.ranks:
            return "the engine is not running"
        read_here = any(report.reads_schedule for report in self.reports.values())
        if self.ranks[0].identity.rank and self._engine.partial and not read_here:
            return "rank 0 of this engine is not here; ask the agent beside it"
        return "" if self.reports else "its hook is still starting, or cannot be steered"

    def refusal(self, action: str) -> str:
        """Why the engine cannot do the action or a "dry_run", or else nothing."""
        refusals = (report.refusals.get(action) for report in self.reports.values())
        without_logits = (rank.reports.unavailable.get("logits") for rank in self.ranks if action == "dry_run")
        return self.unreachable or next(filter(None, (*refusals, *without_logits)), "")

    def require(self, actions: Sequence[str]) -> None:
        for action in actions:
            if why := self.refusal(action):
                raise MoescopeError(f"cannot set {action.replace('_', ' ')}: {why}")

    def lagging(self, digest: str) -> list[TuningReport]:
        """The reports of ranks that apply another tuning than this."""
        return [] if self.unreachable else [report for report in self.reports.values() if report.digest != digest]

    def failure(self, report: TuningReport, now: float) -> str:
        """Why the rank has not followed the latest schedule, if it has said so."""
        if report.problem:
            return report.problem if now - self._issued > _PROBLEM_SECONDS else ""
        return report.error if report.orders == self._id else ""

    def changes_behind(self, report: TuningReport) -> list[Change] | None:
        """Those that add up to the rank's tuning. None if it is not one that this agent has sent."""
        return self._sent.get(report.digest) if report.digest else []

    def forecast(self, dry_run: DryRun) -> Forecast | None:
        """The ranks' answers, weighted by their tokens, once they cover every layer."""
        layers = self._engine.model.layers
        reports = [own for rank in self.ranks if (own := rank.reports.forecast) and own.id == dry_run.id]
        if error := next((report.error for report in reports if report.error), None):
            raise MoescopeError(f"the dry run failed in the engine: {error}")
        if {layer for report in reports for layer in report.layers} != set(layers):
            return None
        tokens, sums = np.zeros(len(layers)), np.zeros((3, len(dry_run.candidates), len(layers)))
        for report in reports:
            rows = np.searchsorted(layers, report.layers)
            values = np.array([report.elbi, report.entropy, report.moved], np.float64)
            sums[:, :, rows] += np.nan_to_num(values) * report.tokens
            tokens[rows] += report.tokens
        elbi, entropy, moved = ratio(sums, tokens)
        return Forecast(elbi, entropy, moved, tokens)

    def send(self, stages: Sequence[tuple[list[Change], float]], *, news: bool) -> None:
        """Without `news` it is a repeat, which a rank that has the schedule ignores. Raises OSError."""
        self.written = time.monotonic()
        if news:
            self._id, self._issued = secrets.token_hex(8), self.written
        tunings = [(combined(changes, self._engine.model), deadline) for changes, deadline in stages]
        for (changes, _), (tuning, _) in reversed(list(zip(stages, tunings, strict=True))):
            self._sent.pop(tuning.digest, None)
            self._sent[tuning.digest] = changes
        in_use = {*list(self._sent)[-_REMEMBERED_TUNINGS:], *(report.digest for report in self.reports.values())}
        self._sent = {digest: changes for digest, changes in self._sent.items() if digest in in_use}
        schedule = Schedule(self._id, tuple(tunings), self.dry_runs[-1] if self.dry_runs else None)
        for path in self.paths():
            write_schedule(path, schedule)

    def paths(self) -> set[Path]:
        """Of the schedules that the ranks follow. A rank that seems to have ended may only have lost its files."""
        reports = filter(None, (*self.reports.values(), self._engine.latest.reports.steering))
        return {self._folder.schedule(report.address or address_of(*self._engine.key[:2])) for report in reports}
