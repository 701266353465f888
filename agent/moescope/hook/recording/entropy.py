"""Router entropy and the non-finite check, on a sample of logits."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.nn.functional import logsigmoid, softplus

from moescope.hook.recording.counting import Layers

NOT_EXAMINED = math.inf  # stands for a row of padding, or of a layer that gave no logits

# The logarithm of each scoring function, up to a constant per token.
LOG_SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits,
    "sigmoid": logsigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits).log() / 2,
    "probabilities": torch.log,  # for a router that hands out its scores rather than its logits
}

_CELLS = 4096  # logits examined per layer and sample
_MIN_ROWS = 16
_EVERY_TOKENS = 512
_EVERY_STEPS = 8
_PROMPT_TOKENS = 16  # Fewer count for little, even eight times over.
# Between those samples, cheaper ones look only for logits that are not finite: about 8 rows in any 128 tokens.
_FINITE_TOKENS, FEW_ROWS = 128, 8
_GOLDEN = 0.618034  # Its multiples spread evenly over 0 to 1, and never repeat.
_EVERY_SECONDS = 0.5  # A slow engine can afford more samples, and would wait long for the next one.


def token_entropy(logits: torch.Tensor, scoring: str) -> torch.Tensor:
    """Entropy of each token's normalised scores, in nats; NaN where its logits are not finite. [..., E] -> [...]"""
    logits = logits.float()
    log_scores = LOG_SCORES[scoring](logits)
    below_top = log_scores - log_scores.amax(-1, keepdim=True)
    shares = below_top.softmax(-1)
    # ln(share) is below_top + ln(top share), which saves a logarithm of every share. nansum takes 0 x -inf for 0.
    entropy = shares.amax(-1).log_().add_(below_top.mul_(shares).nansum(-1)).neg_()
    # Softmax makes NaN of a NaN or +inf logit, but a sigmoid would hide the second.
    return entropy if scoring == "softmax" else entropy.add_(_nan_or_zero(logits))


def examine(
    logits: Layers, valid: torch.Tensor | None, scoring: str | None, device: torch.device
) -> torch.Tensor | None:
    """Each row's entropy, NaN or NOT_EXAMINED. [L, R, E], valid [R] -> float32 [L, R]; None if no layer gave logits.

    Without `scoring`, every entropy is taken to be 0.
    """
    seen = logits if isinstance(logits, torch.Tensor) else _stacked(logits, device)
    if seen is None:
        return None
    rows = token_entropy(seen, scoring) if scoring else _nan_or_zero(seen).float()
    if valid is not None:
        rows = rows.where(valid, NOT_EXAMINED)
    if seen is logits or rows.shape[0] == len(logits):
        return rows
    layers, nothing = iter(rows.unbind()), torch.full_like(rows[0], NOT_EXAMINED)
    return torch.stack([nothing if own is None else next(layers) for own in logits])


def _nan_or_zero(logits: torch.Tensor) -> torch.Tensor:
    """NaN where a logit is NaN or +inf. A masked expert's -inf is no fault. [..., E] -> [...]"""
    highest = logits.amax(-1)
    return highest.sub_(highest)


def _stacked(logits: Sequence[torch.Tensor | None], device: torch.device) -> torch.Tensor | None:
    """Those of the layers that gave any."""
    with suppress(TypeError, RuntimeError):  # Layers seldom differ, and catching it is cheaper than checking.
        return torch.stack(logits).to(device, non_blocking=device.type == "cuda")  # type: ignore[arg-type]
    seen = [own.to(device, non_blocking=device.type == "cuda") for own in logits if own is not None]
    return torch.stack(seen) if seen else None


def sample_rows(experts: int) -> int:
    """The most rows of a layer's logits that one sample holds."""
    return max(_MIN_ROWS, _CELLS // experts)


def few_rows(tokens: int, turn: int) -> slice:
    """A few rows of a step, at another place with every turn. They are adjacent, since those are cheapest to copy."""
    start = min(int(turn * _GOLDEN % 1 * tokens), max(tokens - FEW_ROWS, 0))
    return slice(start, start + FEW_ROWS, 1)


class Sample(NamedTuple):
    rows: slice
    weight: float  # tokens that each row stands for, so that steps count by their tokens; 0 if entropy is not taken


class Sampler:
    """Picks the steps and the rows whose logits are examined. Entropy takes every large step, and every eighth.

    It also takes every step with a prompt in it. A step of decoding is like the next, but a prompt is not: one of a
    repeated word, standing for the next seven, would look like a shift in the router's entropy.
    """

    def __init__(self, experts: int) -> None:
        self._rows = sample_rows(experts)
        self._credit = self._due = 0.0
        self._samples = self._covered = 0

    def pick(self, tokens: int, prompt_tokens: int = 0, *, always: bool = False) -> Sample | None:
        now, always = time.monotonic(), always or prompt_tokens >= _PROMPT_TOKENS
        share = 1.0 if always or now > self._due else min(1.0, max(tokens / _EVERY_TOKENS, 1 / _EVERY_STEPS))
        self._credit += share
        self._covered -= tokens  # what is left of the tokens that the last sample speaks for
        if not tokens or (self._credit < 1.0 and self._covered >= tokens):
            return None
        self._samples += 1
        if self._credit < 1.0:
            sample = Sample(few_rows(tokens, self._samples), 0.0)
        else:
            self._credit -= 1.0
            self._due = now + _EVERY_SECONDS
            # An odd stride and a moving start keep the sample off any one position of the prompts in a batch.
            stride = -(-tokens // self._rows) | 1
            sample = Sample(slice(self._samples % stride, None, stride), stride / share)
        self._covered = _FINITE_TOKENS // -(-FEW_ROWS // len(range(tokens)[sample.rows]))
        return sample
