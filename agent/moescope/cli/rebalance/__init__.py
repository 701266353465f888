"""The `rebalance` command."""

from __future__ import annotations

import getpass
import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from moescope.api.control import MAX_WAIT_SECONDS, Author, ControlStatus, JobStatus, Request
from moescope.cli.client import Client, Dir, EngineLabel, ModelLabel, Url
from moescope.cli.group import Group, new_app, run_app
from moescope.cli.rebalance.text import figures_table, parse_duration, parse_layers, status_lines
from moescope.errors import MoescopeError, printable

PENDING = 3  # the exit status when the engine has not applied the change yet

_COMMANDS = {
    "plan": "Plan which GPU holds which expert.",
    "size": "Compare numbers of GPUs and spare slots, on unseen traffic.",
    "evaluate": "Measure what a temperature or a bias costs in quality, offline.",
}


class _Rebalance(Group):
    package, summaries = __name__, _COMMANDS


def _flag(name: str, help: str) -> Any:
    return Option(name, help=help)


def command(
    context: typer.Context,
    tau: Annotated[str | None, Option(metavar="X|auto", help="Router temperature. It cannot balance load.")] = None,
    bias: Annotated[float | None, Option(metavar="BOUND", help="Fit a selection bias, in logits.")] = None,
    load_bias: Annotated[Path | None, Option(help="Apply a saved bias.")] = None,
    save_bias: Annotated[Path | None, Option(help="Save the bias in force.")] = None,
    cooldown: Annotated[bool | None, _flag("--cooldown/--no-cooldown", "Standardise and clamp the logits.")] = None,
    cache_size: Annotated[int | None, Option(help="Resident experts a layer, in the expert cache.")] = None,
    capacity_factor: Annotated[float | None, Option(help="For DeepSpeed, which drops tokens.")] = None,
    pause: Annotated[bool | None, _flag("--pause/--resume", "Stop or restart the hook's recording.")] = None,
    freeze: Annotated[bool | None, _flag("--freeze/--unfreeze", "Stop or restart all automation.")] = None,
    reset: Annotated[bool, _flag("--reset", "Undo all manual and automatic changes.")] = False,
    status: Annotated[bool, _flag("--status", "Show the changes in force, recommendations and journal.")] = False,
    dry_run: Annotated[bool, _flag("--dry-run", "Predict the effect on live logits, and change nothing.")] = False,
    ttl: Annotated[str | None, Option(metavar="DURATION", help="Lapse after this long, such as 10m.")] = None,
    layers: Annotated[str | None, Option(metavar="LIST", help="Only these layers, such as 3,10-12.")] = None,
    force: Annotated[bool, _flag("--force", "Take another checkpoint's bias, or a tau that upsets routing.")] = False,
    everywhere: Annotated[bool, _flag("--all", "In every pod of the model: one, checked, then waves.")] = False,
    skip_unreachable: Annotated[bool, _flag("--skip-unreachable", "Let --all go on without some pods.")] = False,
    reason: Annotated[str, Option(metavar="TEXT", help="Why, for the journal.", show_default=False)] = "",
    wait: Annotated[float, Option(metavar="SECONDS", help="How long to wait for the engine.")] = 15,
    as_json: Annotated[bool, _flag("--json", "Print JSON.")] = False,
    dir: Dir = None,
    url: Url = None,
    model: ModelLabel = None,
    engine: EngineLabel = None,
) -> None:
    """Change a running engine's routing. Exit status: 0 done, 2 refused or failed, 3 still pending."""
    if context.invoked_subcommand:
        return
    numbers = {"tau": _temperature(tau), "bias": bias, "cache_size": cache_size, "capacity_factor": capacity_factor}
    asked: dict[str, Any] = numbers | {"cooldown": cooldown, "paused": pause, "reset": reset or None}
    changing = load_bias is not None or any(value is not None for value in asked.values())
    if not changing and (dry_run or force or ttl is not None or layers is not None):
        raise MoescopeError("--dry-run, --ttl, --layers and --force need something to change, such as --tau")
    if not (changing or status or save_bias or freeze is not None):
        raise MoescopeError("give --tau, --bias, --cache-size, --capacity-factor, --reset or --status; see --help")
    if dry_run and (save_bias or freeze is not None):
        raise MoescopeError("--dry-run does not go with --save-bias or --freeze")
    if not 0 <= wait <= MAX_WAIT_SECONDS:
        raise MoescopeError(f"--wait must be from 0 to {MAX_WAIT_SECONDS} seconds, not {wait}")
    if everywhere and (status or save_bias or engine):
        raise MoescopeError(
            "--status, --save-bias and --engine are for one pod; `moescope status --all` lists them all"
        )
    if skip_unreachable and not everywhere:
        raise MoescopeError("--skip-unreachable goes only with --all")
    author, request = author_of(reason), {}
    if changing:
        asked |= {"ttl": parse_duration(ttl), "layers": parse_layers(layers), "dry_run": dry_run, "force": force}
        request = _request(asked, load_bias)
    if everywhere:
        from moescope.api.fleet import FleetRequest
        from moescope.cli.rebalance.fleet import change_all

        order = FleetRequest(author, Request(**request) if changing else None, freeze, model, wait, skip_unreachable)
        raise typer.Exit(PENDING if change_all(order, dir, url, as_json).state == "pending" else 0)
    client = Client.find(dir, url, model, engine)

    def say(line: str) -> None:
        if not as_json:
            print(printable(line), flush=True)

    answer: dict[str, Any] = {}
    pending = False
    if freeze is not None:
        answer = client.call("PUT", "control/freeze", dict, {"frozen": freeze}, **vars(author))
        say("Frozen: the controller takes no action. Changes in force stay until --reset." if freeze else "Unfrozen.")
    if changing:
        job = follow_job(client, client.call("POST", "control/actions", JobStatus, request, **vars(author)), wait, say)
        answer, pending = asdict(job), job.state != "done"
    if save_bias and not pending:
        from moescope.formats.bias import write_bias_file

        write_bias_file(save_bias, client.call("GET", "control/bias", dict))
        say(f"Saved the bias to {save_bias}.")
    if status:
        control = client.call("GET", "control", ControlStatus)
        answer = asdict(control)
        for line in status_lines(control):
            say(line)
    if as_json:
        print(json.dumps(answer, indent=2))
    if pending:
        raise typer.Exit(PENDING)


