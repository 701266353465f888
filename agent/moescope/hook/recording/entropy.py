"""Router entropy and the non-finite check, on a sample of logits."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import logsigmoid, softplus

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
# Between those samples, cheaper ones look only for logits that are not finite: about 8 rows in any 128 tokens.
_FINITE_TOKENS, FEW_ROWS = 128, 8
_GOLDEN = 0.618034  # Its multiples spread evenly over 0 to 1, and never repeat.
_EVERY_SECONDS = 0.5  # A slow engine can afford more samples, and would wait long for the next one.


def token_entropy(logits: torch.Tensor, scoring: str) -> torch.Tensor:
    """Entropy of each token's normalised scores, in nats; NaN where its logits are not finite. [..., E] -> [...]"""
    logits = logits.float()
    log_shares = LOG_SCORES[scoring](logits).log_softmax(-1).clamp_min_(-80.0)  # Keeps 0 x ln 0 at 0.
    # The last term is NaN for a NaN or +inf logit, which a sigmoid would hide. A masked expert's -inf is no fault.
    return logits.amax(-1).mul_(0.0).sub_(log_shares.exp().mul_(log_shares).sum(-1))


def examine(logits: torch.Tensor, valid: torch.Tensor | None, scoring: str | None) -> torch.Tensor:
    """Per layer: the sum of entropies, the rows examined, the rows not finite. [L, R, E], valid [R] -> [3, L]

    Without `scoring`, every entropy is taken to be 0.
    """
    entropy = token_entropy(logits, scoring) if scoring else logits.amax(-1).float().mul_(0.0)
    rows = torch.stack([entropy.nan_to_num(0.0), torch.ones_like(entropy), entropy.isnan().float()])
    return (rows if valid is None else rows * valid).sum(-1)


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
    """Picks the steps and the rows whose logits are examined. Entropy takes every large step, and every eighth."""

    def __init__(self, experts: int) -> None:
        self._rows = sample_rows(experts)
        self._credit = self._due = 0.0
        self._samples = self._covered = 0

    def pick(self, tokens: int, *, always: bool = False) -> Sample | None:
        now = time.monotonic()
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
