"""Says whether a server's model is being checked, and what the latest check found."""

from __future__ import annotations

from collections.abc import Iterator

from moescope.api.check import FAILING, CheckStatus
from moescope.doctor.diagnosis import Diagnosis


def diagnose_checks(name: str, check: CheckStatus) -> Iterator[Diagnosis]:
    """A bad verdict is only a note: it shows that the monitoring works."""
    if check.problem:
        text = f"{name} is not being checked: {check.problem}"
        yield Diagnosis("fault" if check.remedy else "note", "check", text, check.remedy)
    if check.note:
        yield Diagnosis("note", "check", check.note)
    if report := check.worst:
        text = f"the check of {name} {check.age_seconds or 0:.0f} s ago gave `{report.verdict}`: {report.summary}"
        advice = "`moescope status` says what to do." if report.verdict in FAILING else ""
        yield Diagnosis("ok" if report.verdict in ("same", "changed") else "note", "check", text, advice)
    elif not check.problem:
        yield Diagnosis("note", "check", f"the first check of {name} has not ended yet")
