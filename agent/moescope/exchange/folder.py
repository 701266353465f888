"""Where things are in the exchange folder, and who may write them."""

from __future__ import annotations

import fcntl
import os
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_SHARED = 0o1777  # As /tmp: any user adds files, and only their owner replaces them.


def _private_root() -> Path:
    memory = Path("/dev/shm")
    return (memory if memory.is_dir() else Path(tempfile.gettempdir())) / f"moescope-{os.getuid()}"


@dataclass(frozen=True)
class Folder:
    root: Path

    @classmethod
    def at(cls, path: str | os.PathLike[str] | None = None) -> Folder:
        """The folder at `path`, else at MOESCOPE_DIR, else this user's private one."""
        return cls(Path(os.path.expanduser(path or os.environ.get("MOESCOPE_DIR") or _private_root())).absolute())

    @cached_property
    def ranks(self) -> Path:
        """Every rank writes its own files here."""
        return self.root / "ranks"

    @cached_property
    def agent(self) -> Path:
        """Only the agent's user writes here."""
        return self.root / "agent"

    def state(self, instance: str) -> Path:
        return self.ranks / f"{instance}.state"

    def steps(self, instance: str, batch: int) -> Path:
        return self.ranks / f"{instance}.{batch}.steps"

    def lock(self, instance: str) -> Path:
        return self.ranks / f"{instance}.lock"

    def create(self) -> None:
        """Makes what is missing, so that either side can start first. A folder that exists keeps its mode."""
        private = self.root == _private_root()
        _make(self.root, 0o700 if private else _SHARED)
        if private and self.root.lstat().st_uid != os.getuid():
            raise PermissionError(f"{self.root} belongs to another user; set MOESCOPE_DIR")
        _make(self.ranks, _SHARED)

    def create_for_agent(self) -> None:
        self.create()
        _make(self.agent, 0o755)
        if self.agent.lstat().st_uid != os.getuid():
            raise PermissionError(f"{self.agent} belongs to another user; run the agent as that user, or remove it")

    def has_ended(self, instance: str) -> bool:
        """True only if the rank is gone for good: the kernel frees its lock however it dies, but not if it hangs."""
        return is_locked(self.lock(instance)) is False


def is_locked(path: Path) -> bool | None:
    """Whether a process holds this lock file. None if the file cannot be opened."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _make(path: Path, mode: int) -> None:
    if not path.is_dir():
        path.mkdir(mode, parents=True, exist_ok=True)
        if path.stat().st_uid == os.getuid():
            path.chmod(mode)
