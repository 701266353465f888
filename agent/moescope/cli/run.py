"""`moescope run`."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from moescope.cli.agent import Auto, Config, Listen, Profile, start_logging
from moescope.cli.child import run_child, signals_held
from moescope.cli.client import Dir
from moescope.cli.scratch import scratch_folder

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
    with ExitStack() as stack:
        blocked = stack.enter_context(signals_held())  # First, since importing NumPy starts threads.

        from moescope.exchange.presence import is_watched
        from moescope.server.serving import serving
        from moescope.settings.live import LiveSettings
        from moescope.settings.sources import load_settings

        log = start_logging()
        flags = {"dir": dir, "listen": listen, "profile": profile, "auto": auto}
        given = load_settings(flags, config)
        root = stack.enter_context(scratch_folder(given.dir))
        # No later command would find the state of a folder with a random name.
        state_dir = None if given.state_dir or root == given.folder.root else root / "agent" / "state"
        settings = LiveSettings(flags | {"dir": root, "state_dir": state_dir}, config)
        if is_watched(settings().folder):
            log.info("an agent already watches %s", root)
        else:
            log.info("watching %s at %s", root, stack.enter_context(serving(settings)).url)
        path = os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH"))))
        status = run_child(program, os.environ | {"MOESCOPE_DIR": str(root), "PYTHONPATH": path}, blocked)
    raise typer.Exit(status if status >= 0 else 128 - status)
