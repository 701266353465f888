"""What every format becomes, and the limits that all of them share."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import msgspec

from moescope.atomic import replacing
from moescope.errors import MoescopeError, printable, within
from moescope.routing.model import Model
from moescope.routing.steps import Steps
from moescope.routing.tally import Tally

STEP_TOKENS = 512
MAX_TOKENS = 100_000_000
MAX_TEXT_BYTES = 64 << 20


class Recording(Protocol):
    """The routing that a file holds."""

    @property
    def model(self) -> Model: ...

    @property
    def tokens(self) -> int:
        """Tokens through the busiest layer."""

    @property
    def depth(self) -> int:
        """The model's layers, dense ones included, as far as the file shows them."""

    @property
    def stepwise(self) -> bool:
        """Whether the file keeps tokens in order, as a trace does, and not only their sums."""

    @property
    def assumed(self) -> frozenset[str]:
        """Which of the model's "experts" and "top_k" the file does not state, and were worked out from its numbers."""

    def steps(self, step_tokens: int = STEP_TOKENS) -> Iterator[Steps]:
        """Batches of step records, in order and of bounded size. Sums are one record with `passes` of 0."""

    def tally(self) -> Tally:
        """The sum of it all. A trace is cut into steps of STEP_TOKENS."""


@dataclass(frozen=True)
class Hints:
    """What the caller knows, for formats that do not say."""

    name: str
    experts: int | None = None
    top_k: int | None = None


class _BlamedError(MoescopeError):
    """Names its file already."""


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


def read_text(path: Path) -> str:
    within("bytes of text", max(path.stat().st_size, 1), MAX_TEXT_BYTES)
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
