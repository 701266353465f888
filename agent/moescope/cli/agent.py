"""`moescope agent`, and the options that `run` and `demo` share with it."""

from __future__ import annotations

import logging
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from moescope.cli.client import Dir

Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where to serve. By default 127.0.0.1:9663.")]
Config = Annotated[Path | None, typer.Option(envvar="MOESCOPE_CONFIG", help="A YAML file of settings.")]
Profile = Annotated[str | None, typer.Option(help="adaptive (the default) or fixed.")]
Auto = Annotated[str | None, typer.Option(metavar="LIST", help="Actions that the controller may take, as in tau,bias.")]


def command(
    dir: Dir = None,
    listen: Listen = None,
    config: Config = None,
    profile: Profile = None,
    auto: Auto = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", envvar="MOESCOPE_KEEP_GOING", help="Report bad settings instead of exiting.")
    ] = False,
) -> None:
    """Watch an exchange folder, and serve its metrics and the live page."""
    from moescope.server.serving import serving
    from moescope.settings.live import LiveSettings

    log = start_logging()
    stop = stop_signal()
    flags = {"dir": dir, "listen": listen, "profile": profile, "auto": auto}
    with serving(LiveSettings(flags, config, keep_going=keep_going)) as agent:
        log.info("watching %s at %s", agent.monitor.folder.root, agent.url)
        stop.wait()


def start_logging() -> logging.Logger:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    log = logging.getLogger("moescope")
    log.setLevel(logging.INFO)
    return log


def stop_signal() -> threading.Event:
    """Set by Ctrl-C and by SIGTERM."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    return stop
