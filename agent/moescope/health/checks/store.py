"""An engine's reference check on disk."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from moescope.exchange.rank import EngineKey
from moescope.formats.check import read_check, write_check
from moescope.formats.recording import blaming
from moescope.routing.check import Check


class ReferenceStore:
    """It goes by the model's name and not by its weights, so that a restart on other weights is compared too."""

    def __init__(self, state_dir: Path, key: EngineKey) -> None:
        model, engine, experts = key
        name = ascii((model, engine.partition("@")[0], experts))  # The address of a pod changes with every restart.
        self._path = state_dir / "checks" / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.npz"

    def load(self) -> Check | None:
        return read_check(self._path) if os.path.exists(self._path) else None

    def save(self, check: Check | None) -> None:
        with blaming(self._path):
            if check is None:
                self._path.unlink(missing_ok=True)
            else:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_check(self._path, check)
