"""The engine's GPUs, from NVML."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Literal

from moescope.api.status import GpuStatus
from moescope.collectors.metric import Metric, Sample
from moescope.collectors.nvml.device import THROTTLE_REASONS, Reading
from moescope.collectors.nvml.library import NO_LIBRARY
from moescope.collectors.nvml.links import Link
from moescope.collectors.nvml.poller import INTERVAL, GpuState, Poller, Report
from moescope.collectors.nvml.relay import Relay
from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder


def _metric(name: str, help: str, *labels: str) -> Metric:
    kind: Literal["counter", "gauge"] = "counter" if name.endswith("_total") else "gauge"
    return Metric(name, kind, help, ("gpu", "uuid", *labels))


INFO = _metric("moe_gpu_info", "Always 1, with the GPU's product name.", "name")
UP = _metric("moe_gpu_up", "1 if the GPU answers, 0 if NVML reports it lost. Absent while NVML itself fails or hangs.")
AGE = _metric("moe_gpu_age_seconds", "Time since the GPU was last read.")
UTILISATION = _metric("moe_gpu_utilization_ratio", "Share of time in which a kernel ran. Absent under MIG.")
MEMORY_BUSY = _metric("moe_gpu_memory_busy_ratio", "Share of time in which memory was read or written.")
MEMORY_USED = _metric("moe_gpu_memory_used_bytes", "GPU memory in use.")
MEMORY_TOTAL = _metric("moe_gpu_memory_total_bytes", "GPU memory installed, or given to the MIG instance.")
POWER = _metric("moe_gpu_power_watts", "Power drawn.")
POWER_LIMIT = _metric("moe_gpu_power_limit_watts", "Power limit in force.")
TEMPERATURE = _metric("moe_gpu_temperature_celsius", "Temperature of the die.")
CLOCK = _metric("moe_gpu_clock_hertz", "Current clock: sm or memory.", "clock")
MAX_CLOCK = _metric("moe_gpu_max_clock_hertz", "Highest possible clock: sm.", "clock")
THROTTLED = _metric("moe_gpu_throttled", f"1 while clocks are held down: {', '.join(THROTTLE_REASONS)}.", "reason")
LINK_TRAFFIC = _metric(
    "moe_gpu_link_bytes_per_second", "Traffic on pcie, c2c or nvlink, tx or rx.", "link", "direction"
)
LINK_CAPACITY = _metric("moe_gpu_link_capacity_bytes_per_second", "What the link can carry in each direction.", "link")
LINK_UTILISATION = _metric("moe_gpu_link_utilization_ratio", "Traffic in the busier direction over capacity.", "link")
ECC = _metric("moe_gpu_ecc_errors_total", "Memory errors since the driver loaded: corrected or uncorrected.", "kind")
XIDS = _metric("moe_gpu_xid_errors_total", "XID errors since polling began: application, or else hardware.", "kind")
LAST_XID = _metric("moe_gpu_last_xid", "Number of the latest XID error. It stays set, so alert on the counter.")
NUMA_NODE = _metric("moe_gpu_numa_node", "NUMA node of the GPU.")


class GpuCollector:
    """`wanted` gives the UUIDs of the engine's GPUs. Until it has given some, every visible GPU is reported.

    It polls NVML itself, unless the engine has started a reader in `folder`.
    """

    name = "gpu"

    def __init__(
        self, wanted: Callable[[], frozenset[str]], folder: Folder | None = None, interval: float = INTERVAL
    ) -> None:
        self._wanted, self._known = wanted, frozenset[str]()
        self._relay = Relay(folder) if folder else None
        self._poller = Poller(self._own_gpus, interval)

    def start(self) -> None:
        self._poller.start()

    def stop(self) -> None:
        self._poller.stop()

    @property
    def problem(self) -> str | None:
        return _problem(self._report())

    def collect(self) -> Iterator[Sample]:
        report = self._report()
        for gpu in report.gpus:
            labels = ("" if gpu.index is None else str(gpu.index), gpu.uuid)
            yield from _state_samples(gpu, *labels)
        problem = _problem(report)
        if problem and (self._known or NO_LIBRARY not in problem):  # With no GPU in use, there is nothing to read.
            raise MoescopeError(problem)

    def snapshot(self) -> list[GpuStatus]:
        return [_status(gpu) for gpu in sorted(self._report().gpus, key=lambda gpu: (gpu.index or 0, gpu.uuid))]

    def _own_gpus(self) -> frozenset[str] | None:
        """What the agent's own poller is to read, which it asks in each round."""
        # The engine's GPUs stay known while it restarts, so that a neighbour's faults never show as its own.
        self._known = self._wanted() or self._known
        if not (self._relay and self._relay.in_use):
            return self._known
        if self._known:
            self._relay.ask_for(self._known)
        return None

    def _report(self) -> Report:
        if self._relay and self._relay.in_use:
            return self._relay.report()
        return self._poller.report()


