"""`moescope.check`: runs the known input through a transformers model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from moescope.api.check import CheckReport
from moescope.errors import MoescopeError
from moescope.formats.check import read_check, write_check
from moescope.health.checks.compare import judge_check
from moescope.health.checks.locate import noise_between
from moescope.hook.engines.transformers.checking import CHECKING
from moescope.hook.engines.transformers.layers import RoutedStack, find_layers
from moescope.hook.recording.sketch import sketch, sketch_logits
from moescope.offline.loss import token_losses
from moescope.offline.taps import tapped
from moescope.routing.check import OUTPUT_WIDTH, Check, Sketches
from moescope.routing.check_input import CheckInput

_REPEATED_TOKENS = 96  # The repeat is shorter, so that kernels round it otherwise, as they would in another batch.


@dataclass
class CheckResult(CheckReport):
    check: Check = field(kw_only=True, repr=False, compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that later checks take as their reference."""
        write_check(Path(path), self.check)


def check(model: nn.Module, tokenizer: Any, against: CheckResult | str | os.PathLike[str] | None = None) -> CheckResult:
    """Checks that a causal language model computes correctly, against an earlier result or a saved one, if given.

    It leaves the model as it was. An attached hook does not count the check, and steering does not apply to it.
    Raises MoescopeError, a ValueError, for a model that is not supported or a reference of another model.
    """
    if not isinstance(against, CheckResult | str | os.PathLike | None):
        raise MoescopeError(
            f"`against` is an earlier result or the path of a saved one, not a {type(against).__name__}"
        )
    reference = (
        against.check if isinstance(against, CheckResult) else None if against is None else read_check(Path(against))
    )
    made = run_check(model, tokenizer)
    return CheckResult(**vars(judge_check(made, reference)), check=made)


def run_check(model: nn.Module, tokenizer: Any, *, whole: bool = True) -> Check:
    """A model that is not `whole` lacks its last layers, so its output means nothing."""
    if not isinstance(model, nn.Module) or not callable(tokenizer):
        raise MoescopeError("check needs a torch module and its tokenizer; for a pipeline, pass .model and .tokenizer")
    runner: Any = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    stack = find_layers(runner)
    if runner.get_output_embeddings() is None:
        raise MoescopeError(f"{type(runner).__name__} has no output layer; load the model with AutoModelForCausalLM")
    given = CheckInput.of(lambda text, first: tokenizer(text, add_special_tokens=first, verbose=False)["input_ids"])
    if max(given.prompt) >= runner.get_input_embeddings().num_embeddings:
        raise MoescopeError("the tokenizer gives tokens that the model does not have; pass the model's own")
    prompt, loss, generated = torch.tensor([given.prompt], device=runner.device), None, None
    with _undisturbed(runner):
        with _sketching(stack, len(given.prompt)) as repeat:
            runner(input_ids=prompt[:, :_REPEATED_TOKENS], use_cache=False)
        with _sketching(stack, len(given.prompt)) as sketches:
            output = runner(input_ids=prompt, use_cache=whole)
        if whole:
            loss = token_losses(output.logits[0, :-1], prompt[0, 1:]).numpy()
            generated = _generate(runner, output, len(given.answer))
    import transformers

    engine, precision = f"transformers {transformers.__version__}", _precision(runner)
    return Check(stack.model, given, sketches, noise_between(repeat, sketches), loss, generated, engine, precision)


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Without dropout, the hook or compiled code, which would skip the taps."""
    training = [module for module in model.modules() if module.training]
    CHECKING.active = True
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    except torch.OutOfMemoryError:
        raise MoescopeError("the GPU has no room for the check; give --device auto, or --first-layers") from None
    finally:
        CHECKING.active = False
        for module in training:
            module.training = True


@contextmanager
def _sketching(stack: RoutedStack, tokens: int) -> Iterator[Sketches]:
    """Filled by one pass over the prompt's first tokens."""
    model = stack.model
    blank = Sketches.blank(len(model.layers), tokens, model.top_k)
    has_outputs = all(layer.takes_ids for layer in stack.layers)
    outputs = np.zeros((*blank.seen.shape, OUTPUT_WIDTH), np.float16)

    def keep_ids(row: int, ids: torch.Tensor) -> None:
        own = ids[:tokens, : model.top_k].cpu().numpy()
        blank.ids[row, : len(own), : own.shape[1]] = np.where(own < model.experts, own, -1)

    def keep_logits(row: int, logits: torch.Tensor) -> None:
        own = sketch_logits(logits[:tokens, : model.experts], stack.logits_scoring).cpu().numpy()
        blank.logits[row, : len(own)], blank.seen[row, : len(own)] = own, True

    def keep_output(row: int, output: torch.Tensor) -> None:
        own = sketch(output[:tokens], OUTPUT_WIDTH).cpu().numpy()
        outputs[row, : len(own)] = own

    with tapped(stack, keep_ids, keep_logits, keep_output):
        yield Sketches(blank.seen, blank.logits, blank.ids, outputs if has_outputs else None)


def _generate(model: Any, output: Any, tokens: int) -> list[int]:
    """Greedily. `generate` would run the prompt again, and apply the checkpoint's penalty for repetition."""
    written = [output.logits[:, -1:].argmax(-1)]
    name = "cache" if "cache" in output else "past_key_values"  # Its name differs by release.
    while len(written) < tokens:
        output = model(input_ids=written[-1].to(model.device), use_cache=True, **{name: output[name]})
        written.append(output.logits[:, -1:].argmax(-1))
    return [int(token) for token in written]


def _precision(model: Any) -> str:
    kind = model.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype
    return str(dtype).removeprefix("torch.")
