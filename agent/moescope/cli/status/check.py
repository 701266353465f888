"""The lines about an engine's latest check."""

from __future__ import annotations

from collections.abc import Iterator

from moescope.api.check import FAILING, CheckReport, CheckStatus

_STYLES = {"same": "green", "changed": "blue", "unknown": "", "suspect": "yellow", "broken": "bold red"}


def check_lines(check: CheckStatus) -> Iterator[tuple[str, str]]:
    """Each line's text and style."""
    if worst := check.worst:
        # The condition's line has the summary of any other verdict.
        summary = "" if worst.verdict in (*FAILING, "changed") else f" {worst.summary}"
        yield f"Check, {check.age_seconds or 0:,.0f} s ago: {_result(worst)}{summary}", _STYLES[worst.verdict]
    elif not check.problem:
        yield "The first check has not ended yet.", ""
    if len(check.replicas) > 1:
        yield from ((f"  Replica {own.replica}: {_result(own)}", _STYLES[own.verdict]) for own in check.replicas)
    if check.problem:
        yield f"Checks do not run: {check.problem}", "yellow" if check.failed else ""
    if check.note:
        yield check.note, "blue"


def _result(report: CheckReport) -> str:
    loss = "" if report.loss is None else f", loss {report.loss:.3f}"
    beside = f" (reference {report.reference_loss:.3f})" if loss and report.reference_loss is not None else ""
    return f"{report.verdict}{loss}{beside}."
