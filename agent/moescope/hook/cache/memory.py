"""The memory behind the expert cache: where experts wait, where they are resident, and how much is free."""

from __future__ import annotations

import ctypes
import mmap
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from moescope.errors import MoescopeError

_CGROUP = Path("/sys/fs/cgroup")
_MAPPING = re.compile(rb"(?ms)^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ (\d+) .*?^Anonymous: +(\d+).*?^Swap: +(\d+)")
_ALIGNMENT = 64
_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p


def file_mappings() -> list[range]:
    """The addresses at which this process has files mapped, and has changed nothing that the files lack."""
    return [
        range(int(start, 16), int(end, 16))
        for start, end, inode, changed, swapped in _MAPPING.findall(Path("/proc/self/smaps").read_bytes())
        if int(inode) and changed == swapped == b"0"
    ]


def parked(
    weight: torch.Tensor, device: torch.device, mappings: list[range], last: torch.Tensor | None
) -> torch.Tensor:
    """The same values, out of the memory that `device` computes in: on the host for a GPU, else in a mapped file.

    That file is the checkpoint, if `weight` lies in one of `mappings`. Loading may have converted or fused it instead.
    `last` is where this weight was parked before. Mappings are private, so that a forked child's edits stay its own.
    """
    if device.type != "cpu":
        return weight.cpu()
    start = weight.data_ptr()
    if weight.is_shared() or any(start in span and start + weight.nbytes - 1 in span for span in mappings):
        return weight
    edited = last is not None and weight.is_set_to(last)
    try:
        # Writing before mapping makes a full disk an error here, and not a SIGBUS later.
        with tempfile.TemporaryFile() as file:
            file.seek(start % (mmap.PAGESIZE if edited else _ALIGNMENT))
            file.write(weight.view(torch.uint8).numpy().data)
            file.flush()
            if not edited:
                return _aligned_like(weight, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
            _map_over(weight, file.fileno())
            return weight
    except OSError as error:
        raise MoescopeError(f"cannot park the experts on disk ({error}): set TMPDIR to a folder with room") from None


def _map_over(mapped: torch.Tensor, file: int) -> None:
    """Puts the file behind the tensor's whole pages. It keeps its address, so the program's views of it stay valid."""
    start, length = _whole_pages(mapped)
    offset = ctypes.c_long(mmap.PAGESIZE if mapped.data_ptr() % mmap.PAGESIZE else 0)
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if length.value and _libc.mmap(start, length, protection, flags, file, offset) != start.value:
        raise OSError("mmap failed")


def release(mapped: torch.Tensor) -> None:
    """Gives the pages of a tensor in a mapped file back to the kernel, which reads them again when they are needed."""
    _libc.madvise(*_whole_pages(mapped), mmap.MADV_DONTNEED)


def _whole_pages(tensor: torch.Tensor) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    return ctypes.c_void_p(start), ctypes.c_size_t(max(length, 0))


def alignment(tensor: torch.Tensor) -> int:
    """A checkpoint's tensors start anywhere, and a CPU's matrix kernels round differently at another alignment."""
    return tensor.data_ptr() % _ALIGNMENT


def allocate(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Room for a copy of `like`, which goes back to the system as soon as it is dropped."""
    with torch.inference_mode(False):  # An inference tensor could not be refilled outside that mode.
        if device.type != "cpu":
            return torch.empty(like.shape, dtype=like.dtype, device=device)
        return _aligned_like(like, mmap.mmap(-1, alignment(like) + like.nbytes, flags=mmap.MAP_PRIVATE))


def _aligned_like(like: torch.Tensor, pages: mmap.mmap) -> torch.Tensor:
    return torch.frombuffer(pages, dtype=like.dtype, offset=alignment(like)).view(like.shape)


def trim_heap() -> None:
    """glibc keeps freed weights for later use, unless it is told not to."""
    with suppress(AttributeError):
        _libc.malloc_trim(0)


def free_bytes(device: torch.device, cgroup: Path = _CGROUP) -> int:
    """What `device` can still allocate. On the host that is the lesser of the machine's and the container's room."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + idle)
    free = _figures(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    with suppress(OSError, ValueError):  # No cgroup v2, or no limit.
        limit, used = (int((cgroup / name).read_text()) for name in ("memory.max", "memory.current"))
        pages = _figures(cgroup / "memory.stat")
        # The parked experts are charged to the container as page cache, which the kernel takes back when it must.
        free = min(free, limit - used + pages["active_file"] + pages["inactive_file"])
    return max(free, 0)


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
