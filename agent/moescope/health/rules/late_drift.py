"""Damage that shows in the load alone: the first router's is as it was, and that of the next ones has moved far.

No expert comes before the first router, and other traffic moves it about as much as the next ones. Unlike the token
table, the baseline outlasts the engine, so this also finds a fault that came with a restart.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moescope.health.evidence import BUCKETS
from moescope.health.rules.spans import Spans
from moescope.health.rules.view import View, load_on, quantile
from moescope.health.verdict import Finding
from moescope.routing import measures
from moescope.routing.steps import Array

NEXT_LAYERS = slice(1, 6)  # Deeper ones follow the topic, and can move by themselves.
CONTRAST = 8  # Between kinds of text, Granite's next layers move up to 3 times as far as its first one.
LEAST_BITS = 0.002  # The first layer is taken to have moved at least this far.
MIN_EXPERTS = 24  # With fewer, the first layer's load stays the same by chance too often.


def find(spans: Spans) -> Iterator[Finding]:
    layers, experts = spans.baseline.rates.shape
    if layers < NEXT_LAYERS.stop or experts < MIN_EXPERTS:
        return
    for length, now, usual in spans.comparisons:
        if length < BUCKETS // 2:
            continue
        bits = measures.drift(now.rates[: NEXT_LAYERS.stop], usual.rates[: NEXT_LAYERS.stop])
        limit = np.maximum(CONTRAST * np.maximum(bits[0], LEAST_BITS), spans.settings.drift_bits)
        if (moved := quantile(bits[NEXT_LAYERS], 0.5)) > limit and not spans.steered:
            gained = now.rates > usual.rates
            yield Finding(
                np.pad(bits >= moved, (0, layers - len(bits))),
                np.pad(bits, (0, layers - len(bits))),
                float(limit),
                "load has moved {value:.3f} bits, but only {usual:.3f} in the first layer, "
                "which no change of traffic explains",
                gained,
                float(bits[0]),
                edge=(load_on(now, gained) + load_on(usual, gained)) / 2,
            )


def level(tokens: View, experts: Array) -> Array:
    return load_on(tokens, experts)
