"""Replaces a method on one object, cheaply and reversibly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

Method = Callable[..., Any]


def override(target: object, name: str, wrap: Callable[[Method], Method]) -> Callable[[], None]:
    """Binds `wrap(original)` as `target.name`, and returns the undo. Both take `self` first, as in a class.

    A forward hook would cost ten times as much, by taking the module off torch's fast path. Being a bound method, the
    wrapper follows a deep copy of the target and drops out of a pickle; on a copy it gets the copy as `self`.
    """
    previous = vars(target).get(name)
    plain = getattr(type(target), name)
    if previous is None:
        original = plain
    elif isinstance(previous, MethodType):
        original = previous.__func__
    else:

        def original(self: object, *args: Any, **kwargs: Any) -> Any:
            return previous(*args, **kwargs) if self is target else plain(self, *args, **kwargs)

    wrapper = functools.wraps(plain)(wrap(original))
    wrapper.__name__ = name
    bound = vars(target)[name] = MethodType(wrapper, target)

    def undo() -> None:
        if vars(target).get(name) is bound:  # Otherwise another library has wrapped it since, and calls it.
            del vars(target)[name]
            if previous is not None:
                vars(target)[name] = previous

    return undo
