"""The one word for how an engine is, and for how its agent is."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from moescope.api.health import Severity

State = Literal[
    "critical", "stalled", "gone", "warning", "unseen", "paused", "no_engine",
    "partly_seen", "learning", "idle", "healthy",
]  # fmt: skip


class Meaning(NamedTuple):
    severity: Severity | None  # at which `--fail-on` fails
    text: str


# Worst first.
STATES: dict[State, Meaning] = {
    "critical": Meaning("critical", "A critical condition holds."),
    "stalled": Meaning("critical", "The engine runs, but a step does not end or its ranks are silent."),
    "gone": Meaning("warning", "The engine has ended."),
    "warning": Meaning("warning", "A warning holds."),
    "unseen": Meaning("warning", "The engine runs, but the hook records nothing."),
    "paused": Meaning("warning", "The hook is paused, so nothing is judged. `rebalance --reset` ends that."),
    "no_engine": Meaning("warning", "No engine has published to this agent."),
    "partly_seen": Meaning("info", "No fault was found, but some ranks, layers or tokens are not seen."),
    "learning": Meaning(None, "No fault was found so far, but a baseline or a reference check is still missing."),
    "idle": Meaning(None, "The engine runs, and has had no tokens lately."),
    "healthy": Meaning(None, "The engine is watched, and no fault was found."),
}


def worst_state(states: Iterable[State]) -> State:
    return min(states, key=list(STATES).index, default="no_engine")
