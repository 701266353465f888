"""Settings that name a file."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator


def at_home(path: Path) -> Path:
    """No shell has expanded a `~` in a config file, or in a variable of a manifest."""
    return Path(os.path.expanduser(path))


UserPath = Annotated[Path, AfterValidator(at_home)]


def written_at(path: Path | None) -> int | None:
    """For noticing a change. None without a file; reading it will name the cause."""
    try:
        return path.stat().st_mtime_ns if path else None
    except OSError:
        return None
