"""`moescope run`."""

from __future__ import annotations

import os
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from moescope.cli.agent import Auto, Config, Listen, Profile, start_logging
from moescope.cli.client import Dir
from moescope.cli.scratch import scratch_folder
from moescope.errors import MoescopeError

CONTEXT = {"allow_interspersed_args": False}

_BOOT = Path(__file__).parents[1] / "hook" / "boot"


def command(
    program: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    dir: Dir = None,
    listen: Listen = None,
    config: Config = None,
    profile: Profile = None,
    auto: Auto = None,
) -> None:
    """Run COMMAND with the hook attached to the models that it uses, and an agent beside it. Exits as COMMAND does."""
    from moescope.exchange.presence import is_watched
    from moescope.server.serving import serving
    from moescope.settings.live import LiveSettings
    from moescope.settings.sources import load_settings

    log = start_logging()
    flags = {"dir": dir, "listen": listen, "profile": profile, "auto": auto}
    with ExitStack() as stack:
        given = load_settings(flags, config)
        root = stack.enter_context(scratch_folder(given.dir))
        # No later command would find the state of a folder with a random name.
        state_dir = None if given.state_dir or root == given.folder.root else root / "agent" / "state"
        settings = LiveSettings(flags | {"dir": root, "state_dir": state_dir}, config)
        if is_watched(settings().folder):
            log.info("an agent already watches %s", root)
        else:
            log.info("watching %s at %s", root, stack.enter_context(serving(settings)).url)
        status = _run(program, root)
    raise typer.Exit(status if status >= 0 else 128 - status)


def _run(program: list[str], root: Path) -> int:
    path = os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH"))))
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, _: object) -> None:
        if child is None:
            early.append(number)
        elif number != signal.SIGINT or not _has_terminal():  # A terminal has sent Ctrl-C to the child already.
            child.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, forward)
    try:
        # The shell's open files are the program's. The agent's own are not inheritable.
        environment = os.environ | {"MOESCOPE_DIR": str(root), "PYTHONPATH": path}
        child = subprocess.Popen(program, env=environment, close_fds=False)
    except OSError as error:
        raise MoescopeError(f"cannot run {program[0]!r}: {error.strerror}") from None
    for pending in early:
        child.send_signal(pending)
    return child.wait()


def _has_terminal() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
