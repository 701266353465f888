"""Runs a real model on the packaged prompts in a loop."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import moescope
from moescope.demo.fault import Fault, faulty_rows
from moescope.exchange.folder import Folder
from moescope.formats.prompts import read_prompts
from moescope.offline.pretrained import encode, load_pretrained

if TYPE_CHECKING:
    from moescope.hook.engines.transformers.layers import Layer

_PROMPT_TOKENS = 256
_NEW_TOKENS = 4


def play(name: str, folder: Folder, fault: Fault, stop: threading.Event) -> None:
    model, tokenizer = load_pretrained(name)
    import torch  # After loading, which says what to install.

    from moescope.hook.engines.transformers.layers import find_layers

    stack = find_layers(model)
    prompts = read_prompts(Path(__file__).with_name("prompts.jsonl"))
    with moescope.attach(model, folder.root) as handle, torch.no_grad():
        for prompt in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(prompts)):
            ids = torch.tensor([encode(tokenizer, prompt, _PROMPT_TOKENS)], device=model.device)
            injected = fault.injected
            handle.hook.recorder.reports.note = fault.note(stack.model) if injected else None
            with _collapsed(stack.layers[faulty_rows(len(stack.layers))]) if injected else nullcontext():
                model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=_NEW_TOKENS, do_sample=False)


@contextmanager
def _collapsed(layers: list[Layer]) -> Iterator[None]:
    """A router without weights scores every token alike."""
    weights = [weight for layer in layers if layer.router for weight in layer.router.parameters()]
    saved = [weight.clone() for weight in weights]
    for weight in weights:
        weight.zero_()
    try:
        yield
    finally:
        for weight, values in zip(weights, saved, strict=True):
            weight.copy_(values)
