"""`moescope record`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from moescope.errors import MoescopeError

_MODEL, _AGENT = "A trace from a model", "A load file from a running agent"


class Dtype(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def command(
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write: .npz for a trace, .json for a load.")],
    model: Annotated[str | None, typer.Option(help="Its name on the Hub, or a folder.", rich_help_panel=_MODEL)] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="Text with one prompt a line, or JSON Lines.", rich_help_panel=_MODEL)
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Cut each prompt here.", rich_help_panel=_MODEL)] = 2048,
    new_tokens: Annotated[
        int, typer.Option(min=0, help="Also record this many tokens of each answer.", rich_help_panel=_MODEL)
    ] = 0,
    dtype: Annotated[Dtype, typer.Option(help="On a CPU, auto is float32.", rich_help_panel=_MODEL)] = Dtype.auto,
    device: Annotated[
        str | None, typer.Option(help="Such as cpu or cuda:1; auto uses every GPU.", rich_help_panel=_MODEL)
    ] = None,
) -> None:
    """Save routing to a file, for `report`, `baseline` and `rebalance plan`. The file holds no prompt text."""
    if model is None or prompts is None:
        raise MoescopeError("a trace needs both --model and --prompts")
    if out.exists() and prompts.exists() and out.samefile(prompts):
        raise MoescopeError("--out would overwrite the prompts; name another file")
    _trace(out, model, prompts, max_tokens, new_tokens, dtype.value, device)


def _trace(
    out: Path, name: str, source: Path, max_tokens: int, new_tokens: int, dtype: str, device: str | None
) -> None:
    from rich.console import Console
    from rich.progress import track

    from moescope.hook.pretrained import encode, load_pretrained
    from moescope.prompts import read_prompts
    from moescope.routing.files import write_trace
    from moescope.routing.files.recording import printable

    prompts = read_prompts(source)
    model, tokenizer = load_pretrained(name, dtype, device)

    from moescope.hook.tracing import Tracer  # Only now is torch known to be there.

    tracer = Tracer(model)
    inputs = [ids for prompt in prompts if (ids := encode(tokenizer, prompt, max_tokens))]
    shown = track(inputs, "Recording", console=Console(stderr=True))
    tokens = write_trace(out, tracer.model, (tracer.routes(ids, new_tokens) for ids in shown))
    cut = sum(len(ids) == max_tokens for ids in inputs)
    note = f" ({cut} cut at --max-tokens {max_tokens})" if cut else ""
    typer.echo(printable(f"Wrote {tokens:,} tokens of {len(inputs):,} prompts{note} to {out}"))
