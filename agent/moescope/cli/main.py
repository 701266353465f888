"""The `moescope` command. Only the subcommand that was asked for is imported."""

from __future__ import annotations

import importlib
import sys
from typing import Annotated

import typer

from moescope import __version__
from moescope.errors import MoescopeError, printable

COMMANDS = {
    "demo": "Show the whole product on one machine.",
    "agent": "Watch an exchange folder, and serve its metrics and the live page.",
    "run": "Run a command with the hook attached, and an agent beside it.",
    "status": "Show the live page's contents in the terminal.",
    "doctor": "Find out why nothing shows up.",
    "replay": "Publish traces to an exchange folder, as an engine would.",
    "record": "Save a trace from a model, or a load file from an agent.",
    "report": "Judge a trace or a load file.",
    "baseline": "Export, pin or reset the baseline.",
    "inject": "Add the sidecar to a Kubernetes manifest.",
}


def new_app() -> typer.Typer:
    # Rich would double the start-up time of --help.
    return typer.Typer(
        add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
    )


def run_app(app: typer.Typer) -> None:
    """Runs it, with one line and status 2 for an error that the user can mend."""
    try:
        app()
    except MoescopeError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(2)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"moescope {__version__}")
        raise typer.Exit


def main() -> None:
    app = new_app()

    @app.callback()
    def moescope(
        version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
    ) -> None:
        """Health monitor for Mixture-of-Experts inference."""

    for name, summary in COMMANDS.items():
        module = importlib.import_module(f"moescope.cli.{name}") if sys.argv[1:2] == [name] else None
        if module is None:
            app.command(name, short_help=summary)(lambda: None)
        elif hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    run_app(app)
