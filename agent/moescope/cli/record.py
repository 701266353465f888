"""`moescope record`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from moescope.cli.client import Client, Dir, EngineLabel, Url
from moescope.cli.paths import would_overwrite
from moescope.errors import MoescopeError, printable

Dtype = Literal["auto", "float32", "bfloat16", "float16"]


def command(
    out: Annotated[Path, Option("--out", "-o", help="The file to write: .npz for a trace, .json for a load.")],
    model: Annotated[
        str | None, Option(help="Trace: the name on the Hub, or a folder. Load: one of the agent's models.")
    ] = None,
    prompts: Annotated[Path | None, Option(help="Trace: text with one prompt a line, or JSON Lines.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="Trace: cut each prompt here.")] = 2048,
    new_tokens: Annotated[int, Option(min=0, help="Trace: also record this much of each answer.")] = 0,
    dtype: Annotated[Dtype, Option(help="Trace: on a CPU, auto is float32.")] = "auto",
    device: Annotated[str | None, Option(help="Trace: such as cpu or cuda:1. By default a GPU, if any.")] = None,
    dir: Dir = None,
    url: Url = None,
    engine: EngineLabel = None,
    window: Annotated[bool, Option("--window", help="Load: the sliding window, not all since the start.")] = False,
) -> None:
    """Save a trace of --model on --prompts, or else a running agent's load. Neither holds any prompt text."""
    from moescope.formats import read_load_document, write_load

    if prompts is None and out.suffix != ".npz":
        client = Client.find(dir, url, model, engine)
        load = read_load_document(client.call("GET", "load", object, over="window" if window else "total"))
        write_load(out, load.model, load.tally())
        wrote = f"the load of {load.tokens:,} tokens through {load.model.name}"
    elif model is None or prompts is None:
        raise MoescopeError("a trace needs both --model and --prompts; for an agent's load, write a .json")
    elif dir or url or engine or window:
        raise MoescopeError("--prompts runs a model here, and --dir, --url, --engine and --window ask an agent; choose")
    elif would_overwrite(out, prompts):
        raise MoescopeError("--out would overwrite the prompts; name another file")
    else:
        wrote = _trace(out, model, prompts, max_tokens, new_tokens, dtype, device)
    typer.echo(printable(f"Wrote {wrote} to {out}"))


def _trace(out: Path, name: str, source: Path, max_tokens: int, new_tokens: int, dtype: str, device: str | None) -> str:
    from rich.console import Console
    from rich.progress import track

    from moescope.formats import write_trace
    from moescope.formats.prompts import read_prompts
    from moescope.offline.pretrained import encode, load_checkpoint

    prompts = read_prompts(source)
    model, tokenizer, has_head = load_checkpoint(name, dtype, device)

    from moescope.offline.record import Tracer  # Only now is torch known to be there.

    tracer = Tracer(model, with_loss=has_head)
    if not tracer.has_loss:
        typer.echo("The checkpoint has no language-model head, so the trace will hold no loss.", err=True)
    inputs = [ids for prompt in prompts if (ids := encode(tokenizer, prompt, max_tokens))]
    if not inputs:
        raise MoescopeError("the model's tokenizer finds no token in the prompts")
    shown = track(inputs, "Recording", console=Console(stderr=True))
    tokens = write_trace(out, tracer.model, (tracer.routes(ids, new_tokens) for ids in shown))
    cut = sum(len(ids) == max_tokens for ids in inputs)
    return f"{tokens:,} tokens of {len(inputs):,} prompts" + f" ({cut:,} cut at --max-tokens)" * bool(cut)
