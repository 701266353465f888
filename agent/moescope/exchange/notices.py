"""How an engine that cannot be watched at all says so, both ends. It has no rank to report through."""

import fcntl
import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress

from moescope.exchange.folder import Folder, is_locked
from moescope.exchange.users import ENGINE_UID, check_owner

SUFFIX = ".notice"
_MAX_BYTES = 2000


def post(folder: Folder, text: str) -> bool:
    """Shows the text for as long as this process lives. False if another process already does. Raises OSError."""
    content = text.encode(errors="replace")[:_MAX_BYTES]
    folder.create()
    path = folder.ranks / (hashlib.sha256(content).hexdigest()[:16] + SUFFIX)
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)  # It stays open, and so locked, for good.
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(file)
        return False
    os.fchmod(file, 0o644)
    os.write(file, content)
    return True


def posted(folder: Folder, names: Iterable[str]) -> list[str]:
    """The notices of running engines, among these files of `folder.ranks`."""
    texts = []
    for path in (folder.ranks / name for name in sorted(names) if name.endswith(SUFFIX)):
        with suppress(OSError):
            check_owner(path, path.lstat().st_uid, ENGINE_UID)
            if path.is_file() and is_locked(path):
                with path.open(encoding="utf-8", errors="replace") as file:
                    texts.append(file.read(_MAX_BYTES))
    return texts
