"""`rebalance evaluate`."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from moescope.cli.rebalance.text import figures_table, parse_layers
from moescope.errors import MoescopeError, printable
from moescope.routing.actions import BIAS, TAU


def command(
    model: Annotated[str, typer.Option(help="A transformers model: its name on the Hub, or a folder.")],
    prompts: Annotated[Path, typer.Option(help="Text like your traffic's: one prompt a line, JSON Lines or JSON.")],
    tau: Annotated[float, typer.Option(help="Router temperature.")] = 1.0,
    bias: Annotated[float | None, typer.Option(metavar="BOUND", help="Fit a bias on every other prompt.")] = None,
    load_bias: Annotated[Path | None, typer.Option(help="Evaluate a saved bias.")] = None,
    save_bias: Annotated[Path | None, typer.Option(help="Save the bias that --bias fits.")] = None,
    cooldown: Annotated[bool, typer.Option("--cooldown", help="Standardise and clamp the logits.")] = False,
    layers: Annotated[str | None, typer.Option(metavar="LIST", help="Only these layers, such as 3,10-12.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Take another checkpoint's bias.")] = False,
    max_tokens: Annotated[int, typer.Option(min=2, max=1 << 17, help="Of each prompt.")] = 512,
    dtype: Annotated[str, typer.Option(help="By default the checkpoint's, and float32 on a CPU.")] = "auto",
    device: Annotated[str | None, typer.Option(help="By default a GPU, if there is one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure what a temperature, a bias or a cool-down costs: perplexity, and how far the outputs diverge."""
    import numpy as np

    from moescope.formats.bias import bias_document, bias_from, read_bias_file, write_bias_file
    from moescope.formats.prompts import read_prompts
    from moescope.offline.pretrained import encode, load_pretrained
    from moescope.routing.tuning import Tuning, layer_rows

    TAU.check(tau)
    if bias is not None:
        BIAS.check(bias)
    if (bias and load_bias) or (save_bias and not bias):
        raise MoescopeError("--bias fits a new bias: it does not go with --load-bias, and --save-bias needs it")
    if tau == 1 and not (bias or load_bias or cooldown):
        raise MoescopeError("give something to evaluate: --tau, --bias, --load-bias or --cooldown")
    numbers, texts, document = parse_layers(layers), read_prompts(prompts), load_bias and read_bias_file(load_bias)
    runner, tokenizer = load_pretrained(model, dtype, device)

    from moescope.offline.evaluate import Evaluator

    evaluator = Evaluator(runner)
    facts = evaluator.model
    rows = layer_rows(numbers, facts)
    encoded = [tokens for text in texts if len(tokens := encode(tokenizer, text, max_tokens)) > 1]
    if len(encoded) < (2 if bias else 1):
        raise MoescopeError(f"{prompts} needs {'two prompts' if bias else 'a prompt'} of two tokens or more")
    taus, cooling = np.where(rows, tau, 1), rows & cooldown
    values = bias_from(document, facts, any_checkpoint=force) * rows[:, None] if load_bias else None
    if bias:
        values = evaluator.fit_bias(encoded[::2], bias, Tuning(facts.layers, taus, cooldown=cooling)) * rows[:, None]
        encoded = encoded[1::2]
        if save_bias:
            write_bias_file(save_bias, bias_document(facts, values))
    figures = evaluator.compare([Tuning(facts.layers, taus, values, cooling)], encoded)
    columns = {
        name: {signal: value if math.isfinite(value) else None for signal, value in column.items()}
        for name, column in zip(("neutral", "candidate"), figures, strict=True)
    }
    if as_json:
        print(json.dumps(columns, indent=2))
        return
    print(printable(f"{facts.name}, {len(encoded)} prompts{' that the bias was not fitted on' if bias else ''}"))
    print(*figures_table(columns), sep="\n")