def _problem(report: Report) -> str | None:
    """Why GPU metrics are missing. A GPU that is down is a finding, not a failure of the collector."""
    return next((gpu.problem for gpu in report.gpus if gpu.problem and gpu.up is None), report.problem)


def _state_samples(gpu: GpuState, *labels: str) -> Iterator[Sample]:
    if gpu.name:
        yield INFO(1, *labels, gpu.name)
    if gpu.up is not None:
        yield UP(float(gpu.up), *labels)
    yield AGE(time.monotonic() - gpu.read_at, *labels)
    yield XIDS(gpu.hardware_xids, *labels, "hardware")
    yield XIDS(gpu.application_xids, *labels, "application")
    yield LAST_XID(gpu.last_xid, *labels)
    if gpu.reading:
        yield from _reading_samples(gpu.reading, *labels)


def _reading_samples(reading: Reading, *labels: str) -> Iterator[Sample]:
    yield UTILISATION(reading.utilisation, *labels)
    yield MEMORY_BUSY(reading.memory_busy, *labels)
    yield MEMORY_USED(reading.memory_used, *labels)
    yield MEMORY_TOTAL(reading.memory_total, *labels)
    yield POWER(reading.power, *labels)
    yield POWER_LIMIT(reading.power_limit, *labels)
    yield TEMPERATURE(reading.temperature, *labels)
    yield CLOCK(reading.sm_clock, *labels, "sm")
    yield CLOCK(reading.memory_clock, *labels, "memory")
    yield MAX_CLOCK(reading.max_sm_clock, *labels, "sm")
    yield ECC(reading.ecc_corrected, *labels, "corrected")
    yield ECC(reading.ecc_uncorrected, *labels, "uncorrected")
    yield NUMA_NODE(reading.numa_node, *labels)
    if reading.throttled is not None:
        yield from (THROTTLED(float(reason in reading.throttled), *labels, reason) for reason in THROTTLE_REASONS)
    for name, link in (("pcie", reading.pcie), ("c2c", reading.c2c or Link()), ("nvlink", reading.nvlink)):
        yield LINK_TRAFFIC(link.sent, *labels, name, "tx")
        yield LINK_TRAFFIC(link.received, *labels, name, "rx")
        yield LINK_CAPACITY(link.capacity, *labels, name)
        yield LINK_UTILISATION(link.utilisation, *labels, name)


def _status(gpu: GpuState) -> GpuStatus:
    identity = gpu.index, gpu.uuid or None, gpu.name or None, gpu.up
    if (reading := gpu.reading) is None:
        return GpuStatus(*identity)
    names = ("throttled", "utilisation", "memory_used", "memory_total", "power", "temperature")
    values = {name: getattr(reading, name) for name in names}
    return GpuStatus(
        *identity, **values, pcie=(reading.c2c or reading.pcie).utilisation, nvlink=reading.nvlink.utilisation
    )
