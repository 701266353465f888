"""NumPy's `.npy` layout, read a few rows at a time. `numpy.load` would take all the memory that a header asks for."""

from __future__ import annotations

import io
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from moescope.errors import MoescopeError
from moescope.routing.steps import Array

MAX_WHOLE_BYTES = 256 << 20
_MAX_HEADER_BYTES = 4096
_MAX_DEFLATE_RATIO = 1032  # Deflate cannot expand its input by more than this.
_ENCRYPTED_OR_PATCHED = 0x61  # These are flags of a zip member.


@dataclass(frozen=True)
class Stored:
    """An array in a file, or in a member of a zip archive, of which only the header has been read."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    by_column: bool
    offset: int
    room: int  # bytes that the file can hold after the header

    @classmethod
    def at(cls, path: Path, member: str | None = None) -> Stored:
        name = member or "the array"
        with _opened(path, member) as (stream, size):
            head = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
        try:
            first = npy.read_magic(head) == (1, 0)
            shape, by_column, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(head)
        except (ValueError, TypeError, SyntaxError, TokenError):
            raise MoescopeError(f"the header of {name} is truncated or damaged") from None
        if dtype.hasobject:
            raise MoescopeError(f"{name} is pickled or ragged, and pickles are never loaded; save a plain array")
        if min(shape, default=0) < 0:
            raise MoescopeError(f"the header of {name} is damaged: its shape is {shape}")
        return cls(path, member, shape, dtype, by_column, head.tell(), size - head.tell())

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check_whole(self) -> None:
        if self.nbytes > self.room:
            raise self._truncated()

    def whole(self, limit: int = MAX_WHOLE_BYTES) -> Array:
        if self.nbytes > limit:
            hint = "; save it in C order, which can be streamed" if self.by_column and len(self.shape) == 3 else ""
            raise MoescopeError(f"{self.member or 'the array'} is beyond the limit of {limit:,} bytes{hint}")
        self.check_whole()
        with _opened(self.path, self.member) as (stream, _):
            stream.read(self.offset)
            return self._take(stream, math.prod(self.shape)).reshape(self.shape, order="F" if self.by_column else "C")

    @contextmanager
    def rows(self) -> Iterator[Callable[[int], Array]]:
        """Opens the array, and yields a function that reads the next `count` rows."""
        row = self.shape[1:]
        with _opened(self.path, self.member) as (stream, _):
            stream.read(self.offset)
            source = io.BytesIO(self.whole().tobytes()) if self.by_column else stream
            yield lambda count: self._take(source, count * math.prod(row)).reshape(count, *row)

    def _take(self, stream: IO[bytes], items: int) -> Array:
        data = stream.read(items * self.dtype.itemsize)
        if len(data) < items * self.dtype.itemsize or not self.dtype.itemsize:
            raise self._truncated()
        return np.frombuffer(data, self.dtype)

    def _truncated(self) -> MoescopeError:
        return MoescopeError(f"{self.member or 'the array'} is truncated: it holds less than its shape {self.shape}")


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[tuple[IO[bytes], int]]:
    """The array's bytes, and the most that there can be of them."""
    size = path.stat().st_size
    if member is None:
        with path.open("rb") as file:
            yield file, size
        return
    with zipfile.ZipFile(path) as archive:
        info = archive.getinfo(f"{member}.npy")
        # zipfile bounds the output of a read for these two methods only.
        if (
            info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            or info.flag_bits & _ENCRYPTED_OR_PATCHED
        ):
            raise MoescopeError(f"{member} is encrypted or oddly compressed; save it with numpy.savez_compressed")
        with archive.open(info) as stream:
            yield stream, min(info.file_size, size * (_MAX_DEFLATE_RATIO if info.compress_type else 1))
