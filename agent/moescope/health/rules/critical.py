"""The critical rules: a collapsed router, and logits that are not finite. They need no baseline."""

from __future__ import annotations

import numpy as np

from moescope.health.rules.view import View, above
from moescope.health.verdict import Finding
from moescope.routing.measures import ratio
from moescope.routing.steps import Array
from moescope.settings.conditions import ConditionSettings

PROSE_VARIETY = 128  # Ordinary text or code has at least this many different tokens in a run.
UNKNOWN_VARIETY = 0.5  # The share of the limit that applies where the input is not known, since it may be repetitive.
FEW_KINDS = 4  # No healthy router treats this many different tokens alike in most of its layers.
MANY_EXPERTS = 3  # Tokens rarely share this many experts by chance, so a larger top-k lowers the bar no further.
MIN_NONFINITE = 4  # Fewer tokens than this may be strays, though they are a large share of a small sample.


def router_collapse(now: View, settings: ConditionSettings, held: Array) -> Finding:
    """Different tokens go to the same experts. The limit falls with the input's variety, as a healthy spread does."""
    spread, variety = now.spread, now.variety
    limit = settings.collapse_spread * np.where(
        np.isnan(variety), UNKNOWN_VARIETY, np.minimum(variety / PROSE_VARIETY, 1)
    )
    low = spread < limit
    # One healthy layer may send all ten digits to one expert. So it takes more different tokens to prove a collapse
    # in a few layers than in most of them, and more again where each token has few experts.
    kinds = (
        FEW_KINDS if low.sum() > max(now.enough.sum() / 2, 1) else settings.min_variety / min(now.top_k, MANY_EXPERTS)
    )
    # A collapsed model soon writes one token over and over, which must not clear it.
    still = held & (spread < settings.collapse_spread * (1 + settings.hysteresis))
    return Finding(
        low & ~(variety < kinds) | still,
        spread,
        np.where(low, limit, settings.collapse_spread),
        "nearly every token goes to {experts}: spread is {value:.3f}, where 1 is even",
        now.rates > 0.5,
        strength=-spread,
    )


def nonfinite_logits(now: View, settings: ConditionSettings, held: Array) -> Finding:
    share = ratio(now.tally.nonfinite, now.tally.sampled)
    layers = above(share, settings.nonfinite_share, settings, held) & (held | (now.tally.nonfinite >= MIN_NONFINITE))
    return Finding(layers, share, settings.nonfinite_share, "{value:.1%} of tokens have NaN or infinite router logits")
