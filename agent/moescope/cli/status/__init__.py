"""`moescope status`."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from moescope.api.health import Severity, at_least
from moescope.api.state import STATES
from moescope.api.status import Heatmap, RecentTrends, Status
from moescope.cli.client import Client, Dir, EngineLabel, ModelLabel, Url
from moescope.errors import MoescopeError

if TYPE_CHECKING:
    from rich.console import RenderableType


def command(
    dir: Dir = None,
    url: Url = None,
    model: ModelLabel = None,
    engine: EngineLabel = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it current, until Ctrl-C.")] = False,
    everywhere: Annotated[bool, typer.Option("--all", help="List this agent and its peers, worst first.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the agent's own answer.")] = False,
    fail_on: Annotated[
        Severity | None,
        typer.Option(case_sensitive=False, help="Exit with 1 if a condition or a status is this severe."),
    ] = None,
) -> None:
    """Show the live page's contents in the terminal."""
    if watch and fail_on:
        raise MoescopeError("--watch never ends by itself, so it cannot go with --fail-on")
    if watch and everywhere:
        raise MoescopeError("--watch would ask every pod each second, so it cannot go with --all")
    if everywhere:
        from moescope.cli.fleet import find_fleet
        from moescope.cli.status import fleet

        pods = fleet.worst_first(find_fleet(dir, url).survey(), model, engine)
        print(json.dumps({"pods": [vars(pod) for pod in pods]}) if as_json else "\n".join(fleet.lines(pods)))
        failed = fleet.failures(pods, fail_on) if fail_on else []
    else:
        connect = partial(Client.find, dir, url, model, engine)
        if as_json:
            print(json.dumps(connect().call("GET", "status", dict)))
        else:
            _show(connect, watch)
        failed = _failures(connect().call("GET", "status", Status), fail_on) if fail_on else []
    if failed:
        typer.echo(f"Failed on {', '.join(failed)}", err=True)
        raise typer.Exit(1)


def _failures(status: Status, fail_on: Severity) -> list[str]:
    """The conditions that are so severe, or else the agent's status if that is."""
    severe, held = at_least(fail_on), (verdict for engine in status.engines for verdict in engine.health.verdicts)
    conditions = list(dict.fromkeys(verdict.condition for verdict in held if verdict.severity in severe))
    return conditions or [status.status] * (STATES[status.status].severity in severe)


def _show(connect: Callable[[], Client], watch: bool) -> None:
    from rich.console import Console
    from rich.text import Text

    from moescope.cli.status.view import EngineView, render

    console = Console(markup=False, emoji=False, highlight=False)

    def current(height: int | None = None) -> RenderableType:
        client = connect()
        status, views = client.call("GET", "status", Status), []
        for own in status.engines:
            heatmap = client.call("GET", "heatmap", Heatmap, model=own.model, engine=own.engine)
            history = client.call("GET", "history", RecentTrends, model=own.model, engine=own.engine)
            views.append(EngineView(own, heatmap, history))
        return render(status, views, console.width, height)

    if not watch:
        console.print(current())
        return
    from rich.live import Live

    with suppress(KeyboardInterrupt), Live(current(console.height), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(1)
            try:
                live.update(current(console.height), refresh=True)
            except MoescopeError as error:  # The agent may be restarting.
                live.update(Text(str(error), "red"), refresh=True)
