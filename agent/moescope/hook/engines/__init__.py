"""One adapter per engine, and the entry points through which engines load them."""

from __future__ import annotations

import importlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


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


def stand_aside(engine: str, version: str, supported: str, why: str) -> None:
    """Says, once for all processes of a server, that it runs unwatched: in the log, and through the agent."""
    from moescope.exchange.folder import Folder
    from moescope.exchange.notices import post

    text = f"{engine} {version} runs unwatched, since {why}. This moescope supports {engine} {supported}."
    with suppress(OSError):  # Without the folder, every process logs it.
        if not post(Folder.at(), text):
            return
    logging.getLogger("moescope").warning("moescope: %s", text)


def _install(engine: str) -> None:
    if os.environ.get("MOESCOPE_DIR"):
        with warn_on_error(f"cannot watch this {engine}; it runs unwatched"):  # vLLM does not guard this call.
            importlib.import_module(f"moescope.hook.engines.{engine}.plugin").install()
