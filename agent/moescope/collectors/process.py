"""CPU and memory: of the host and the agent through psutil, and of each rank as it reports itself."""

from __future__ import annotations

import math
from collections.abc import Iterator

import psutil

from moescope.collectors.metric import ENGINE, Metric, Sample
from moescope.monitor.monitor import Monitor

HOST_CPU = Metric("moe_host_cpu_seconds_total", "counter", "CPU time of the host, summed over cores.", ("mode",))
HOST_CORES = Metric("moe_host_cpu_cores", "gauge", "Logical cores of the host.")
HOST_MEMORY = Metric("moe_host_memory_bytes", "gauge", "Memory of the host.")
HOST_AVAILABLE = Metric("moe_host_memory_available_bytes", "gauge", "Memory that the host could still hand out.")
AGENT_CPU = Metric("moe_agent_cpu_seconds_total", "counter", "CPU time of the agent.")
AGENT_MEMORY = Metric("moe_agent_resident_memory_bytes", "gauge", "Resident memory of the agent.")

_RANK = (*ENGINE, "rank")
RANK_CPU = Metric("moe_rank_cpu_seconds_total", "counter", "CPU time of a rank's process.", _RANK)
RANK_MEMORY = Metric("moe_rank_resident_memory_bytes", "gauge", "Resident memory of a rank's process.", _RANK)
CGROUP_MEMORY = Metric("moe_cgroup_memory_bytes", "gauge", "Memory charged to the engine's container.", ENGINE)
CGROUP_LIMIT = Metric("moe_cgroup_memory_limit_bytes", "gauge", "Memory limit of the engine's container.", ENGINE)
CGROUP_CORES = Metric("moe_cgroup_cpu_limit_cores", "gauge", "CPU limit of the engine's container.", ENGINE)


class ProcessCollector:
    name = "process"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._agent = psutil.Process()

    def collect(self) -> Iterator[Sample]:
        for engine in self._monitor.engines:
            for state in filter(engine.is_fresh, engine.ranks):
                if usage := state.reports.process:
                    yield RANK_CPU(usage.cpu_seconds, *engine.labels, str(state.identity.rank))
                    yield RANK_MEMORY(usage.resident_bytes or math.nan, *engine.labels, str(state.identity.rank))
                    yield CGROUP_MEMORY(usage.cgroup_bytes or math.nan, *engine.labels)
                    yield CGROUP_LIMIT(usage.cgroup_limit_bytes or math.nan, *engine.labels)
                    yield CGROUP_CORES(usage.cgroup_limit_cores or math.nan, *engine.labels)
        for mode, seconds in psutil.cpu_times()._asdict().items():
            if mode in ("user", "system", "idle", "iowait", "steal"):
                yield HOST_CPU(seconds, mode)
        memory, spent = psutil.virtual_memory(), self._agent.cpu_times()
        yield HOST_CORES(psutil.cpu_count() or math.nan)
        yield HOST_MEMORY(memory.total)
        yield HOST_AVAILABLE(memory.available)
        yield AGENT_CPU(spent.user + spent.system)
        yield AGENT_MEMORY(self._agent.memory_info().rss)
