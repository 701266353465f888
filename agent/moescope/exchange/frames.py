"""The one file format of the exchange folder: a checksum, a JSON header and raw arrays."""

from __future__ import annotations

import errno
import json
import math
import os
import stat
import struct
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from moescope.atomic import replacing
from moescope.exchange.users import check_owner
from moescope.routing.steps import Array

VERSION = 1
MAX_BYTES = 256 << 20

Frame = tuple[dict[str, Any], dict[str, Array]]  # the header, in which a dataclass is written as an object, and arrays
_Crc32 = Callable[[bytes | memoryview], int]

_MAGIC = b"MOES"
_PREFIX = struct.Struct("<4sIII")  # magic, version, header bytes, CRC-32 of all that follows


class BadFrame(ValueError):
    """A file that is damaged, or of another format version."""


def write_frame(
    path: Path, header: Mapping[str, Any], arrays: Mapping[str, Array] | None = None, *, crc32: _Crc32 = zlib.crc32
) -> int:
    """Returns the size of the file. One writer per path."""
    arrays = arrays or {}
    layout = {name: (values.dtype.str, values.shape) for name, values in arrays.items()}
    text = json.dumps([header, layout], allow_nan=False, default=vars).encode()
    text += b" " * (-len(text) % 8)
    parts: list[bytes | memoryview] = [text]
    for values in arrays.values():
        parts.append(values.ravel().data)
        if values.nbytes % 8:
            parts.append(bytes(-values.nbytes % 8))  # Unaligned arrays are slow to add up.
    body = b"".join(parts)
    prefix = _PREFIX.pack(_MAGIC, VERSION, len(text), crc32(body))
    try:
        with replacing(path, 0o644) as file:  # The other side may be another user.
            return file.write(prefix) + file.write(body)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not path.exists():
            raise
    # A full folder has no room for a second copy, but must not hold up a reset or a rank's report of it. So the old
    # file's own blocks are used again. A reader that comes in between sees a wrong checksum.
    data = prefix + body
    with open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
        os.posix_fallocate(file.fileno(), 0, len(data))  # Fails, and leaves the old content, if it would not fit.
        return file.truncate(file.write(data))


def read_frame(
    path: Path, *users: str, crc32: _Crc32 = zlib.crc32, parse: Callable[[bytes], Any] = json.loads
) -> Frame:
    """Its arrays are read-only. `users` are variables that name who else may own it. Raises OSError or BadFrame."""
    # Without O_NONBLOCK, a pipe left in the folder would hang the reader.
    file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(file)
        check_owner(f"a file in {os.path.dirname(path)}", status.st_uid, *users)
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
            raise BadFrame(f"{path.name} is not a file of at most {MAX_BYTES >> 20} MiB")
        data = os.read(file, status.st_size)
    finally:
        os.close(file)
    if len(data) < _PREFIX.size or not data.startswith(_MAGIC):
        raise BadFrame(f"{path.name} is damaged")
    _, version, length, checksum = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise BadFrame(f"{path.name} has format {version}, not {VERSION}: use one moescope release on both sides")
    if crc32(memoryview(data)[_PREFIX.size :]) != checksum:
        raise BadFrame(f"{path.name} is damaged")
    offset = _PREFIX.size + length
    arrays = {}
    try:
        header, layout = parse(data[_PREFIX.size : offset])
        for name, (dtype, shape) in layout.items():
            values = np.frombuffer(data, dtype, math.prod(shape), offset)
            arrays[name] = values if len(shape) == 1 else values.reshape(shape)
            offset += -(-values.nbytes // 8) * 8
        return dict(header), arrays
    except (ValueError, TypeError, AttributeError) as error:
        raise BadFrame(f"{path.name} is malformed: {error}") from None
