"""`moescope baseline`: what a running agent takes for healthy."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from moescope.api.health import BaselineStatus
from moescope.cli.client import Client, Dir, EngineLabel, ModelLabel, Url
from moescope.cli.group import Command, Group, new_app
from moescope.errors import printable

app = new_app(cls=Group, help="Export, pin or reset the baseline. With no command, show its state.")


@app.callback(invoke_without_command=True)
def show(
    context: typer.Context, dir: Dir = None, url: Url = None, model: ModelLabel = None, engine: EngineLabel = None
) -> None:
    if context.invoked_subcommand is None:
        _print(Client.find(dir, url, model, engine).call("GET", "baseline", BaselineStatus))


@app.command(cls=Command)
def export(
    out: Annotated[Path, typer.Argument(help="The load file to write.")],
    dir: Dir = None,
    url: Url = None,
    model: ModelLabel = None,
    engine: EngineLabel = None,
) -> None:
    """Save the baseline as a load file."""
    from moescope.formats import read_load_document, write_load

    load = read_load_document(Client.find(dir, url, model, engine).call("GET", "baseline/load", object))
    write_load(out, load.model, load.tally())
    typer.echo(f"Saved a baseline of {load.tokens:,} tokens.", err=True)


@app.command(cls=Command)
def pin(
    file: Annotated[Path | None, typer.Argument(help="A trace or load file. By default, the present baseline.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Take a file that comes from another checkpoint.")] = False,
    dir: Dir = None,
    url: Url = None,
    model: ModelLabel = None,
    engine: EngineLabel = None,
) -> None:
    """Stop learning, and compare with this baseline until `reset`."""
    from moescope.formats import load_document, open_routing

    document = None
    if file:
        recording = open_routing(file)
        document = load_document(recording.model, recording.tally())
        if "top_k" in recording.assumed:  # Bare counts stay bare, so that the agent supplies its model's top-k.
            del document["moescope"]
    _print(Client.find(dir, url, model, engine).call("PUT", "baseline", BaselineStatus, document, force=force))


@app.command(cls=Command)
def reset(dir: Dir = None, url: Url = None, model: ModelLabel = None, engine: EngineLabel = None) -> None:
    """Accept the model as it is: forget the baseline, and take the latest check as the reference."""
    _print(Client.find(dir, url, model, engine).call("DELETE", "baseline", BaselineStatus))


def _print(baseline: BaselineStatus) -> None:
    source = f", from {baseline.file}" if baseline.file else ""
    for line in (f"The baseline is {baseline.state}: {baseline.tokens:,} tokens{source}.", *baseline.notes):
        print(printable(line))
