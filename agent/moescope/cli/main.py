"""The `moescope` command."""

from __future__ import annotations

from typing import Annotated

import typer

from moescope import __version__
from moescope.cli.group import Group, new_app, run_app

COMMANDS = {
    "demo": "Show the whole product on one machine.",
    "agent": "Watch an exchange folder, and serve its metrics and the live page.",
    "run": "Run a command with the hook attached, and an agent beside it.",
    "status": "Show the live page's contents in the terminal.",
    "check": "Find out whether the model computes correctly, and where it does not.",
    "doctor": "Find out why nothing shows up.",
    "replay": "Publish traces to an exchange folder, as an engine would.",
    "record": "Save a trace from a model, or a load file from an agent.",
    "report": "Judge a trace or a load file.",
    "baseline": "Export, pin or reset the baseline.",
    "inject": "Add the sidecar to a Kubernetes manifest.",
}


class _Moescope(Group):
    package, summaries = "moescope.cli", COMMANDS


def _show_version(asked: bool) -> None:
    if asked:
        print(f"moescope {__version__}")
        raise typer.Exit


def moescope(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Health monitor for Mixture-of-Experts inference."""


def main() -> None:
    run_app(new_app(cls=_Moescope, callback=moescope, no_args_is_help=True))
