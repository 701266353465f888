"""The results of checks."""

from __future__ import annotations

from collections.abc import Iterator

from moescope.api.check import VERDICTS
from moescope.collectors.metric import ENGINE, LAYER, Metric, Sample
from moescope.control.checks.checker import Checker
from moescope.control.checks.targets import SERVERS
from moescope.control.loop import ControlLoop

_REPLICA = (*ENGINE, "replica")

AVAILABLE = Metric("moe_check_available", "gauge", "1 if checks of this server run, and 0 if they cannot.", ENGINE)
CHECKS = Metric(
    "moe_checks_total", "counter", "Rounds of checks, by their worst verdict or `failed`.", (*ENGINE, "verdict")
)
AGE = Metric("moe_check_age_seconds", "gauge", "Time since the latest check began.", ENGINE)
VERDICT = Metric("moe_check_verdict", "gauge", "1 for the latest check's verdict, else 0.", (*_REPLICA, "verdict"))
LOSS = Metric("moe_check_loss", "gauge", "The latest check's loss, in nats a token.", _REPLICA)
REFERENCE_LOSS = Metric("moe_check_reference_loss", "gauge", "The loss of its reference.", _REPLICA)
REPEATED = Metric("moe_check_repeated_ratio", "gauge", "The share of the list's end that the model wrote.", _REPLICA)
ERROR = Metric(
    "moe_check_error", "gauge", "The logits' relative distance from the reference, in the worst replica.", LAYER
)
BLAMED = Metric(
    "moe_check_blamed",
    "gauge",
    "1 while the worst replica's check blames a layer. The other labels are lists, and may be empty.",
    (*LAYER, "experts", "ranks", "gpus"),
)


class CheckCollector:
    name = "check"

    def __init__(self, control: ControlLoop) -> None:
        self._control = control

    def collect(self) -> Iterator[Sample]:
        for engine in self._control.monitor.engines:
            if not engine.stale and engine.latest.identity.kind in SERVERS:
                yield from _samples(self._control.of(engine).checker)


def _samples(checker: Checker) -> Iterator[Sample]:
    labels, status = checker.engine.labels, checker.describe()
    yield AVAILABLE(int(not status.problem), *labels)
    for outcome in (*VERDICTS, "failed"):
        yield CHECKS(checker.rounds[outcome], *labels, outcome)
    for report in status.replicas:
        own = (*labels, str(report.replica))
        yield from (VERDICT(int(verdict == report.verdict), *own, verdict) for verdict in VERDICTS)
        values = ((LOSS, report.loss), (REFERENCE_LOSS, report.reference_loss), (REPEATED, report.repeated))
        yield from (metric(value, *own) for metric, value in values if value is not None)
    if (worst := status.worst) is None or status.age_seconds is None:
        return
    yield AGE(status.age_seconds, *labels)
    for layer, error in zip(worst.layers, worst.errors, strict=False):
        if error is not None:
            yield ERROR(error, *labels, str(layer))
    if worst.layer is not None:
        lists = (",".join(map(str, values)) for values in (sorted(worst.experts), worst.ranks, worst.gpus))
        yield BLAMED(1, *labels, str(worst.layer), *lists)
