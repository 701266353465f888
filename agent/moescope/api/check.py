"""The result of a check: the answer of /api/v1/check, and of `moescope check --json`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

CheckVerdict = Literal["same", "changed", "suspect", "broken", "unknown"]
VERDICTS: tuple[CheckVerdict, ...] = ("same", "changed", "unknown", "suspect", "broken")  # best first
FAILING = ("suspect", "broken")


@dataclass
class CheckReport:
    verdict: CheckVerdict
    summary: str
    layer: int | None = None  # the model's own number of the one that is blamed
    experts: list[int] = field(default_factory=list)  # of that layer, the likeliest first
    loss: float | None = None  # nats a token, on the prose and the code
    reference_loss: float | None = None
    repeated: float | None = None  # the share of the list's end that the model wrote
    layers: tuple[int, ...] = ()
    errors: list[float | None] = field(default_factory=list)  # of each of those layers' logits, relative
    # The rest is known only in a live engine.
    replica: int | None = None
    ranks: list[int] = field(default_factory=list)  # that hold the blamed experts, or else the blamed layer
    gpus: list[str] = field(default_factory=list)  # their UUIDs


@dataclass
class CheckStatus:
    worst: CheckReport | None  # of the replicas; None before the first check has ended
    replicas: list[CheckReport]
    age_seconds: float | None  # since their round began
    problem: str  # why checks do not run by themselves
    running: bool
    failed: bool  # that problem also stops a check that is asked for
    note: str  # about the stored reference
    remedy: str = ""  # for a problem that the user can put right


def worst_of(reports: Iterable[CheckReport]) -> CheckReport | None:
    return max(reports, key=lambda report: VERDICTS.index(report.verdict), default=None)
