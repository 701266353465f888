"""`moescope replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from moescope.cli.client import Dir
from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder


def command(
    traces: Annotated[list[Path], typer.Argument(metavar="TRACE...", help="Traces, load files or engines' dumps.")],
    dir: Dir = None,
    step_tokens: Annotated[int, typer.Option(min=1, help="Tokens in each step.")] = 512,
    model: Annotated[str | None, typer.Option(help="The `model` label. By default, the trace's own.")] = None,
    experts: Annotated[int | None, typer.Option(min=1, help="Experts in a layer, if the file does not say.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Experts for a token, if the file does not say.")] = None,
) -> None:
    """Publish traces to an exchange folder once, as fast as possible, and exit."""
    from moescope.exchange.replay import replay
    from moescope.formats import open_routing

    folder = Folder.at(dir)
    recordings = [open_routing(path, experts=experts, top_k=top_k) for path in traces]
    for recording in recordings:
        for _ in recording.steps():  # Counters cannot be taken back, so a damaged file must publish nothing.
            pass
    try:
        replay(recordings, folder, step_tokens, model)
    except OSError as error:
        raise MoescopeError(f"cannot write to {folder.root}: {error.strerror}") from None
    print(f"published {sum(recording.tokens for recording in recordings):,} tokens to {folder.root}")
