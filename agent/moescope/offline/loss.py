"""A prompt's next-token loss. Its logits can take gigabytes, so they are worked on a few tokens at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

CHUNK_LOGITS = 1 << 24  # held at once: 64 MiB in float32


def has_head(model: Any, decoder: nn.Module) -> bool:
    return model is not decoder and model.get_output_embeddings() is not None


def token_losses(logits: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    """In nats, on the CPU. logits [T, vocabulary], and the token [T] that follows each -> [T]"""
    rows = _chunk_rows(logits.shape[1])
    chunks = zip(logits.split(rows), following.to(logits.device).split(rows), strict=True)
    return torch.cat([nn.functional.cross_entropy(part.float(), ids, reduction="none") for part, ids in chunks]).cpu()


def next_token_loss(model: Any, decoder: nn.Module, output: Any, prompt: torch.Tensor) -> torch.Tensor:
    """The loss [T - 1] in nats on each token after the first of `prompt` [1, T], on which `decoder` gave `output`.

    Calling the head directly would miss what families do around it, such as scaling or capping the logits. So the whole
    model is called, with its decoder replaced by that output.
    """
    loss = torch.empty(prompt.shape[1] - 1, dtype=torch.float32)
    chunk = _chunk_rows(model.config.get_text_config().vocab_size)
    for start in range(0, len(loss), chunk):
        rows = slice(start, min(start + chunk, len(loss)))
        with _returning(decoder, replace(output, last_hidden_state=output.last_hidden_state[:, rows])):
            logits = model(input_ids=prompt[:, rows], use_cache=False).logits[0]
        loss[rows] = token_losses(logits, prompt[0, 1:][rows])
    return loss


def _chunk_rows(vocabulary: int) -> int:
    return max(CHUNK_LOGITS // vocabulary, 1)


@contextmanager
def _returning(module: nn.Module, output: Any) -> Iterator[None]:
    own = vars(module).get("forward")  # accelerate sets one on a model that is spread over GPUs
    vars(module)["forward"] = lambda *args, **kwargs: output
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own:
            vars(module)["forward"] = own
