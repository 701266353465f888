"""Gives the agent the demo's checks. The agent itself checks only servers, and the demo is none."""

from __future__ import annotations

from collections.abc import Callable

from moescope.control.loop import ControlLoop
from moescope.demo.fault import Kind
from moescope.health.checks.compare import judge_check
from moescope.routing.check import Check


class DemoChecks:
    """`check` gives a check of the model under a fault, or under none, which is the reference."""

    def __init__(self, control: ControlLoop, check: Callable[[Kind | None], Check]) -> None:
        self._control, self._check = control, check
        self._reference = check(None)
        self._reported: list[Kind | None] = []  # the latest, once there is one

    def follow(self, kind: Kind | None) -> None:
        """Checks again if the fault has changed, once the agent has seen the demo's engine."""
        monitor, name = self._control.monitor, self._reference.model.name
        with monitor.lock:
            own = [engine for engine in monitor.engines if engine.ranks and engine.model.name == name]
        if own and self._reported != [kind]:
            check = self._check(kind)
            report = judge_check(check, self._reference)
            with monitor.lock:
                self._control.of(own[0]).checker.take_report(report, check)
            self._reported = [kind]
