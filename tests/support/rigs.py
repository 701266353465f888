"""Runs programs in the environments that tests/rigs builds, against the checkout under test."""

import contextlib
import importlib.metadata
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

RIGS = Path(os.environ.get("MOESCOPE_RIGS", "~/.cache/moescope")).expanduser()
ROOT = Path(__file__).parents[2]


def in_rig(name, *command):
    """The command line that runs `command` in the rig."""
    rig = RIGS / name
    if not any(rig.glob("ready-*")):
        pytest.skip(f"missing: the {name} rig; build it with tests/rigs/{name} {rig}")
    return ["bash", "-c", '. "$0" && exec "$@"', *map(str, (rig / "activate", *command))]


def plugin_path(home):
    """A PYTHONPATH with this checkout and the entry points that it was installed with. The rig itself stays clean."""
    installed = importlib.metadata.distribution("moescope")
    metadata = home / f"moescope-{installed.version}.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    for file in installed.files:
        if file.name in ("METADATA", "entry_points.txt"):
            shutil.copy(file.locate(), metadata)
    return os.pathsep.join(map(str, (home, ROOT / "agent", ROOT / "rebalance")))


@contextlib.contextmanager
def process_group(command, log, env):
    """A process whose children end with it. Its output goes to the file `log`."""
    with log.open("w") as output:
        child = subprocess.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        yield child
    finally:
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
