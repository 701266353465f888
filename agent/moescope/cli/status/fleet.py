"""`moescope status --all`: one line for each engine of the fleet, worst first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from moescope.api.fleet import Survey
from moescope.api.health import Severity, at_least
from moescope.api.state import STATES, State
from moescope.errors import MoescopeError, printable
from moescope.fleet.survey import name_of

_UNREACHABLE = "unreachable"
# Nothing is known of such a pod, so it ranks with one whose engine has ended.
_LIKE_UNREACHABLE: State = "gone"
_HEADINGS = ("Status", "Pod", "Model", "Checkpoint", "Check", "Tokens/s", "Notes")


@dataclass(frozen=True)
class PodStatus:
    """An engine, or else an agent that has none or does not answer."""

    status: str
    pod: str
    severity: Severity | None
    model: str = ""
    engine: str = ""
    checkpoint: str = ""
    check: str | None = None  # its latest verdict
    tokens_per_second: float | None = None
    conditions: list[str] = field(default_factory=list)
    in_force: list[str] = field(default_factory=list)
    frozen: bool = False
    problem: str = ""


def worst_first(found: Survey, model: str | None, engine: str | None) -> list[PodStatus]:
    """With labels, agents that answer and have no such engine are left out."""
    severity = STATES[_LIKE_UNREACHABLE].severity
    pods = [PodStatus(_UNREACHABLE, name_of(url), severity, problem=why) for url, why in found.unreachable.items()]
    for url, card in found.cards.items():
        name = name_of(url, card)
        if not (card.engines or model or engine):
            pods.append(PodStatus("no_engine", name, STATES["no_engine"].severity, frozen=card.frozen))
        # An engine that has ended does not speak for the one that replaced it.
        for own in [each for each in card.engines if each.running] or card.engines[:1]:
            if model in (None, own.model) and engine in (None, own.engine):
                facts = own.model, own.engine, own.checkpoint, own.check, own.tokens_per_second, own.conditions
                severity = STATES[own.status].severity
                pods.append(PodStatus(own.status, name, severity, *facts, own.in_force, card.frozen))
    if not pods:
        raise MoescopeError("no agent of the fleet has seen such an engine")
    order: dict[str, int] = {state: at for at, state in enumerate(STATES)}
    return sorted(pods, key=lambda pod: (order.get(pod.status, order[_LIKE_UNREACHABLE]), pod.model, pod.pod))


def failures(pods: list[PodStatus], fail_on: Severity) -> list[str]:
    """Each status that is so severe, with its number of pods."""
    return _counted([pod for pod in pods if pod.severity in at_least(fail_on)])


def lines(pods: list[PodStatus]) -> Iterator[str]:
    """Each pod keeps to one line, however narrow the terminal, so that the list can be searched."""
    rows = [_HEADINGS, *(tuple(map(printable, _cells(pod))) for pod in pods)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
    yield f"\n{', '.join(_counted(pods))}."


def _cells(pod: PodStatus) -> tuple[str, ...]:
    notes = [pod.problem, *pod.conditions, *pod.in_force, "frozen" * pod.frozen]
    rate = "" if pod.tokens_per_second is None else f"{pod.tokens_per_second:,.0f}"
    facts = pod.status.replace("_", " "), pod.pod, pod.model, pod.checkpoint, pod.check or "", rate
    return *facts, "; ".join(filter(None, notes))


def _counted(pods: list[PodStatus]) -> list[str]:
    return [f"{count} {status.replace('_', ' ')}" for status, count in Counter(pod.status for pod in pods).items()]
