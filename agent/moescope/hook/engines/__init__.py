"""One adapter per engine, and the entry points through which engines load them."""

from __future__ import annotations

import importlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager


def vllm_plugin() -> None:
    _install("vllm")


def sglang_plugin() -> None:
    _install("sglang")


@contextmanager
def warn_on_error(consequence: str) -> Iterator[None]:
    """Keeps an error in its block from the engine, where there is no recorder whose guard would apply."""
    try:
        yield
    except Exception:
        logging.getLogger("moescope").warning("moescope: %s", consequence, exc_info=True)


def _install(engine: str) -> None:
    if os.environ.get("MOESCOPE_DIR"):
        with warn_on_error(f"cannot watch this {engine}; it runs unwatched"):  # vLLM does not guard this call.
            importlib.import_module(f"moescope.hook.engines.{engine}.plugin").install()
