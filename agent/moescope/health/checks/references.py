"""What a live engine's checks are compared with, and how each verdict changes that."""

from __future__ import annotations

from dataclasses import dataclass, replace

from moescope.api.check import FAILING, VERDICTS, CheckReport
from moescope.errors import MoescopeError
from moescope.health.checks.compare import fails_list, judge_check, require_comparable
from moescope.health.checks.locate import noise_between
from moescope.health.harm import SUSPECT_NATS
from moescope.routing.check import Check

_STILL_FAILS = "The model cannot repeat a list of words, and never could here. There is no better reference."
_STEERED = "Steering is in force and changes the model's output, so it is compared only with checks made under it."


@dataclass(frozen=True)
class References:
    plain: Check | None = None  # made without steering
    pinned: bool = False  # it comes from the settings, and never changes
    doubted: bool = False  # it failed the list, and is kept only to show what changes
    steered: tuple[str, Check] | None = None  # the digest of a tuning, and the first check under it

    def judge(self, check: Check, tuning: str, before: CheckReport | None) -> CheckReport:
        """`tuning` is the digest of the steering in force, if any. `before` is the last report without any."""
        report = judge_check(check, self._for(check))
        if self.doubted and report.verdict not in FAILING and fails_list(check):
            report = replace(report, verdict="suspect", summary=_STILL_FAILS)
        if not tuning or report.verdict == "same":
            return report
        if before and before.verdict in FAILING and not _recovered(before, report):
            return before  # It was found without this steering, which so cannot be its cause.
        first = self.steered[1] if self.steered and self.steered[0] == tuning else check
        if (alone := judge_check(check, None)).verdict == "broken":
            return alone
        report = judge_check(check, first)
        return report if report.verdict in FAILING else replace(alone, verdict="unknown", summary=_STEERED)

    def confirm(
        self, checks: tuple[Check, Check], tuning: str, before: CheckReport | None
    ) -> tuple[Check, CheckReport]:
        """The milder verdict on two checks in a row, with their difference as the noise."""
        noise = noise_between(checks[0].sketches, checks[1].sketches)
        judged = [(each, self.judge(each, tuning, before)) for each in (replace(c, noise=noise) for c in checks)]
        return min(judged, key=lambda pair: (VERDICTS.index(pair[1].verdict), -pair[0].sketches.seen.sum()))

    def after(self, check: Check, tuning: str, report: CheckReport) -> References:
        """Takes the check as a reference where its verdict calls for that."""
        if tuning:
            is_first = report.verdict not in FAILING and (self.steered is None or self.steered[0] != tuning)
            return replace(self, steered=(tuning, check)) if is_first else self
        if self.pinned or report.verdict == "broken":
            return self
        if (reference := self._for(check)) is None:
            return References(check, doubted=report.verdict == "suspect")
        fuller = report.verdict == "same" and _detail(check) > _detail(reference)
        if report.verdict == "changed" or fuller:
            return References(replace(check, noise=check.noise.clip(min=reference.noise)) if fuller else check)
        return self

    def _for(self, check: Check) -> Check | None:
        if self.plain is None or (self.doubted and not fails_list(check)):
            return None
        try:
            require_comparable(check, self.plain)
        except MoescopeError:
            if self.pinned:
                raise
            return None  # The name now stands for another model or tokenizer.
        return self.plain


def _recovered(before: CheckReport, report: CheckReport) -> bool:
    """Whether a loss that had risen is back. Under steering the routers differ in any case, and so tell nothing."""
    if before.loss is None or before.reference_loss is None or report.loss is None:
        return False
    return report.verdict == "changed" and not before.loss - before.reference_loss < SUSPECT_NATS


def _detail(check: Check) -> tuple[bool, int]:
    return check.loss is not None, int(check.sketches.seen.sum())
