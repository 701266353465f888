"""The agent's end of `reader`: it says which GPUs to read, and takes the readings from the exchange folder."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from dataclasses import replace

import msgspec

from moescope.atomic import replacing
from moescope.collectors.nvml.poller import REPORT_VERSION, GpuState, Report
from moescope.exchange.folder import Folder, read_small
from moescope.exchange.rank import as_label
from moescope.exchange.users import ENGINE_UID, check_owner

# The reader reports twice a second, even while NVML hangs. This allows for a container that is short of CPU.
SILENT_SECONDS = 15.0
_STOPPED = "the GPU reader in the engine's container has stopped; it starts and ends with the engine"


class Relay:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    @property
    def in_use(self) -> bool:
        """Whether an engine has started a reader in this folder."""
        return self._folder.gpu_reader.exists()

    def ask_for(self, uuids: frozenset[str]) -> None:
        content = " ".join(sorted(uuids)).encode(errors="replace")
        with suppress(OSError):  # It is tried again, and until then the reader reads every GPU.
            if not self._folder.gpus_wanted.exists() or read_small(self._folder.gpus_wanted) != content:
                with replacing(self._folder.gpus_wanted, 0o644) as file:
                    file.write(content)

    def report(self) -> Report:
        """The latest one, without what has gone stale."""
        try:
            report = self._read()
        except FileNotFoundError:
            report = Report(self._started(), None, [])
        except (OSError, ValueError, RecursionError) as error:
            return Report(time.monotonic(), as_label(f"cannot use the GPU reader's file: {error}"), [])
        if abs(time.monotonic() - report.beat) <= SILENT_SECONDS:
            return report
        return Report(report.beat, _STOPPED, [_faults_only(gpu) for gpu in report.gpus])

    def _started(self) -> float:
        """When the reader was started, on the monotonic clock."""
        with suppress(OSError):
            return time.monotonic() - (time.time() - self._folder.gpu_reader.stat().st_mtime)
        return time.monotonic()

    def _read(self) -> Report:
        path = self._folder.gpu_readings
        check_owner(path, path.lstat().st_uid, ENGINE_UID)
        # The standard library's JSON has NaN, which stands for what a GPU does not report.
        stored = msgspec.convert(json.loads(read_small(path)), dict)
        if (version := stored.get("version")) != REPORT_VERSION:
            raise ValueError(f"it has format {version}, not {REPORT_VERSION}: use one moescope release on both sides")
        report = msgspec.convert(stored, Report)
        return replace(report, gpus=[_labelled(gpu) for gpu in report.gpus])


def _labelled(gpu: GpuState) -> GpuState:
    return replace(gpu, uuid=as_label(gpu.uuid), name=as_label(gpu.name))


def _faults_only(gpu: GpuState) -> GpuState:
    """A GPU's loss or XID error may be what ended the engine, so those stay."""
    return replace(gpu, name="", reading=None, problem=None, up=False if gpu.up is False else None)
