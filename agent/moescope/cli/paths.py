"""Keeps a command's output from taking the place of its input."""

from pathlib import Path


def would_overwrite(out: Path | None, *inputs: Path | None) -> bool:
    return bool(out and out.exists() and any(path and path.exists() and out.samefile(path) for path in inputs))
