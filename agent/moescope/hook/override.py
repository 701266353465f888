"""Wraps an engine's methods: those of one object cheaply and reversibly, and those of a class for good."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

Method = Callable[..., Any]


def override(target: object, name: str, wrap: Callable[[Method], Method], undo: ExitStack | None = None) -> None:
    """Binds `wrap(original)` as `target.name`, until `undo` is closed. Both take `self` first, as in a class.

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

    def restore() -> None:
        if vars(target).get(name) is bound:  # Otherwise another library has wrapped it since, and calls it.
            del vars(target)[name]
            if previous is not None:
                vars(target)[name] = previous

    if undo is not None:
        undo.callback(restore)


def intercept(target: object, name: str, call: Method, undo: ExitStack | None = None) -> None:
    """As `override`, with `call(original, self, ...)` for the method. Cheap layers avoid its extra call."""
    override(target, name, lambda original: lambda *args, **kwargs: call(original, *args, **kwargs), undo)


def call_after(kind: Any, name: str, callback: Method) -> None:
    """Calls `callback` after each call of a method of the class `kind`, with the same `self` and arguments."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        callback(*args, **kwargs)
        return result

    setattr(kind, name, method)
