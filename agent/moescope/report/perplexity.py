"""Whether a model predicts its prompts worse than the baseline did."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from moescope.errors import MoescopeError
from moescope.formats import Recording
from moescope.formats.trace import Trace
from moescope.health.harm import BROKEN_NATS, SUSPECT_NATS, grade
from moescope.health.verdict import Verdict
from moescope.routing.steps import Array

MIN_TOKENS = 32  # The standard error of fewer is itself mostly noise.
STANDARD_ERRORS = 2
CHANGED_NATS = 0.001  # A token's loss moves less than this, on average, between two runs of one model in float32.
_OUTLIER_NATS = (
    20  # One token's rise counts up to this, or a single huge one would widen the error and hide all others.
)
_ADVICE = (
    "Do not release it. Check its quantisation and conversion, starting at the first layer in which routes changed."
)


@dataclass(frozen=True)
class Perplexity:
    """Losses are means in nats a token. What is not known is None."""

    tokens: int | None = None  # that have a loss
    nonfinite_tokens: int | None = None
    after: float | None = None
    loss_after: float | None = None
    before: float | None = None  # This and the next four are known only for the same tokens.
    loss_before: float | None = None
    rise: float | None = None
    least_rise: float | None = None  # that noise cannot explain
    mean_change: float | None = None  # of a token's loss, up or down
    undecided: str | None = None  # why the baseline can neither show harm nor rule it out


def perplexity(run: Recording, baseline: Recording | None) -> Perplexity:
    own = _alone(run)
    if baseline is None:
        return own
    theirs = _alone(baseline)
    if own.loss_after is None or theirs.loss_after is None:
        lacking = (
            "the baseline holds no" if own.tokens else "this file holds no" if theirs.tokens else "neither file holds a"
        )
        return replace(own, undecided=f"{lacking} loss; `moescope record --model` stores one")
    assert isinstance(run, Trace) and isinstance(baseline, Trace)
    if not (run.input_digest and baseline.input_digest):
        return replace(own, undecided="a trace has no `input_digest` to show that the prompts were the same")
    if run.input_digest != baseline.input_digest:
        causes = "the prompts, their order, the tokenizer, its chat template or --max-tokens differ"
        return replace(own, undecided=f"the two traces were made on different tokens, so {causes}")
    if theirs.nonfinite_tokens:
        return replace(own, undecided="the baseline's own loss is not finite")
    own = replace(own, before=theirs.after, loss_before=theirs.loss_after)
    return own if own.nonfinite_tokens else _paired(own, run, baseline)


def harm(found: Perplexity) -> Verdict | None:
    if found.nonfinite_tokens:
        summary = f"The loss is not finite on {found.nonfinite_tokens:,} of {found.tokens:,} tokens."
        advice = "Do not release it. Look for damaged weights, or an overflow in float16 or FP8."
        return Verdict("model_broken", "critical", (), (), found.nonfinite_tokens, 0, summary, advice)
    if found.rise is None or found.mean_change is None:
        return None
    summary = f"On the same tokens, the loss changed by {found.rise:+.3f} nats a token."
    condition = None if found.least_rise is None else grade(found.least_rise)
    if condition == "model_broken":
        return Verdict(condition, "critical", (), (), found.rise, BROKEN_NATS, summary, _ADVICE)
    if condition == "model_suspect":
        return Verdict(condition, "warning", (), (), found.rise, SUSPECT_NATS, summary, _ADVICE)
    if found.undecided or found.mean_change < CHANGED_NATS:
        return None
    advice = f"Nothing, if the weights or their precision were meant to change: harm begins at {SUSPECT_NATS:+}."
    return Verdict("model_changed", "info", (), (), found.rise, SUSPECT_NATS, summary, advice)


def _alone(recording: Recording) -> Perplexity:
    tokens, nonfinite, total = 0, 0, 0.0
    for losses in recording.losses() if isinstance(recording, Trace) else ():
        tokens += len(losses)
        nonfinite += int(np.count_nonzero(~np.isfinite(losses)))
        total += float(losses.sum())
    if not tokens:
        return Perplexity()
    with np.errstate(over="ignore"):
        return Perplexity(tokens, nonfinite, float(np.exp(total / tokens)), total / tokens)


def _paired(found: Perplexity, run: Trace, baseline: Trace) -> Perplexity:
    """Tokens differ from each other far more than models do, so each is compared with itself."""
    sums = np.zeros(5)
    for rises in _rises(run, baseline):
        bounded = rises.clip(-_OUTLIER_NATS, _OUTLIER_NATS)
        sums += len(rises), rises.sum(), np.abs(rises).sum(), bounded.sum(), np.square(bounded).sum()
    tokens = int(sums[0])
    rise, change, mean, square = (sums[1:] / tokens).tolist()
    found = replace(found, rise=rise, mean_change=change)
    if tokens < MIN_TOKENS:
        return replace(found, undecided=f"it needs {MIN_TOKENS} tokens with a loss, and there are {tokens}")
    noise = STANDARD_ERRORS * math.sqrt(max(square - mean**2, 0) / (tokens - 1))
    found = replace(found, least_rise=mean - noise)
    if grade(rise + noise) and not grade(mean - noise):
        doubt = f"the loss changed by {rise:+.3g} nats a token, give or take {noise:.3g}, which may or may not be harm"
        return replace(found, undecided=f"{doubt}; record more tokens")
    return found


def _rises(run: Trace, baseline: Trace) -> Iterator[Array]:
    for after, before in zip_longest(run.losses(), baseline.losses(), fillvalue=np.empty(0)):
        if len(after) != len(before):
            raise MoescopeError("the traces have one input_digest but unequal numbers of losses; record them again")
        yield after - before
