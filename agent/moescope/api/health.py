"""An engine's health: part of /api/v1/status, and the answers of /api/v1/baseline and /api/v1/gateway."""

from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")


def at_least(severity: Severity | None) -> tuple[Severity, ...]:
    return SEVERITIES[SEVERITIES.index(severity) :] if severity else ()


@dataclass
class BaselineStatus:
    state: Literal["learning", "ready", "pinned"]
    tokens: int
    file: str | None  # the one that the agent's settings pin
    notes: list[str]


@dataclass
class Condition:
    """A condition that holds. `experts`, `value` and `threshold` describe the worst of its layers."""

    condition: str
    severity: Severity
    layers: tuple[int, ...]
    experts: tuple[int, ...]
    value: float | None
    threshold: float | None
    summary: str
    advice: str
    actionable: bool
    tokens: tuple[int, int] | None = field(default=None, kw_only=True)  # when it began, and was last present
    detected: int | None = field(default=None, kw_only=True)  # like `tokens`, counted from the agent's start
    since: float | None = field(default=None, kw_only=True)  # the Unix time at which it began, by estimate


@dataclass
class Health:
    profile: str
    judged: bool  # whether enough tokens, or a check with a reference, have given a verdict
    retesting: bool
    verdicts: list[Condition]
    snapshot: str | None  # the load file that was saved when a critical condition last began
    baseline: BaselineStatus


@dataclass
class EngineCondition(Condition):
    model: str
    engine: str


@dataclass
class Gateway:
    status: Literal["ok", "unknown", "retesting", "critical"]
    conditions: list[EngineCondition]  # the critical ones
