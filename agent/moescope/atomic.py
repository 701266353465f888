"""Replaces a file so that a reader, or a crash, finds either the old content or the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends without an error. `mode` overrides the umask."""
    draft = f"{path}.{os.getpid()}.new"  # The hook writes every second, and a Path is slow to make.
    _remove(draft)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode or 0o666), "wb") as file:
            if mode:
                os.fchmod(file.fileno(), mode)
            yield file
        os.replace(draft, path)
    except BaseException:
        _remove(draft)
        raise


def _remove(draft: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(draft)
