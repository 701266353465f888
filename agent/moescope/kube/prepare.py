"""The init step: copies the hook to where the engine's Python will find it, with entry points and no other library."""

from __future__ import annotations

import shutil
import sys
from importlib import metadata, util
from pathlib import Path

import moescope

_HOOK = ("__init__.py", "atomic.py", "errors.py", "exchange", "hook", "routing")
_GPU_READER = ("collectors/__init__.py", "collectors/nvml")


def install(site: Path) -> None:
    """The folder appears whole or not at all, so the engine never imports half a hook."""
    if site.exists():  # init containers run again when the pod's sandbox is recreated
        return
    draft = site.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    package = Path(moescope.__file__).parent
    for part in (package / name for name in (*_HOOK, *_GPU_READER)):
        for source in part.rglob("*.py") if part.is_dir() else [part]:
            _write(draft / source.relative_to(package.parent), source.read_bytes())
    # Only the GPU reader has this folder on its path. An engine's own bindings may be old, hidden or absent.
    if (bindings := util.find_spec("pynvml")) and bindings.origin:
        _write(draft / "moescope" / "bindings" / "pynvml.py", Path(bindings.origin).read_bytes())
    # No requirements and no commands: the engine's environment has neither the agent nor its libraries.
    info = draft / f"moescope-{moescope.__version__}.dist-info"
    _write(info / "METADATA", f"Metadata-Version: 2.1\nName: moescope\nVersion: {moescope.__version__}\n".encode())
    plugins = [point for point in metadata.distribution("moescope").entry_points if point.group != "console_scripts"]
    _write(info / "entry_points.txt", "".join(f"[{p.group}]\n{p.name} = {p.value}\n" for p in plugins).encode())
    draft.rename(site)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


if __name__ == "__main__":
    install(Path(sys.argv[1]))
