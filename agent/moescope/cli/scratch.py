"""An exchange folder for the length of one command."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moescope.exchange.folder import Folder


@contextmanager
def scratch_folder(dir: Path | None) -> Iterator[Path]:
    """The folder that the user named, untouched. Otherwise an empty one, which is removed afterwards.

    That is the user's default folder if it is free, so that `status` and `rebalance` find it with no flag.
    """
    root = Folder.at(dir).root
    if dir or os.environ.get("MOESCOPE_DIR"):
        yield root
        return
    try:
        root.mkdir(0o700)
    except FileExistsError:
        root = Path(tempfile.mkdtemp(prefix="moescope-", dir=root.parent))
    try:
        yield root
    finally:
        shutil.rmtree(root, ignore_errors=True)
