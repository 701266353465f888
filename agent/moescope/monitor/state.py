"""Where the agent keeps baselines, snapshots and the journal."""

import hashlib
import logging
import os
import shutil
from pathlib import Path

from moescope.atomic import replacing
from moescope.exchange.folder import Folder

log = logging.getLogger("moescope")


def default_state_dir(folder: Folder) -> Path:
    """One that outlasts a reboot, for each exchange folder. It takes over the state that is in the exchange folder."""
    inside, digest = folder.agent / "state", hashlib.sha256(os.fsencode(folder.root.resolve())).hexdigest()
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    lasting = Path(home, "moescope", f"{folder.root.name[:64]}-{digest[:12]}")
    try:
        if not lasting.is_absolute():
            raise OSError("this user has no home")
        lasting.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(lasting, os.W_OK):
            raise OSError(f"{lasting} is read-only")
        if os.path.isdir(inside):
            _take_over(inside, lasting)
    except OSError as error:
        log.warning("baselines and the journal will not outlast %s (%s); set state_dir", folder.root, error)
        return inside
    return lasting


def _take_over(old: Path, new: Path) -> None:
    """Of two versions of a file the later one stays, and two journals are joined."""
    for source in filter(Path.is_file, old.rglob("*")):
        target = new / source.relative_to(old)
        target.parent.mkdir(parents=True, exist_ok=True)
        versions = sorted(filter(Path.exists, (target, source)), key=os.path.getmtime)
        if source.suffix == ".jsonl":
            lines = dict.fromkeys(line for path in versions for line in path.read_bytes().splitlines())
            content = b"".join(line + b"\n" for line in lines)
        else:
            content = versions[-1].read_bytes()
        written = os.path.getmtime(versions[-1])
        with replacing(target) as file:
            file.write(content)
        os.utime(target, (written, written))  # The oldest baselines and snapshots are the first to go.
    shutil.rmtree(old)
    log.info("moved the baselines and the journal from %s to %s", old, new)
