"""Opens NVML, finds GPUs in it, and tells a GPU's faults from the library's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml as nvml

from moescope.errors import MoescopeError

NO_LIBRARY = (
    "libnvidia-ml.so.1 was not found, which is normal without a GPU; in Kubernetes, check the chart's gpu.visibility "
    "and, where the cluster needs it, runtimeClassName: nvidia"
)
# Failures of NVML as a whole, which say nothing about the health of a GPU.
_LIBRARY_FAULTS = {
    nvml.NVML_ERROR_LIBRARY_NOT_FOUND: NO_LIBRARY,
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "driver and library version mismatch; reboot or reload the NVIDIA driver, then restart the container"
    ),
    nvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    nvml.NVML_ERROR_UNINITIALIZED: "the library lost its state and is being opened again",
}
_GPU_FAULTS = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)
_NOT_VISIBLE = (nvml.NVML_ERROR_NOT_FOUND, nvml.NVML_ERROR_NO_PERMISSION)
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # in the order of nvmlValueType_t


class GpuDown(MoescopeError):
    """NVML works, and says that this GPU does not."""


class NotVisible(MoescopeError):
    """NVML works, and does not show this GPU here."""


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


def ask(call: Callable[..., Any], *args: Any, member: str | None = None, unknown: Any = math.nan) -> Any:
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


def field(board: Any, number: int, *scopes: int) -> float:
    """A field's value, summed over scopes (links)."""
    answers = ask(nvml.nvmlDeviceGetFieldValues, board, [(number, scope) for scope in scopes or (0,)], unknown=None)
    if answers is None or any(answer.nvmlReturn != nvml.NVML_SUCCESS for answer in answers):
        return math.nan
    return float(sum(getattr(answer.value, _VALUE_MEMBERS[answer.valueType]) for answer in answers))


def find(target: int | str) -> Any:
    """The handle of a GPU or MIG instance, by index or UUID. Raises GpuDown or NotVisible."""
    if isinstance(target, int):
        return _open(nvml.nvmlDeviceGetHandleByIndex, target)
    # CUDA gives a bare UUID, so the engine cannot know that it has a MIG instance, which NVML spells otherwise.
    as_instance = target.replace("GPU-", "MIG-", 1)
    try:
        with suppress(NotVisible):
            return _open(nvml.nvmlDeviceGetHandleByUUID, target)
        with suppress(NotVisible):
            return _open(nvml.nvmlDeviceGetHandleByUUID, as_instance)
        raise _not_visible(target)
    except GpuDown:
        # A search by UUID fails if any GPU of the machine is lost. One by index fails only for that GPU.
        for uuid, handle in _working_devices():
            if uuid in (target, as_instance):
                return handle
        raise


def _open(call: Callable[[Any], Any], target: int | str) -> Any:
    try:
        return call(target)
    except nvml.NVMLError as error:
        if error.value in _LIBRARY_FAULTS:
            raise
        if error.value in _NOT_VISIBLE:
            raise _not_visible(target) from None
        # A GPU that has left the bus often answers "Unknown Error" here.
        raise GpuDown(str(error)) from None


def _not_visible(target: int | str) -> NotVisible:
    return NotVisible(f"GPU {target} is not visible to NVML; check NVIDIA_VISIBLE_DEVICES")


def _working_devices() -> Iterator[tuple[str, Any]]:
    """The UUID and handle of each GPU that answers, and of its MIG instances."""
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(GpuDown, NotVisible):
            board = find(index)
            slots = range(ask(nvml.nvmlDeviceGetMaxMigDeviceCount, board, unknown=0))
            instances = [ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, board, slot, unknown=None) for slot in slots]
            for handle in filter(None, (board, *instances)):
                yield ask(nvml.nvmlDeviceGetUUID, handle, unknown=""), handle
