"""`moescope check`."""

from __future__ import annotations

import json
import math
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from moescope.api.check import FAILING, CheckReport, CheckStatus, worst_of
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
    if checkpoint:
        report = _check_checkpoint(checkpoint, dtype, device, first_layers, _read(against), out)
    else:
        report = _check_engine(Client.find(dir, url, model, engine), _read(against), out)
    _show(report, as_json)
    raise typer.Exit(int(report.verdict in FAILING))


def _check_checkpoint(
    name: str, dtype: str, device: str | None, layers: int | None, reference: Check | None, out: Path | None
) -> CheckReport:
    from moescope.offline.pretrained import load_checkpoint

    model, tokenizer, has_head = load_checkpoint(name, dtype, device, layers)

    from moescope.formats.check import write_check
    from moescope.health.checks.compare import judge_check
    from moescope.offline.check import run_check  # Only now is torch known to be there.

    made = run_check(model, tokenizer, whole=has_head)
    if out:
        write_check(out, made)
    return judge_check(made, reference)


def _check_engine(client: Client, reference: Check | None, out: Path | None) -> CheckReport:
    """The report of the worst replica."""
    status = client.call("POST", "check", CheckStatus)
    while status.running:
        time.sleep(_POLL_SECONDS)
        status = client.call("GET", "check", CheckStatus)
    if status.failed or status.worst is None:
        raise MoescopeError(f"the check could not run: {status.problem or 'the baseline was reset meanwhile'}")
    if out:
        from moescope.formats.check import write_check

        write_check(out, _download(client, None))
    if reference is None:
        return status.worst
    from moescope.health.checks.compare import judge_check

    numbers = (each.replica for each in status.replicas)
    worst = worst_of(replace(judge_check(_download(client, n), reference), replica=n) for n in numbers) or status.worst
    # JSON has no NaN, so the loss does not travel.
    placed = client.call("POST", "check/holders", CheckReport, asdict(replace(worst, loss=None)))
    return replace(placed, loss=worst.loss)


def _download(client: Client, replica: int | None) -> Check:
    from moescope.formats.check import read_check

    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        file.write(client.call("GET", "check/file", bytes, replica=replica))
        file.flush()
        return read_check(Path(file.name))


def _read(path: Path | None) -> Check | None:
    if path is None:
        return None
    from moescope.formats.check import read_check

    return read_check(path)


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
