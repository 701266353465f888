"""A check: what a model's routers and its output made of the known input."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cache

import numpy as np

from moescope.routing.check_input import CheckInput
from moescope.routing.model import Model
from moescope.routing.steps import Array

# Numbers kept of each token. They give the distance between two tokens' logits to about 20%, and a file under 1 MB.
LOGITS_WIDTH = 14
OUTPUT_WIDTH = 2


@cache
def projection(size: int, width: int) -> Array:
    """The signs [size, width] that sketches are made with. They come from a hash, so every release has the same."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"moescope").digest(-(-size * width // 8)), np.uint8))
    return np.asarray((bits[: size * width].reshape(size, width) * 2.0 - 1) / np.sqrt(size), np.float32)


@dataclass(frozen=True, eq=False)
class Sketches:
    """What each layer did with each token of the prompt."""

    seen: Array  # [L, T] bool: the logits are known. An engine under load may give only some of them.
    logits: Array  # [L, T, LOGITS_WIDTH] float16, of the router's logits less their mean
    ids: Array  # [L, T, k] int16, the chosen experts; negative where unknown
    outputs: Array | None = None  # [L, T, OUTPUT_WIDTH] float16, of the experts' output, which only transformers shows

    @classmethod
    def blank(cls, layers: int, tokens: int, top_k: int) -> Sketches:
        logits, ids = (
            np.zeros((layers, tokens, LOGITS_WIDTH), np.float16),
            np.full((layers, tokens, top_k), -1, np.int16),
        )
        return cls(np.zeros((layers, tokens), bool), logits, ids)

    def first(self, layers: int) -> Sketches:
        outputs = None if self.outputs is None else self.outputs[:layers]
        return Sketches(self.seen[:layers], self.logits[:layers], self.ids[:layers], outputs)


@dataclass(frozen=True, eq=False)
class Check:
    model: Model
    input: CheckInput
    sketches: Sketches
    noise: Array  # [L] the difference between repeats of this check, as health.checks.locate measures it
    loss: Array | None  # [T - 1] of each token after the first, in nats; None where the engine gave none
    generated: list[int] | None  # the model's own end of the list; None if it lacks its last layers
    engine: str  # with its version
    precision: str  # of the activations, such as "bfloat16"
    speculative: bool = False  # Engines have given wrong losses under speculative decoding.

    @property
    def text_loss(self) -> float | None:
        """On the prose and the code."""
        return None if self.loss is None else float(self.loss[: self.input.list_starts - 1].mean())

    @property
    def copy_loss(self) -> float | None:
        """On the second list, from where its first words have shown that it is a copy."""
        return None if self.loss is None else float(self.loss[self.input.copy_starts + 1 :].mean())

    @property
    def repeated(self) -> float | None:
        """The share of the list's end that the model wrote. A token that it adds or drops costs only that one."""
        if self.generated is None:
            return None
        return len(set(self.generated) & set(self.input.answer)) / len(set(self.input.answer))
