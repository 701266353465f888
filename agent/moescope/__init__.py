"""Health monitor for Mixture-of-Experts inference."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moescope.hook.attach import attach

__all__ = ["attach"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # The hook imports torch, which the agent and most commands do without.
    if name == "attach":
        from moescope.hook.attach import attach

        return attach
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
