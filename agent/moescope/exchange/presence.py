"""How an agent claims an exchange folder, and how commands find it there."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from typing import BinaryIO

from moescope.atomic import replacing
from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder, is_locked

ADDRESS, TOKEN = "address", "token"


class FolderTaken(MoescopeError):
    pass


class Presence:
    """One agent per folder, since two controllers would fight."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock: BinaryIO | None = None

    def maintain(self, url: str, token: str) -> None:
        """Claims the folder and writes whatever is missing or wrong in it. Raises OSError or FolderTaken."""
        self._folder.create_for_agent()
        if self._lock is None or not os.fstat(self._lock.fileno()).st_nlink:
            lock = open(os.open(self._folder.agent / "lock", os.O_WRONLY | os.O_CREAT, 0o644), "wb")  # noqa: SIM115
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
                raise FolderTaken(f"another agent already watches {self._folder.root}") from None
            self._lock = lock
        for name, text, mode in ((TOKEN, token, 0o600), (ADDRESS, url, 0o644)):
            if read_notice(self._folder, name) != text:
                with replacing(self._folder.agent / name, mode) as file:
                    file.write(text.encode())

    def close(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                (self._folder.agent / ADDRESS).unlink()
            self._lock.close()
            self._lock = None


def is_watched(folder: Folder) -> bool:
    return is_locked(folder.agent / "lock") is True


def read_notice(folder: Folder, name: str) -> str | None:
    """The agent's ADDRESS or TOKEN, if it is there and this user may read it."""
    try:
        with (folder.agent / name).open(encoding="ascii") as file:
            return file.read(4096)
    except (OSError, UnicodeDecodeError):
        return None
