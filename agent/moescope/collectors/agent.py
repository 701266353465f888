"""The agent's own state."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from moescope import __version__
from moescope.collectors.metric import Metric, Sample
from moescope.settings.live import LiveSettings

INFO = Metric("moe_agent_info", "gauge", "Always 1.", ("version", "profile"))
SETTINGS_VALID = Metric("moe_agent_settings_valid", "gauge", "0 while the agent ignores a setting that is not valid.")


class AgentCollector:
    name = "agent"

    def __init__(self, settings: LiveSettings, faults: Callable[[], list[str]]) -> None:
        self._settings = settings
        self._faults = faults

    def collect(self) -> Iterator[Sample]:
        yield INFO(1, __version__, self._settings().profile)
        yield SETTINGS_VALID(self._settings.problem is None)
        if faults := self._faults():
            raise RuntimeError(faults[0])
