"""`moescope baseline`: what a running agent takes for healthy."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from moescope.cli.client import Client, Dir, EngineLabel, ModelLabel, Url
from moescope.errors import printable

ROUTE = "/api/v1/baseline"

app = typer.Typer(rich_markup_mode=None, help="Export, pin or reset the baseline. With no command, show its state.")


@app.callback(invoke_without_command=True)
def show(
    context: typer.Context, dir: Dir = None, url: Url = None, model: ModelLabel = None, engine: EngineLabel = None
) -> None:
    if context.invoked_subcommand is None:
        _print(_call(context, "GET"))


@app.command()
def export(
    context: typer.Context,
    out: Annotated[Path, typer.Argument(help="The load file to write.")],
    dir: Dir = None,
    url: Url = None,
    model: ModelLabel = None,
    engine: EngineLabel = None,
) -> None:
    """Save the baseline as a load file."""
    from moescope.formats import read_load_document, write_load

    load = read_load_document(_call(context, "GET", "/load"))
    write_load(out, load.model, load.tally())
    typer.echo(f"Saved a baseline of {load.tokens:,} tokens.", err=True)


@app.command()
def pin(
    context: typer.Context,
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
    _print(_call(context, "PUT", body=document, force=force))


@app.command()
def reset(
    context: typer.Context, dir: Dir = None, url: Url = None, model: ModelLabel = None, engine: EngineLabel = None
) -> None:
    """Forget the baseline, pinned or learned, and learn from the next tokens."""
    _print(_call(context, "DELETE"))


def _call(context: typer.Context, method: str, part: str = "", body: Any = None, **query: Any) -> Any:
    """The options that find the engine may stand before or after the command."""
    outer = (context.parent or context).params
    dir, url, model, engine = (context.params[name] or outer.get(name) for name in ("dir", "url", "model", "engine"))
    return Client.find(dir and Path(dir), url).call(method, ROUTE + part, body, model=model, engine=engine, **query)


def _print(baseline: dict[str, Any]) -> None:
    source = f", from {baseline['file']}" if baseline["file"] else ""
    for line in (f"The baseline is {baseline['state']}: {baseline['tokens']:,} tokens{source}.", *baseline["notes"]):
        print(printable(line))
