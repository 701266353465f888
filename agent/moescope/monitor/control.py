"""The control loop."""

from __future__ import annotations

from typing import Any

from moescope.monitor.engine import Engine
from moescope.monitor.monitor import Monitor


class ControlLoop:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor

    def tick(self, now: float) -> None:
        pass

    def close(self) -> None:
        pass

    def describe(self, engine: Engine) -> dict[str, Any]:
        return {}
