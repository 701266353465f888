"""Wraps an engine's methods: those of one object cheaply and reversibly, and those of a class for good."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

Method = Callable[..., Any]

_WRAPPERS: weakref.WeakSet[Method] = weakref.WeakSet()


class LeftBehind(functools.partial[Any]):
    """Holds a `call(original, self, ...)` for a wrapper. Pickled, it only calls `original`.

    cloudpickle sends a wrapper, such as `model.generate`, with all that it refers to, and moescope must not be in that.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (operator.call,)


def override(target: object, name: str, wrap: Callable[[Method], Method], undo: ExitStack | None = None) -> None:
    """Binds `wrap(original)` as `target.name`, until `undo` is closed. Both take `self` first, as in a class.

    A forward hook would cost ten times as much, by taking the module off torch's fast path. Being a bound method, the
    wrapper gets a copy of the target as `self` if it is copied with it; hook.copies prevents that for a model.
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
    vars(wrapper)["replaced"] = previous
    _WRAPPERS.add(wrapper)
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
    call = LeftBehind(call)
    override(target, name, lambda original: lambda *args, **kwargs: call(original, *args, **kwargs), undo)


def is_override(value: object) -> bool:
    return isinstance(value, MethodType) and value.__func__ in _WRAPPERS


def without_overrides(attributes: dict[str, Any]) -> dict[str, Any]:
    """An object's attributes as they would be if nothing had been overridden."""
    plain = {}
    for name, value in attributes.items():
        while is_override(value) and value.replaced is not None:
            value = value.replaced
        if not is_override(value):
            plain[name] = value
        elif name != value.__name__:  # Another library keeps the method that it has wrapped since.
            plain[name] = MethodType(value.__wrapped__, value.__self__)
    return plain


def call_after(kind: Any, name: str, callback: Method) -> None:
    """Calls `callback` after each call of a method of the class `kind`, with the same `self` and arguments."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        callback(*args, **kwargs)
        return result

    setattr(kind, name, method)
