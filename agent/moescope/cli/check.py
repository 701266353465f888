"""`moescope check`."""

from __future__ import annotations

import json
import math
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from moescope.api.check import FAILING, CheckReport, CheckStatus
from moescope.cli.client import Client, Dir, EngineLabel, ModelLabel, Url
from moescope.cli.paths import would_overwrite
from moescope.cli.record import Dtype
from moescope.errors import MoescopeError, printable

if TYPE_CHECKING:
    from moescope.routing.check import Check

_POLL_SECONDS = 0.1


def command(
    checkpoint: Annotated[
        str | None, Option(help="Run this model in transformers, with no server: its name on the Hub, or a folder.")
    ] = None,
    against: Annotated[Path | None, Option(help="A saved check to compare with.")] = None,
    out: Annotated[Path | None, Option("--out", "-o", help="Save this check, as a reference for later ones.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    first_layers: Annotated[int | None, Option(min=1, help="Checkpoint: load only this many layers.")] = None,
    dtype: Annotated[Dtype, Option(help="Checkpoint: on a CPU, auto is float32.")] = "auto",
    device: Annotated[str | None, Option(help="Checkpoint: such as cpu or cuda:1. By default a GPU, if any.")] = None,
    dir: Dir = None,
    url: Url = None,
    model: ModelLabel = None,
    engine: EngineLabel = None,
) -> None:
    """Run a known input through a live engine or a checkpoint, and say whether the model computes correctly.

    Exits with 1 if it is suspect or broken, and with 2 if the check could not run.
    """
    if checkpoint and (dir or url or model or engine):
        raise MoescopeError(
            "--checkpoint runs a model here, and --dir, --url, --model and --engine ask an agent; choose"
        )
    if not checkpoint and (first_layers or device or dtype != "auto"):
        raise MoescopeError("--first-layers, --dtype and --device need --checkpoint")
    if would_overwrite(out, against):
        raise MoescopeError("--out would overwrite the reference; name another file")
    client = None if checkpoint else Client.find(dir, url, model, engine)
    if client and not (out or against):
        report = _ask(client)
    else:
        from moescope.formats.check import read_check, write_check
        from moescope.health.checks.compare import judge_check

        reference = read_check(against) if against else None
        live = _ask(client) if client else None
        made = _download(client) if client else _run(str(checkpoint), dtype, device, first_layers)
        if out:
            write_check(out, made)
        report = live if live and reference is None else judge_check(made, reference)
    _show(report, as_json)
    raise typer.Exit(int(report.verdict in FAILING))


def _run(name: str, dtype: str, device: str | None, layers: int | None) -> Check:
    from moescope.offline.pretrained import load_checkpoint

    model, tokenizer, has_head = load_checkpoint(name, dtype, device, layers)

    from moescope.offline.check import run_check  # Only now is torch known to be there.

    return run_check(model, tokenizer, whole=has_head)


def _ask(client: Client) -> CheckReport:
    status = client.call("POST", "check", CheckStatus)
    while status.running:
        time.sleep(_POLL_SECONDS)
        status = client.call("GET", "check", CheckStatus)
    if status.failed or status.worst is None:
        raise MoescopeError(f"the check could not run: {status.problem or 'the baseline was reset meanwhile'}")
    return status.worst


def _download(client: Client) -> Check:
    from moescope.formats.check import read_check

    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        file.write(client.call("GET", "check/file", bytes))
        file.flush()
        return read_check(Path(file.name))


def _show(report: CheckReport, as_json: bool) -> None:
    if as_json:
        unknown = {name: None for name in ("loss", "reference_loss") if not math.isfinite(getattr(report, name) or 0)}
        typer.echo(json.dumps(asdict(report) | unknown))
        return
    typer.echo(printable(f"{report.verdict}: {report.summary}"))
    if report.loss is not None:
        beside = "" if report.reference_loss is None else f", and {report.reference_loss:.3f} in the reference"
        typer.echo(f"Loss: {report.loss:.3f} nats a token{beside}.")
    if report.repeated is not None:
        typer.echo(f"List: it wrote {report.repeated:.0%} of the end.")
