"""The one file format of the exchange folder: a checksum, a JSON header and raw arrays."""

from __future__ import annotations

import json
import math
import os
import stat
import struct
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from moescope.routing.steps import Array

VERSION = 1
MAX_BYTES = 256 << 20

_MAGIC = b"MOES"
_PREFIX = struct.Struct("<4sIII")  # magic, version, header bytes, CRC-32 of all that follows


class BadFrame(ValueError):
    """A file that is damaged, or of another format version."""


def replace_file(path: Path, parts: Iterable[bytes | memoryview], mode: int = 0o644) -> int:
    """Puts a whole new file in place, or leaves the old one. Returns its size. One writer per path."""
    draft = path.with_name(path.name + ".new")
    draft.unlink(missing_ok=True)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)  # The other side may be another user, whatever the umask says.
            size = sum(map(file.write, parts))
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    return size


def write_frame(path: Path, header: Mapping[str, Any], arrays: Mapping[str, Array] | None = None) -> int:
    arrays = arrays or {}
    layout = {name: (values.dtype.str, values.shape) for name, values in arrays.items()}
    text = json.dumps([header, layout], allow_nan=False).encode()
    text += b" " * (-len(text) % 8)
    parts: list[bytes | memoryview] = [text]
    for values in arrays.values():
        parts.append(values.ravel().data)
        if values.nbytes % 8:
            parts.append(bytes(-values.nbytes % 8))  # Unaligned arrays are slow to add up.
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return replace_file(path, [_PREFIX.pack(_MAGIC, VERSION, len(text), checksum), *parts])


def read_frame(path: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    """The header and the (read-only) arrays. Raises OSError or BadFrame."""
    # Without O_NONBLOCK, a pipe left in the folder would hang the reader.
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
            raise BadFrame(f"{path.name} is not a file of at most {MAX_BYTES >> 20} MiB")
        data = file.read(status.st_size)
    if len(data) < _PREFIX.size or not data.startswith(_MAGIC):
        raise BadFrame(f"{path.name} is damaged")
    _, version, length, checksum = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise BadFrame(f"{path.name} has format {version}, not {VERSION}: use one moescope release on both sides")
    if zlib.crc32(memoryview(data)[_PREFIX.size :]) != checksum:
        raise BadFrame(f"{path.name} is damaged")
    offset = _PREFIX.size + length
    arrays = {}
    try:
        header, layout = json.loads(data[_PREFIX.size : offset])
        for name, (dtype, shape) in layout.items():
            arrays[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
            offset += -(-arrays[name].nbytes // 8) * 8
        return dict(header), arrays
    except (ValueError, TypeError, AttributeError) as error:
        raise BadFrame(f"{path.name} is malformed: {error}") from None
