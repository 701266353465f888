"""A recording as a series of loads, for planning."""

from __future__ import annotations

import math

import numpy as np

from moescope.formats.load import Load
from moescope.formats.trace import Trace
from moescope.routing.steps import Array

PARTS = 4  # of a trace's step, at most. More would take more memory and teach nothing new.
_SMALLEST_PART = 64  # tokens. With fewer, the chance of single tokens hides which experts rise together.


def length(recording: Load | Trace, step_tokens: int) -> int:
    """The whole steps of a trace, or the passes of a load. It is 1 where only the sum is of use."""
    if isinstance(recording, Load):
        return 1 if recording.passes is None else len(recording.passes)
    return max(recording.tokens // step_tokens, 1)


def series(recording: Load | Trace, step_tokens: int, stride: int = 1) -> Array:
    """One in `stride` of those steps, without any that has no routes. -> [S, parts, L, E]"""
    if (steps := length(recording, step_tokens)) == 1:
        counts = recording.tally().counts[None, None]
    elif isinstance(recording, Load):
        assert recording.passes is not None
        counts = recording.passes[::stride, None]
    else:
        parts = math.gcd(step_tokens, PARTS) if step_tokens >= PARTS * _SMALLEST_PART else 1
        kept, done = [], 0
        for batch in recording.steps(step_tokens // parts):
            step = (done + np.arange(len(batch))) // parts
            done += len(batch)
            kept.append(batch.counts[(step % stride == 0) & (step < steps)])
        counts = np.concatenate(kept).reshape(-1, parts, *kept[0].shape[1:])
    return np.asarray(counts[counts.any(axis=(1, 2, 3))])
