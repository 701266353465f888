"""Locks that a fork waits for. Otherwise the child could inherit one that is held, and half-changed state behind it."""

from __future__ import annotations

import os
import threading
import weakref

_LOCKS: list[weakref.ref[threading.RLock]] = []
_HELD: list[threading.RLock] = []
_REGISTRY = threading.RLock()  # guards both lists


def lock_across_forks() -> threading.RLock:
    """A thread that holds one of these locks may take only older ones, since that is the order of a fork."""
    lock = threading.RLock()
    with _REGISTRY:
        _LOCKS[:] = [weakref.ref(lock), *(other for other in _LOCKS if other() is not None)]
    return lock


def _before_fork() -> None:
    _REGISTRY.acquire()
    for reference in _LOCKS:
        if (lock := reference()) is not None:
            lock.acquire()
            _HELD.append(lock)


def _after_fork() -> None:
    while _HELD:
        _HELD.pop().release()
    _REGISTRY.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
