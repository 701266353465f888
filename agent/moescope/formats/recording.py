"""What the readers and writers of all formats share: limits, and errors that name the file."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec

from moescope.atomic import replacing
from moescope.errors import MoescopeError, printable, within
from moescope.routing.model import Model

STEP_TOKENS = 512
MAX_TOKENS = 100_000_000
MAX_TEXT_BYTES = 64 << 20
SMALL_BYTES = 1 << 20  # Anything up to this size is cheap to parse before it is checked.


@dataclass(frozen=True)
class Hints:
    """What the caller knows, for formats that do not say."""

    name: str
    experts: int | None = None
    top_k: int | None = None


class _BlamedError(MoescopeError):
    """An error whose message already names its file, so an outer `blaming` leaves it alone."""


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns what goes wrong with a file into one line that names it."""
    try:
        yield
    except _BlamedError:
        raise
    except MoescopeError as error:
        cause = str(error)
    except UnicodeDecodeError:
        cause = "not UTF-8 text; save it as UTF-8"
    except OSError as error:
        cause = error.strerror or str(error)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        cause = f"the archive is truncated or damaged ({error})"
    else:
        return
    raise _BlamedError(printable(f"{path}: {cause}")) from None


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A file for the user, which appears only once it is whole."""
    # Renaming over /dev/stdout or a pipe would destroy it.
    with blaming(path), path.open("wb") if path.exists() and not path.is_file() else replacing(path) as file:
        yield file


def check_text_size(path: Path) -> None:
    within("bytes of text", max(path.stat().st_size, 1), MAX_TEXT_BYTES)


def read_text(path: Path) -> str:
    check_text_size(path)
    return path.read_text(encoding="utf-8-sig")


def check_version(version: object, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise MoescopeError(f"format version {version!r:.20} is unknown (the newest is {newest}); upgrade moescope")


def model_from(facts: Any) -> Model:
    """The inverse of `dataclasses.asdict`, for facts that may have been edited."""
    try:
        return msgspec.convert(facts, Model, strict=False)
    except msgspec.ValidationError as error:
        raise MoescopeError(f"its description of the model is damaged ({error!s:.100}); record it again") from None
