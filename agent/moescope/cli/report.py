"""`moescope report`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from moescope.api.health import Severity, at_least
from moescope.cli.paths import would_overwrite
from moescope.errors import MoescopeError, printable


def command(
    file: Annotated[Path, typer.Argument(help="A trace, a load file, an engine's dump or a CSV.", show_default=False)],
    baseline: Annotated[Path | None, Option(help="An earlier run of the model to compare with.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    html: Annotated[Path | None, Option(metavar="OUT", help="Write one self-contained HTML file.")] = None,
    fail_on: Annotated[
        Severity | None, Option(case_sensitive=False, help="Exit with 1 if a condition this severe holds.")
    ] = None,
    require_verdict: Annotated[
        bool, Option("--require-verdict", help="Exit with 1 if there are too few tokens to judge.")
    ] = False,
    require_perplexity: Annotated[
        bool, Option("--require-perplexity", help="Exit with 1 if perplexity cannot be judged against --baseline.")
    ] = False,
    profile: Annotated[str | None, Option(help="adaptive or fixed, as for the agent.")] = None,
    config: Annotated[
        Path | None, Option(envvar="MOESCOPE_CONFIG", help="The agent's settings file, for its thresholds.")
    ] = None,
    step_tokens: Annotated[int, Option(min=1, help="Tokens in a step, for overflow and the cache.")] = 512,
    devices: Annotated[int | None, Option(min=2, help="Also judge this many GPUs, with the experts in order.")] = None,
    experts: Annotated[int | None, Option(min=1, help="Experts in a layer, if the file does not say.")] = None,
    top_k: Annotated[int | None, Option(min=1, help="Experts for a token, if the file does not say.")] = None,
) -> None:
    """Say whether the routing in a file is healthy, what changed, and what to do."""
    from moescope.formats.recording import writing
    from moescope.report.document import report
    from moescope.report.scan import ScanOptions
    from moescope.settings.sources import load_settings

    if would_overwrite(html, file, baseline):
        raise MoescopeError("--html would overwrite the input; name another file")
    if require_perplexity and not baseline:
        raise MoescopeError("--require-perplexity needs a --baseline to compare with")
    settings = load_settings({"profile": profile}, config)
    devices = devices or settings.what_if_devices or None
    options = ScanOptions(
        settings.profile, settings.conditions, settings.capacity_factor, step_tokens, devices, with_course=bool(html)
    )
    found = report(file, options, baseline, experts=experts, top_k=top_k)
    document = found.document
    if as_json:
        typer.echo(json.dumps(document))
    if html:
        from moescope.report.outline import headline
        from moescope.report.page import page

        with writing(html) as out:
            out.write(page(found).encode())
        typer.echo(printable(f"{headline(document)[1]}. Wrote {html}"), err=as_json)
    elif not as_json:
        from rich.console import Console

        from moescope.report.terminal import show

        show(document, Console())
    if failed := [held["condition"] for held in document["conditions"] if held["severity"] in at_least(fail_on)]:
        typer.echo(f"Failed on {', '.join(dict.fromkeys(failed))}", err=True)
        raise typer.Exit(1)
    if (undecided := document.get("perplexity", {}).get("undecided")) and (fail_on or require_perplexity):
        hint = "" if require_perplexity else ". --require-perplexity makes that a failure"
        typer.echo(f"Perplexity cannot be judged: {undecided}{hint}", err=True)
        if require_perplexity:
            raise typer.Exit(1)
    if not document["judged"] and (fail_on or require_verdict):
        hint = "record more" if require_verdict else "--require-verdict makes that a failure"
        typer.echo(f"Too few tokens to judge; {hint}", err=True)
        raise typer.Exit(int(require_verdict))
