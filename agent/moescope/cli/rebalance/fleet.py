"""`rebalance --all`."""

from __future__ import annotations

import json
import signal
import time
from dataclasses import asdict
from pathlib import Path

from moescope.api.fleet import CommandStatus, FleetRequest
from moescope.cli.fleet import Running, find_fleet
from moescope.cli.rebalance.text import figures_table
from moescope.errors import MoescopeError, printable

_POLL_SECONDS = 0.2
_LOST = (
    "Changes that were still on trial lapse by themselves, and any that were kept reach every pod; "
    "`moescope status --all` shows which"
)


def change_all(order: FleetRequest, dir: Path | None, url: str | None, as_json: bool) -> CommandStatus:
    """Prints its progress. Raises MoescopeError if it has failed."""
    order.check()
    progress = _follow(find_fleet(dir, url).start(order), quiet=as_json)
    for line in [json.dumps(asdict(progress), indent=2)] if as_json else figures_table(progress.figures):
        print(line)
    if progress.state == "failed":
        raise MoescopeError(progress.error)
    return progress


def _follow(running: Running, quiet: bool) -> CommandStatus:
    """Ctrl-C, SIGTERM or a lost terminal undoes the change and waits for that. A second one ends the command."""
    interrupted, said = [], 0

    def interrupt(number: int, _: object) -> None:
        interrupted.append(signal.signal(number, signal.SIG_DFL))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    while True:
        try:
            if interrupted:
                running.cancel("it was interrupted")
            progress = running.progress()
        except MoescopeError as error:
            raise MoescopeError(f"{error}. {_LOST}") from None
        for line in () if quiet else progress.lines[said:]:
            print(printable(line), flush=True)
        said = len(progress.lines)
        if progress.state != "running":
            return progress
        time.sleep(_POLL_SECONDS)
