"""The range of each setting of a running engine. Commands check it before they have imported NumPy."""

from __future__ import annotations

from moescope.errors import MoescopeError
from moescope.routing.model import MAX_EXPERTS

LIMITS: dict[str, tuple[float, float]] = {
    "tau": (0.1, 10.0),
    "bias": (0.001, 3.0),  # of its bound, in logits
    "cache_size": (1, MAX_EXPERTS),
    "capacity_factor": (0.1, 64.0),
    "ttl": (1.0, 30 * 86400.0),  # seconds
}


def check(name: str, value: float) -> None:
    """Refuses a value outside `LIMITS[name]`, and NaN."""
    low, high = LIMITS[name]
    if not low <= value <= high:
        unit = " seconds" * (name == "ttl")
        raise MoescopeError(f"{name.replace('_', ' ')} must be from {low:g} to {high:.10g}{unit}, not {value}")
