"""Where things are in the exchange folder, and who may write them."""

from __future__ import annotations

import fcntl
import os
import tempfile
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from moescope.exchange.users import AGENT_UID, ENGINE_UID, UntrustedOwner, check_owner, named_users

READ_GPUS = "MOESCOPE_READ_GPUS"  # for the engine: 1 starts a process beside it that reads NVML for the agent
_SMALL_BYTES = 1 << 20  # far more than the readings of any machine's GPUs
# For two users, as /tmp: anyone adds files, and only their owner replaces them. Readers check each file's owner.
_SHARED = 0o1777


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

    @property
    def gpu_readings(self) -> Path:
        return self.ranks / "gpus.readings"

    @property
    def gpu_reader(self) -> Path:
        """The process that writes `gpu_readings` holds this lock."""
        return self.ranks / "gpus.reader"

    @property
    def gpu_users(self) -> Path:
        """The engine's processes share this lock."""
        return self.ranks / "gpus.users"

    @property
    def gpus_wanted(self) -> Path:
        return self.agent / "gpus"

    def state(self, instance: str) -> Path:
        return _inside(self.ranks, f"{instance}.state")

    def steps(self, instance: str, batch: int) -> Path:
        return self.ranks / f"{instance}.{batch}.steps"

    def check(self, instance: str) -> Path:
        return self.ranks / f"{instance}.check"

    def lock(self, instance: str) -> Path:
        return _inside(self.ranks, f"{instance}.lock")

    def schedule(self, address: str) -> Path:
        return self.agent / f"{address}.orders"

    def create(self, users: tuple[str, str] = (AGENT_UID, ENGINE_UID)) -> None:
        """Makes what is missing, so that either side can start first. A folder that exists keeps its mode.

        Anyone can take a name in /dev/shm first, so this raises UntrustedOwner for a stranger's folder.
        """
        for path in (self.root, self.ranks):
            _make(path, _SHARED if named_users(*users) else 0o700)
            for status in (path.lstat(), path.stat()):
                check_owner(path, status.st_uid, *users)

    def create_for_agent(self) -> None:
        self.create((ENGINE_UID, AGENT_UID))
        _make(self.agent, 0o755)
        if self.agent.lstat().st_uid != os.geteuid():
            raise UntrustedOwner(f"{self.agent} belongs to another user; run the agent as that user, or remove it")

    def has_ended(self, instance: str) -> bool:
        """True only if the rank is gone for good: the kernel frees its lock however it dies, but not if it hangs."""
        return is_locked(self.lock(instance)) is False


@lru_cache(maxsize=256)
def _inside(folder: Path, name: str) -> Path:
    """For the files that are opened every second: making a path takes longer than opening it."""
    return folder / name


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


def read_small(path: Path) -> bytes:
    """The start of a file that the other side wrote. A link is refused, and a pipe does not hang the reader."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
        return file.read(_SMALL_BYTES) or b""


def _make(path: Path, mode: int) -> None:
    if not path.is_dir():
        path.mkdir(mode, parents=True, exist_ok=True)
        if path.stat().st_uid == os.geteuid():
            path.chmod(mode)
