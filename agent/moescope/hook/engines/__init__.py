"""One adapter per engine, and the entry points through which engines load them."""

from __future__ import annotations

import importlib
import logging
import os


def vllm_plugin() -> None:
    _install("vllm")


def sglang_plugin() -> None:
    _install("sglang")


def _install(engine: str) -> None:
    if not os.environ.get("MOESCOPE_DIR"):
        return
    try:
        importlib.import_module(f"moescope.hook.engines.{engine}.plugin").install()
    except Exception:  # vLLM does not guard this call.
        logging.getLogger("moescope").warning(
            "moescope: cannot watch this %s; it runs unwatched", engine, exc_info=True
        )
