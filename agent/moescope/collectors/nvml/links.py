"""Traffic on a GPU's links: NVLink to other GPUs, and PCIe or C2C to the host."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pynvml as nvml

from moescope.collectors.nvml.library import ask, field

# Bytes a second on one lane in one direction, after line coding, by PCIe generation.
_PCIE_LANE = {1: 250e6, 2: 500e6, 3: 984.6e6, 4: 1969.2e6, 5: 3938.5e6, 6: 7562.5e6}
# NVML gives a link's raw speed, but counts only payload. An H200 has 478 GB/s raw, and peaks at 370 to 390.
_NVLINK_PAYLOAD = 0.8
_SURVEY_EVERY = 6  # readings. Asking each NVLink whether it is up takes as many calls as all else in a reading.
_ALL_LINKS = 0xFFFFFFFF
# NVML_GPM_METRIC_C2C_TOTAL_TX_PER_SEC and its RX, in MiB, which older bindings do not name.
_C2C_METRICS = (100, 101)
_GPM_SECONDS = 0.12  # NVML wants over 100 ms between the two samples that it takes a rate from.


@dataclass(frozen=True)
class Link:
    """Bytes a second. The capacity is that of each direction."""

    sent: float = math.nan
    received: float = math.nan
    capacity: float = math.nan

    @property
    def utilisation(self) -> float:
        return max(self.sent, self.received) / self.capacity if self.capacity else math.nan


def pcie(board: Any) -> Link:
    lane = _PCIE_LANE.get(ask(nvml.nvmlDeviceGetCurrPcieLinkGeneration, board), math.nan)
    return Link(
        ask(nvml.nvmlDeviceGetPcieThroughput, board, nvml.NVML_PCIE_UTIL_TX_BYTES) * 1024,
        ask(nvml.nvmlDeviceGetPcieThroughput, board, nvml.NVML_PCIE_UTIL_RX_BYTES) * 1024,
        lane * ask(nvml.nvmlDeviceGetCurrPcieLinkWidth, board),
    )


def c2c(board: Any) -> Link | None:
    """The link that carries host traffic on GH200 and GB200. None for a GPU that has only PCIe."""
    links = _numbered(board, nvml.NVML_FI_DEV_C2C_LINK_COUNT)
    active = [link for link in links if field(board, nvml.NVML_FI_DEV_C2C_LINK_GET_STATUS, link) == 1]
    if not active:
        return None
    sent, received = ask(_c2c_rates, board, unknown=(math.nan, math.nan))
    return Link(sent, received, field(board, nvml.NVML_FI_DEV_C2C_LINK_GET_MAX_BW, *active) * 1e6)


def _c2c_rates(board: Any) -> list[float]:
    request = nvml.c_nvmlGpmMetricsGet_t()
    request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, len(_C2C_METRICS)
    metrics = request.metrics[: len(_C2C_METRICS)]
    for metric, number in zip(metrics, _C2C_METRICS, strict=True):
        metric.metricId = number
    with ExitStack() as allocated:

        def sample() -> Any:
            allocated.callback(nvml.nvmlGpmSampleFree, memory := nvml.nvmlGpmSampleAlloc())
            return nvml.nvmlGpmSampleGet(board, memory)

        request.sample1 = sample()
        time.sleep(_GPM_SECONDS)
        request.sample2 = sample()
        nvml.nvmlGpmMetricsGet(request)
    return [metric.value * 2**20 if metric.nvmlReturn == nvml.NVML_SUCCESS else math.nan for metric in metrics]


class NvlinkMeter:
    """NVLink has only counters, so a rate takes two readings."""

    def __init__(self, board: Any) -> None:
        self._board = board
        self._before = (-math.inf, math.nan, math.nan)
        self._readings = 0
        self._active: list[int] = []
        self._capacity = math.nan

    def read(self) -> Link:
        if self._readings % _SURVEY_EVERY == 0:
            self._survey()
        self._readings += 1
        board, active, capacity = self._board, self._active, self._capacity
        if not active:
            return Link()
        sent = field(board, nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, _ALL_LINKS) * 1024
        received = field(board, nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, _ALL_LINKS) * 1024
        if math.isnan(sent):  # NVLink 5 counts in other fields
            sent = field(board, nvml.NVML_FI_DEV_NVLINK_COUNT_XMIT_BYTES, *active)
            received = field(board, nvml.NVML_FI_DEV_NVLINK_COUNT_RCV_BYTES, *active)
        now = time.monotonic()
        (then, sent_then, received_then), self._before = self._before, (now, sent, received)
        if not (sent >= sent_then and received >= received_then):  # the first poll, or the counters were reset
            return Link(capacity=capacity)
        return Link((sent - sent_then) / (now - then), (received - received_then) / (now - then), capacity)

    def _survey(self) -> None:
        board = self._board
        links = _numbered(board, nvml.NVML_FI_DEV_NVLINK_LINK_COUNT)
        self._active = [link for link in links if ask(nvml.nvmlDeviceGetNvLinkState, board, link, unknown=0)]
        if self._active:
            speed = field(board, nvml.NVML_FI_DEV_NVLINK_GET_SPEED, self._active[0])
            if math.isnan(speed):
                speed = field(board, nvml.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON)
            self._capacity = speed * 1e6 * len(self._active) * _NVLINK_PAYLOAD


def _numbered(board: Any, count_field: int) -> range:
    count = field(board, count_field)
    return range(int(count) if count > 0 else 0)
