"""Health monitor for Mixture-of-Experts inference."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moescope.hook.attach import attach
    from moescope.offline.check import check

__all__ = ["attach", "check"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # These import torch, which the agent and most commands do without.
    if name == "attach":
        from moescope.hook.attach import attach

        return attach
    if name == "check":
        from moescope.offline.check import check

        return check
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
