"""`moescope status`."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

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
    as_json: Annotated[bool, typer.Option("--json", help="Print the agent's own answer.")] = False,
) -> None:
    """Show the live page's contents in the terminal."""
    if as_json:
        print(json.dumps(Client.find(dir, url, model, engine).call("GET", "status", dict)))
        return
    from rich.console import Console
    from rich.text import Text

    from moescope.cli.status.view import EngineView, render

    console = Console(markup=False, emoji=False, highlight=False)

    def current(height: int | None = None) -> RenderableType:
        client = Client.find(dir, url, model, engine)
        status, views = client.call("GET", "status", Status), []
        for own in status.engines:
            if model in (None, own.model) and engine in (None, own.engine):  # An agent of 0.1.0 does not filter.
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