def author_of(reason: str) -> Author:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        user = f"uid {os.getuid()}"
    author = Author(printable(f"{user}@{os.uname().nodename}"), reason)
    author.check()
    return author


def _temperature(text: str | None) -> float | str | None:
    try:
        return text if text in (None, "auto") else float(str(text))
    except ValueError:
        raise MoescopeError(f"--tau must be a number from 0.1 to 10, or auto, not {text!r}") from None


def _request(asked: dict[str, Any], bias_file: Path | None) -> dict[str, Any]:
    request = {name: value for name, value in asked.items() if value is not None}
    if bias_file:
        from moescope.formats.bias import read_bias_file

        request["bias_document"] = read_bias_file(bias_file)
    Request(**request).check()
    return request


def follow_job(client: Client, job: JobStatus, wait: float, say: Callable[[str], None]) -> JobStatus:
    """Prints the job's lines as they come. `wait` does not limit the measuring, which the agent ends by itself."""
    deadline, said = time.monotonic() + wait, 0
    while True:
        for line in job.lines[said:]:
            say(line)
        said = len(job.lines)
        if job.state == "failed":
            raise MoescopeError(job.error)
        if job.state == "done" or (job.state != "measuring" and time.monotonic() > deadline):
            break
        time.sleep(0.1)
        job = client.call("GET", f"control/actions/{job.id}", JobStatus)
    for line in (
        figures_table(job.figures) if job.state == "done" else [f"Pending: {job.waiting or 'not in force yet'}"]
    ):
        say(line)
    return job


def main() -> None:
    run_app(new_app(cls=_Rebalance, callback=command, invoke_without_command=True, no_args_is_help=True))
