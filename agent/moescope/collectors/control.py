"""The controller's actions and the settings in force."""

from __future__ import annotations

from collections.abc import Iterator

from moescope.collectors.metric import Sample
from moescope.monitor.control import ControlLoop


class ControlCollector:
    name = "control"

    def __init__(self, control: ControlLoop) -> None:
        self._control = control

    def collect(self) -> Iterator[Sample]:
        yield from ()
