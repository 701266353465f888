"""Finds the last moment at which a worker of `multiprocessing.Pool` is sure to be alive.

A pool ends its workers with SIGTERM once it has their results. A handler for that signal would not do: Python runs it
only between two calls into C, so a worker that is stuck in one could no longer be terminated.
"""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from typing import Any

from moescope.hook.override import Method, intercept


def before_each_result(callback: Callable[[], None]) -> None:
    """In a pool's worker, calls `callback` between the end of each task and the sending of its result."""

    def send(original: Method, *args: Any, **kwargs: Any) -> Any:
        callback()
        return original(*args, **kwargs)

    process: Any = multiprocessing.current_process()
    pool = sys.modules.get("multiprocessing.pool")
    if pool is not None and getattr(process, "_target", None) is pool.worker:
        results = process._args[1]._writer
        if "send_bytes" not in vars(results):
            intercept(results, "send_bytes", send)
