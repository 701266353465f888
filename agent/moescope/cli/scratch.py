"""An exchange folder for the length of one command."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moescope.exchange.folder import Folder
from moescope.exchange.presence import is_watched


@contextmanager
def scratch_folder(dir: Path | None) -> Iterator[Path]:
    """The folder that the user named, else the default one, where `status` and `rebalance` look, if no agent has it.

    A folder that is made here is removed afterwards.
    """
    root = Folder.at(dir).root
    if dir or os.environ.get("MOESCOPE_DIR"):
        yield root
        return
    try:
        root.mkdir(0o700)
    except FileExistsError:
        if not is_watched(Folder(root)):  # It may hold an earlier engine's totals, so it stays.
            yield root
            return
        root = Path(tempfile.mkdtemp(prefix="moescope-", dir=root.parent))
    try:
        yield root
    finally:
        shutil.rmtree(root, ignore_errors=True)
