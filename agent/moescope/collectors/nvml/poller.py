"""Polls NVML on daemon threads, one per GPU, so that a hung call stops nothing but its own GPU's readings."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from moescope.collectors.nvml.device import Device, Reading
from moescope.collectors.nvml.library import GpuDown, device_count, session

INTERVAL = 5.0  # seconds between readings, a third of the usual scrape interval
REPORT_VERSION = 1  # of the file in which `reader` hands a Report to `relay`
# XIDs that a program causes, such as a bad address. They do not make the GPU suspect.
_APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
# Opening NVML takes seconds on a node with many GPUs, which is no hang.
MIN_PATIENCE = 5.0
# While there are GPUs to poll, they are counted again only every so many intervals.
_RECOUNT_EVERY = 30


@dataclass(frozen=True)
class GpuState:
    """What is known of one GPU. `up` is None while NVML cannot say."""

    index: int | None
    uuid: str
    name: str = ""
    up: bool | None = None
    reading: Reading | None = None
    read_at: float = math.nan
    problem: str | None = None
    hardware_xids: float = math.nan
    application_xids: float = math.nan
    last_xid: float = math.nan


@dataclass(frozen=True)
class Report:
    """What a poller knew at the time `beat`. `problem` is why the GPUs cannot be listed."""

    beat: float
    problem: str | None
    gpus: list[GpuState]


class _GpuThread:
    def __init__(self, target: int | str, interval: float) -> None:
        self.state = GpuState(target, "") if isinstance(target, int) else GpuState(None, target)
        self.heard_at = time.monotonic()
        self.stopped = threading.Event()
        self._target, self._interval = target, interval
        threading.Thread(target=self._run, name=f"moescope-nvml-{target}", daemon=True).start()

    def _run(self) -> None:
        while not self.stopped.is_set():
            try:
                with session():
                    self._poll(Device(self._target))
            except GpuDown as error:
                name = self.state.uuid or self._target
                self.state = replace(self.state, up=False, reading=None, problem=f"GPU {name} is down: {error}")
            except Exception as error:
                self.state = replace(self.state, up=None, reading=None, problem=str(error))
            self._rest()

    def _poll(self, device: Device) -> None:
        self.state = replace(self.state, index=device.index, uuid=device.uuid, name=device.name)
        with device.xids() as new_xids:
            if new_xids and math.isnan(self.state.hardware_xids):
                # Counters start at 0, or Prometheus would see no increase at the first error.
                self.state = replace(self.state, hardware_xids=0, application_xids=0)
            while not self.stopped.is_set():
                for xid in new_xids() if new_xids else ():
                    ours = xid in _APPLICATION_XIDS
                    self.state = replace(
                        self.state,
                        last_xid=xid,
                        application_xids=self.state.application_xids + ours,
                        hardware_xids=self.state.hardware_xids + (not ours),
                    )
                self.state = replace(self.state, reading=device.read(), read_at=time.monotonic(), up=True, problem=None)
                self._rest()

    def _rest(self) -> None:
        self.heard_at = time.monotonic()
        self.stopped.wait(self._interval)


class Poller:
    """Keeps a thread on each GPU that `wanted` gives: on every GPU while it gives no UUID, and on none for None."""

    def __init__(self, wanted: Callable[[], frozenset[str] | None], interval: float) -> None:
        self._wanted, self._interval = wanted, interval
        self._patience = max(3 * interval, MIN_PATIENCE)
        self._threads: dict[int | str, _GpuThread] = {}
        self._stopped = threading.Event()
        self._problem: str | None = None
        self._heard_at = math.inf

    def start(self) -> None:
        self._heard_at = time.monotonic()
        threading.Thread(target=self._run, name="moescope-nvml", daemon=True).start()

    def stop(self) -> None:
        """Returns at once: a thread inside NVML may never come back."""
        self._stopped.set()
        for thread in self._threads.values():
            thread.stopped.set()

    def report(self) -> Report:
        """Each GPU's state, without the readings that have gone stale."""
        gpus = [
            replace(thread.state, up=None, reading=None, problem=hang)
            if (hang := self._hang(thread.heard_at))
            else thread.state
            for thread in self._threads.values()
        ]
        return Report(time.monotonic(), self._hang(self._heard_at) or self._problem, gpus)

    def _hang(self, heard_at: float) -> str | None:
        if time.monotonic() - heard_at <= self._patience:
            return None
        return f"an NVML call has not returned within {self._patience:g} s; check the driver with nvidia-smi"

    def _run(self) -> None:
        rounds = 0
        while not self._stopped.is_set():
            try:
                wanted = self._wanted()
                if wanted is None or wanted:
                    self._follow(sorted(wanted or ()))
                elif not self._threads or rounds % _RECOUNT_EVERY == 0:
                    self._follow(range(device_count()))
                self._problem = None
            except Exception as error:
                self._problem = str(error)
            rounds += 1
            self._heard_at = time.monotonic()
            self._stopped.wait(self._interval)
        self.stop()

    def _follow(self, targets: Iterable[int | str]) -> None:
        # A thread that began by index is kept when its UUID turns out to be wanted, and so are its counters.
        running = {thread.state.uuid: thread for thread in self._threads.values()} | self._threads
        threads = {target: running.get(target) or _GpuThread(target, self._interval) for target in targets}
        for thread in set(self._threads.values()) - set(threads.values()):
            thread.stopped.set()
        self._threads = threads
