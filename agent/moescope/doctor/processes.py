"""Checks whether the vLLM and SGLang servers on this machine can have loaded the plugin. It runs nothing of theirs."""

from __future__ import annotations

import os
import re
import shlex
import stat
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

import psutil

from moescope import __version__
from moescope.doctor.diagnosis import Diagnosis
from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from moescope.exchange.users import AGENT_UID, ANYONE, ENGINE_UID

# The launchers only: workers rename themselves, which wipes the record of their environment.
_SERVER = re.compile(r"(?:^|[\0/])(vllm|sglang)\0serve\0|\0-m\0(vllm|sglang)\.(?:entrypoints|launch_server)")
_SITE = re.compile(r" (/.*?/(?:site|dist)-packages)/")


def check_processes(folder: Folder, pid: int | None = None) -> Iterator[Diagnosis]:
    """Every server in sight, or the one with this `pid`."""
    if pid is not None and not psutil.pid_exists(pid):
        raise MoescopeError(f"there is no process {pid}")
    for process in psutil.process_iter() if pid is None else [psutil.Process(pid)]:
        with suppress(psutil.Error):
            if match := _SERVER.search("\0".join([*process.cmdline(), ""])):
                engine = match[1] or match[2]
                yield _check_server(process, engine, folder)
            elif pid is not None:
                yield Diagnosis("note", "plugin", f"process {pid} is not `vllm serve` or `sglang serve`")


def _check_server(process: psutil.Process, engine: str, folder: Folder) -> Diagnosis:
    name = f"{engine} (process {process.pid})"
    try:
        fault = _fault(process, engine, folder)
    except (psutil.AccessDenied, OSError):
        return Diagnosis("note", "plugin", f"cannot look into {name}", "Run this command as its user.")
    if fault is None:
        return Diagnosis("ok", "plugin", f"{name} has the plugin and this folder")
    return Diagnosis("fault", "plugin", f"{name} {fault[0]}", f"{fault[1]}, and restart it.")


def _fault(process: psutil.Process, engine: str, folder: Folder) -> tuple[str, str] | None:
    user, owner = process.uids().effective, folder.root.stat().st_uid if folder.root.exists() else 0
    # First, since the rest is hidden in another user's process.
    if not _may_write(process, folder.ranks if folder.ranks.exists() else folder.root):
        paths = shlex.join(str(path) for path in (folder.root, folder.ranks) if path.exists())
        remedy = f"Run chmod 1777 {paths}, give the agent {ENGINE_UID}={user} and the engine {AGENT_UID}={owner}"
        return f"runs as user {user}, who cannot write to the folder", remedy
    variables, own = process.environ(), Path("/proc", str(process.pid))

    def as_seen(path: str) -> Path:
        """The server may be in another container, or another working directory."""
        return own / "root" / path.lstrip("/") if path.startswith("/") else own / "cwd" / path

    if not (given := variables.get("MOESCOPE_DIR")):
        return "has no MOESCOPE_DIR, so the plugin is off", f"Set MOESCOPE_DIR={folder.root} for it"
    sites = sorted(set(_SITE.findall((own / "maps").read_text(errors="replace"))))
    places = [str(as_seen(path)) for path in (*variables.get("PYTHONPATH", "").split(os.pathsep), *sites)]
    installed = next(iter(distributions(name="moescope", path=places)), None)
    if installed is None and sites:
        return f"has no moescope in {sites[0]}", "Install moescope with the engine's own pip"
    if installed is not None and installed.version != __version__:
        return f"has moescope {installed.version}, and this is {__version__}", "Install the same release on both sides"
    # An empty list switches vLLM's plugins off, and leaves SGLang's on.
    allowed = variables.get(allowlist := f"{engine.upper()}_PLUGINS")
    if allowed is not None and (allowed or engine == "vllm") and "moescope" not in map(str.strip, allowed.split(",")):
        return f"has {allowlist} without moescope", f"Add moescope to {allowlist}"
    theirs = as_seen(given)
    if not (theirs.samefile(folder.root) if theirs.exists() and folder.root.exists() else Path(given) == folder.root):
        return f"publishes to its {given}, which is not this folder", "Give it the agent's folder, mounted in both"
    named = " ".join(variables.get(name, "") for name in (AGENT_UID, ENGINE_UID)).replace(",", " ").split()
    if owner not in (0, user) and not {str(owner), ANYONE}.intersection(named):
        return (
            f"does not trust user {owner}, who owns the folder",
            f"If that is its agent, set {AGENT_UID}={owner} for it",
        )
    return None


def _may_write(process: psutil.Process, path: Path) -> bool:
    """False only where it certainly cannot. A group's members are not known here, so its rights count for anyone."""
    user = process.uids().effective
    if user == 0 or not path.exists():
        return True

    def allows(place: Path, right: int) -> bool:
        status = place.stat()
        return bool(status.st_mode & (right << 6 if status.st_uid == user else right << 3 | right))

    return allows(path, stat.S_IWOTH) and allows(path.parent, stat.S_IXOTH)
