"""What is in force and what is pending. The first comes from the ranks' reports, never from what the agent wants."""

import math
import time

from moescope.api.control import InForce
from moescope.control.changes import Change, visible
from moescope.control.reconciler import Reconciler
from moescope.exchange.reports import TuningReport
from moescope.routing.actions import ACTIONS


def changes_in(report: TuningReport, reconciler: Reconciler) -> list[Change] | None:
    """The changes that make up a rank's tuning, the strongest last. None if they are not this agent's."""
    current = not reconciler.channel.unreachable and report.digest == reconciler.wanted.digest
    changes = reconciler.changes.all if current else reconciler.channel.changes_behind(report)
    return None if changes is None else visible(changes)[::-1]


def biases_in_force(reconciler: Reconciler) -> list[Change]:
    """The changes that make up the bias of a rank that has one."""
    report = next((each for each in reconciler.channel.reports.values() if "bias" in each.actions), None)
    return [change for change in changes_in(report, reconciler) or () if change.action == "bias"] if report else []


def in_force(reconciler: Reconciler) -> list[InForce]:
    channel, now = reconciler.channel, time.monotonic()
    ranks: dict[tuple[str, str, str, float], list[str]] = {}  # by action, text, source and the time at which it expires
    for instance, report in channel.reports.items():
        if (changes := changes_in(report, reconciler)) is not None:
            found = [(each.action, each.text, each.source, each.expires) for each in changes]
        else:
            source = "another pod" if channel.unreachable else "unknown"
            texts = {name: ACTIONS[name].describe(*ends) for name, ends in report.ranges.items() if name in ACTIONS}
            found = [(name, texts.get(name, name), source, math.inf) for name in report.actions]
        for key in found:
            ranks.setdefault(key, []).append(instance)
    return [
        InForce(
            action,
            text + f", on {len(own)} of {len(channel.ranks)} ranks" * (len(own) < len(channel.ranks)),
            source,
            max(0, round(expires - now)) if math.isfinite(expires) else None,
            own,
        )
        for (action, text, source, expires), own in ranks.items()
    ]


def pending(reconciler: Reconciler) -> str | None:
    channel, parts = reconciler.channel, [f"{change.text}, if it passes a dry run" for change in reconciler.guarded]
    if lagging := channel.lagging(reconciler.wanted.digest):
        what = (
            " and ".join(change.text for change in reversed(visible(reconciler.changes.all))) or "a return to neutral"
        )
        who = f"{len(lagging)} of {len(channel.ranks)} ranks" if len(lagging) < len(channel.ranks) else "the engine"
        why = reconciler.write_error or channel.failure(lagging[0], time.monotonic())
        parts.append(f"{what}, but {why}" if why else f"{what}, from the next step of {who}")
    return "; ".join(parts) or None


def extremes(reconciler: Reconciler, action: str) -> tuple[float, float]:
    """The lowest and the highest value of a router's action in any layer of any rank. NaN if a rank does not say."""
    neutral, values = float(ACTIONS[action].neutral or 0), list[float]()
    for report in reconciler.channel.reports.values():
        if action in report.actions and action not in report.ranges:
            return math.nan, math.nan
        values += report.ranges.get(action, (neutral,))
    return min(values), max(values)
