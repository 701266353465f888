"""Reads one GPU through NVML. Any call here can hang, so only the threads of `poller` make them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pynvml as nvml

from moescope.collectors.nvml import links
from moescope.collectors.nvml.library import ask, find
from moescope.collectors.nvml.links import Link

# Bits of nvmlClocksEventReasons that cost speed. Idleness and clocks that an administrator chose are not throttling.
THROTTLE_REASONS = {"power_cap": 0x4, "hardware": 0x8, "thermal": 0x20 | 0x40, "power_brake": 0x80}


@dataclass(frozen=True)
class Reading:
    """One poll, in base units. NaN is a value that this GPU does not report."""

    utilisation: float
    memory_busy: float
    memory_used: float
    memory_total: float
    power: float
    power_limit: float
    temperature: float
    sm_clock: float
    max_sm_clock: float
    memory_clock: float
    throttled: tuple[str, ...] | None
    pcie: Link
    c2c: Link | None
    nvlink: Link
    ecc_corrected: float
    ecc_uncorrected: float
    numa_node: float


class Device:
    """A GPU or MIG instance, by index or UUID, for the length of one `session`."""

    def __init__(self, target: int | str) -> None:
        self._handle = find(target)
        # A MIG instance has its own memory; power, clocks, links and errors belong to the whole board.
        self._board = ask(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, self._handle, unknown=self._handle)
        self.index: int | None = ask(nvml.nvmlDeviceGetIndex, self._board, unknown=None)
        self.uuid: str = ask(nvml.nvmlDeviceGetUUID, self._handle, unknown="")
        self.name: str = ask(nvml.nvmlDeviceGetName, self._handle, unknown="")
        self._max_sm_clock = ask(nvml.nvmlDeviceGetMaxClockInfo, self._board, nvml.NVML_CLOCK_SM) * 1e6
        numa_node = ask(nvml.nvmlDeviceGetNumaNodeId, self._board)
        self._numa_node = numa_node if numa_node >= 0 else self._host_numa_node()
        self._nvlink = links.NvlinkMeter(self._board)

    @contextmanager
    def xids(self) -> Iterator[Callable[[], Iterator[int]] | None]:
        """A function that yields the XID errors since its last call, or None where events are not supported."""
        events = nvml.nvmlEventSetCreate()

        def drain() -> Iterator[int]:
            while (xid := ask(nvml.nvmlEventSetWait_v2, events, 0, member="eventData", unknown=None)) is not None:
                yield xid

        try:
            kind = nvml.nvmlEventTypeXidCriticalError
            refused = ask(nvml.nvmlDeviceRegisterEvents, self._board, kind, events, unknown=True)
            yield None if refused else drain
        finally:
            with suppress(nvml.NVMLError):
                nvml.nvmlEventSetFree(events)

    def read(self) -> Reading:
        """Takes 40 ms or more: NVML watches each direction of PCIe for 20 ms."""
        board = self._board
        if ask(nvml.nvmlDeviceGetUUID, self._handle, unknown=None) is None:
            raise nvml.NVMLError(nvml.NVML_ERROR_UNKNOWN)  # every working device answers this, so the session is dead
        rates = ask(nvml.nvmlDeviceGetUtilizationRates, self._handle, unknown=None)
        # The first version counts what the driver reserves as used, unlike nvidia-smi, but old drivers have no other.
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, self._handle, nvml.nvmlMemory_v2, unknown=None)
        memory = memory or ask(nvml.nvmlDeviceGetMemoryInfo, self._handle, unknown=None)
        reasons = ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, board, unknown=None)
        ecc = nvml.nvmlDeviceGetTotalEccErrors
        return Reading(
            utilisation=rates.gpu / 100 if rates else math.nan,
            memory_busy=rates.memory / 100 if rates else math.nan,
            memory_used=memory.used if memory else math.nan,
            memory_total=memory.total if memory else math.nan,
            power=ask(nvml.nvmlDeviceGetPowerUsage, board) / 1000,
            power_limit=ask(nvml.nvmlDeviceGetEnforcedPowerLimit, board) / 1000,
            temperature=self._temperature(),
            sm_clock=ask(nvml.nvmlDeviceGetClockInfo, board, nvml.NVML_CLOCK_SM) * 1e6,
            max_sm_clock=self._max_sm_clock,
            memory_clock=ask(nvml.nvmlDeviceGetClockInfo, board, nvml.NVML_CLOCK_MEM) * 1e6,
            throttled=None if reasons is None else tuple(r for r, bits in THROTTLE_REASONS.items() if reasons & bits),
            pcie=links.pcie(board),
            c2c=links.c2c(board),
            nvlink=self._nvlink.read(),
            ecc_corrected=ask(ecc, board, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_VOLATILE_ECC),
            ecc_uncorrected=ask(ecc, board, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC),
            numa_node=self._numa_node,
        )

    def _host_numa_node(self) -> float:
        """The node whose memory is nearest. Only a GPU with coherent memory is a NUMA node itself."""
        masks = ask(nvml.nvmlDeviceGetMemoryAffinity, self._board, 1, nvml.NVML_AFFINITY_SCOPE_NODE, unknown=[0])
        return float(masks[0].bit_length() - 1) if masks[0].bit_count() == 1 else math.nan

    def _temperature(self) -> float:
        """Old drivers and bindings have only the second call, and CUDA 14 has only the first."""
        for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
            call = getattr(nvml, name, None)
            if call and not math.isnan(heat := ask(call, self._board, nvml.NVML_TEMPERATURE_GPU)):
                return float(heat)
        return math.nan
