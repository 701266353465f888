"""Reads one GPU through NVML. Any call here can hang, so only the threads of `poller` make them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pynvml as nvml

from moescope.errors import MoescopeError

# Bits of nvmlClocksEventReasons that cost speed. Idleness and clocks that an administrator chose are not throttling.
THROTTLE_REASONS = {"power_cap": 0x4, "hardware": 0x8, "thermal": 0x20 | 0x40, "power_brake": 0x80}
# Bytes a second on one lane in one direction, after line coding, by PCIe generation.
_PCIE_LANE = {1: 250e6, 2: 500e6, 3: 984.6e6, 4: 1969.2e6, 5: 3938.5e6, 6: 7562.5e6}
_ALL_LINKS = 0xFFFFFFFF
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # in the order of nvmlValueType_t

# Failures of NVML as a whole, which say nothing about the health of a GPU.
_LIBRARY_FAULTS = {
    nvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 was not found, which is normal without a GPU; in Kubernetes, set the chart's "
        "gpu.visibility and, where the cluster needs it, runtimeClassName: nvidia"
    ),
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "driver and library version mismatch; reboot or reload the NVIDIA driver, then restart the container"
    ),
    nvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    nvml.NVML_ERROR_UNINITIALIZED: "the library lost its state and is being opened again",
}
_GPU_FAULTS = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)


class GpuDown(MoescopeError):
    """NVML works, and says that this GPU does not."""


@dataclass(frozen=True)
class Link:
    """Bytes a second. The capacity is that of each direction."""

    sent: float
    received: float
    capacity: float

    @property
    def utilisation(self) -> float:
        return max(self.sent, self.received) / self.capacity if self.capacity else math.nan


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
    nvlink: Link
    ecc_corrected: float
    ecc_uncorrected: float
    numa_node: float


@contextmanager
def session() -> Iterator[None]:
    """Holds NVML open. It counts its users, so it really starts afresh once every thread has let go."""
    try:
        nvml.nvmlInit()
        try:
            yield
        finally:
            with suppress(nvml.NVMLError):
                nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        raise MoescopeError(f"NVML is unusable: {_LIBRARY_FAULTS.get(error.value, error)}") from None


def device_count() -> int:
    with session():
        return int(nvml.nvmlDeviceGetCount())


def _ask(call: Callable[..., Any], *args: Any, member: str | None = None, unknown: Any = math.nan) -> Any:
    """The answer to a query that a GPU, a driver or a container may not support."""
    try:
        answer = call(*args)
    except nvml.NVMLError as error:
        if error.value in _GPU_FAULTS:
            raise GpuDown(str(error)) from None
        if error.value in _LIBRARY_FAULTS:
            raise
        return unknown
    return getattr(answer, member) if member else answer


def _handle(target: int | str) -> Any:
    try:
        if isinstance(target, int):
            return nvml.nvmlDeviceGetHandleByIndex(target)
        return nvml.nvmlDeviceGetHandleByUUID(target)
    except nvml.NVMLError as error:
        if error.value in _LIBRARY_FAULTS:
            raise
        if error.value in (nvml.NVML_ERROR_NOT_FOUND, nvml.NVML_ERROR_NO_PERMISSION):
            raise MoescopeError(f"GPU {target} is not visible to the agent; check NVIDIA_VISIBLE_DEVICES") from None
        # A GPU that has left the bus often answers "Unknown Error" here.
        raise GpuDown(str(error)) from None


class Device:
    """A GPU or MIG instance, by index or UUID, for the length of one `session`."""

    def __init__(self, target: int | str) -> None:
        self._handle = _handle(target)
        # A MIG instance has its own memory; power, clocks, links and errors belong to the whole board.
        self._board = _ask(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, self._handle, unknown=self._handle)
        self.index: int | None = _ask(nvml.nvmlDeviceGetIndex, self._board, unknown=None)
        self.uuid: str = _ask(nvml.nvmlDeviceGetUUID, self._handle, unknown="")
        self.name: str = _ask(nvml.nvmlDeviceGetName, self._handle, unknown="")
        self._nvlink_before = (-math.inf, math.nan, math.nan)

    @contextmanager
    def xids(self) -> Iterator[Callable[[], Iterator[int]] | None]:
        """A function that yields the XID errors since its last call, or None where events are not supported."""
        events = nvml.nvmlEventSetCreate()

        def drain() -> Iterator[int]:
            while (xid := _ask(nvml.nvmlEventSetWait_v2, events, 0, member="eventData", unknown=None)) is not None:
                yield xid

        try:
            kind = nvml.nvmlEventTypeXidCriticalError
            refused = _ask(nvml.nvmlDeviceRegisterEvents, self._board, kind, events, unknown=True)
            yield None if refused else drain
        finally:
            with suppress(nvml.NVMLError):
                nvml.nvmlEventSetFree(events)

    def read(self) -> Reading:
        """Takes 40 ms or more: NVML watches each direction of PCIe for 20 ms."""
        board = self._board
        if _ask(nvml.nvmlDeviceGetUUID, self._handle, unknown=None) is None:
            raise nvml.NVMLError(nvml.NVML_ERROR_UNKNOWN)  # every working device answers this, so the session is dead
        rates = _ask(nvml.nvmlDeviceGetUtilizationRates, self._handle, unknown=None)
        # The first version counts what the driver reserves as used, unlike nvidia-smi, but old drivers have no other.
        memory = _ask(nvml.nvmlDeviceGetMemoryInfo, self._handle, nvml.nvmlMemory_v2, unknown=None)
        memory = memory or _ask(nvml.nvmlDeviceGetMemoryInfo, self._handle, unknown=None)
        reasons = _ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, board, unknown=None)
        ecc = nvml.nvmlDeviceGetTotalEccErrors
        numa_node = _ask(nvml.nvmlDeviceGetNumaNodeId, board)
        return Reading(
            utilisation=rates.gpu / 100 if rates else math.nan,
            memory_busy=rates.memory / 100 if rates else math.nan,
            memory_used=memory.used if memory else math.nan,
            memory_total=memory.total if memory else math.nan,
            power=_ask(nvml.nvmlDeviceGetPowerUsage, board) / 1000,
            power_limit=_ask(nvml.nvmlDeviceGetEnforcedPowerLimit, board) / 1000,
            temperature=_ask(nvml.nvmlDeviceGetTemperature, board, nvml.NVML_TEMPERATURE_GPU),
            sm_clock=_ask(nvml.nvmlDeviceGetClockInfo, board, nvml.NVML_CLOCK_SM) * 1e6,
            max_sm_clock=_ask(nvml.nvmlDeviceGetMaxClockInfo, board, nvml.NVML_CLOCK_SM) * 1e6,
            memory_clock=_ask(nvml.nvmlDeviceGetClockInfo, board, nvml.NVML_CLOCK_MEM) * 1e6,
            throttled=None if reasons is None else tuple(r for r, bits in THROTTLE_REASONS.items() if reasons & bits),
            pcie=self._pcie(),
            nvlink=self._nvlink(),
            ecc_corrected=_ask(ecc, board, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_VOLATILE_ECC),
            ecc_uncorrected=_ask(ecc, board, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC),
            numa_node=numa_node if numa_node >= 0 else self._host_numa_node(),
        )

    def _host_numa_node(self) -> float:
        """The node whose memory is nearest. Only a GPU with coherent memory is a NUMA node itself."""
        masks = _ask(nvml.nvmlDeviceGetMemoryAffinity, self._board, 1, nvml.NVML_AFFINITY_SCOPE_NODE, unknown=[0])
        return float(masks[0].bit_length() - 1) if masks[0].bit_count() == 1 else math.nan

    def _pcie(self) -> Link:
        lane = _PCIE_LANE.get(_ask(nvml.nvmlDeviceGetCurrPcieLinkGeneration, self._board), math.nan)
        return Link(
            _ask(nvml.nvmlDeviceGetPcieThroughput, self._board, nvml.NVML_PCIE_UTIL_TX_BYTES) * 1024,
            _ask(nvml.nvmlDeviceGetPcieThroughput, self._board, nvml.NVML_PCIE_UTIL_RX_BYTES) * 1024,
            lane * _ask(nvml.nvmlDeviceGetCurrPcieLinkWidth, self._board),
        )

    def _nvlink(self) -> Link:
        count = self._field(nvml.NVML_FI_DEV_NVLINK_LINK_COUNT)
        links = range(int(count) if count > 0 else 0)
        active = [link for link in links if _ask(nvml.nvmlDeviceGetNvLinkState, self._board, link, unknown=0)]
        if not active:
            return Link(math.nan, math.nan, math.nan)
        speed = self._field(nvml.NVML_FI_DEV_NVLINK_GET_SPEED, active[0])
        if math.isnan(speed):
            speed = self._field(nvml.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON)
        sent = self._field(nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, _ALL_LINKS) * 1024
        received = self._field(nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, _ALL_LINKS) * 1024
        if math.isnan(sent):  # NVLink 5 counts in other fields
            sent = self._field(nvml.NVML_FI_DEV_NVLINK_COUNT_XMIT_BYTES, *active)
            received = self._field(nvml.NVML_FI_DEV_NVLINK_COUNT_RCV_BYTES, *active)
        now = time.monotonic()
        (then, sent_then, received_then), self._nvlink_before = self._nvlink_before, (now, sent, received)
        capacity = speed * 1e6 * len(active)
        if not (sent >= sent_then and received >= received_then):  # the first poll, or the counters were reset
            return Link(math.nan, math.nan, capacity)
        return Link((sent - sent_then) / (now - then), (received - received_then) / (now - then), capacity)

    def _field(self, field: int, *scopes: int) -> float:
        """A field's value, summed over scopes (links)."""
        answers = _ask(nvml.nvmlDeviceGetFieldValues, self._board, [(field, s) for s in scopes or (0,)], unknown=None)
        if answers is None or any(answer.nvmlReturn != nvml.NVML_SUCCESS for answer in answers):
            return math.nan
        return float(sum(getattr(answer.value, _VALUE_MEMBERS[answer.valueType]) for answer in answers))
