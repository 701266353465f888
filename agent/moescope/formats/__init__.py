"""One reader for every file that holds routing. Each format is a module of this package."""

from __future__ import annotations

import zipfile
from os import PathLike
from pathlib import Path

from moescope.errors import MoescopeError
from moescope.formats import load, npy, pt, table, trace
from moescope.formats.load import load_document, read_load_document, write_load
from moescope.formats.recording import STEP_TOKENS, Hints, blaming
from moescope.formats.trace import Routes, write_trace

__all__ = [
    "STEP_TOKENS",
    "Recording",
    "Routes",
    "load_document",
    "open_routing",
    "read_load_document",
    "write_load",
    "write_trace",
]

# The routing that a file holds. Both kinds have the same `model`, `tokens`, `depth`, `assumed`, `steps` and `tally`.
Recording = load.Load | trace.Trace


def open_routing(path: str | PathLike[str], *, experts: int | None = None, top_k: int | None = None) -> Recording:
    """Opens a trace, a load file or an engine's dump, whatever its name. Counts are read now, a trace when it is used.

    `experts` and `top_k` stand in where the file does not say.
    """
    path = Path(path)
    with blaming(path):
        recording = _open(path, Hints(path.stem, experts, top_k))
        model = recording.model
        if experts not in (None, model.experts):
            raise MoescopeError(f"it has {model.experts} experts, not the {experts} given")
        if top_k not in (None, model.top_k):
            raise MoescopeError(f"it has {model.top_k} experts a token, not the {top_k} given")
        return recording


def _open(path: Path, hints: Hints) -> Recording:
    if path.exists() and not path.is_file():
        raise MoescopeError("not a regular file; give a trace, a load file or an engine's dump")
    with path.open("rb") as file:
        start = file.read(256)
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            from_torch = any(name.endswith("/data.pkl") for name in archive.namelist())
        return pt.read(path, hints) if from_torch else trace.read(path)
    if start.startswith(b"\x93NUMPY"):
        return npy.read(path, hints)
    if start.startswith(b"\x80"):
        raise MoescopeError("a pickle, which can run code and is never loaded; save it with numpy.savez or as JSON")
    if not start:
        raise MoescopeError("the file is empty")
    if path.suffix.lower() in (".npz", ".npy", ".pt"):
        raise MoescopeError(f"does not start as a {path.suffix} file does; it is damaged or has the wrong suffix")
    if path.suffix.lower() == ".json" or start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        return load.read(path, hints)
    return table.read(path, hints)
