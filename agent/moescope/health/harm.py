"""How bad a rise in a model's loss on a fixed input is."""

from __future__ import annotations

import math
from typing import Literal

# Perplexity up by 16%. On Granite, experts in 8 or 4 bits stay well below this, and experts in 3 bits are well above.
SUSPECT_NATS = 0.15
# Perplexity up 2.7 times. Faults that ruin the output, such as permuted experts or restarting positions, go beyond it.
BROKEN_NATS = 1.0


def grade(rise: float) -> Literal["model_suspect", "model_broken"] | None:
    """The condition for a rise in loss, in nats a token, or None if it does no harm."""
    if not math.isfinite(rise) or rise >= BROKEN_NATS:
        return "model_broken"
    return "model_suspect" if rise >= SUSPECT_NATS else None
