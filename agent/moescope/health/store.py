"""Baselines and snapshots on disk. Both are load files, so `report` and `rebalance plan` open them."""

from __future__ import annotations

import hashlib
import time
from pathlib import Path

from moescope.formats import open_routing, write_load
from moescope.formats.recording import blaming
from moescope.health.baseline import Baseline
from moescope.routing.model import Model
from moescope.routing.tally import Tally

KEPT_BASELINES = 64  # learned ones, of any checkpoint


def read_baseline(path: Path, model: Model) -> Baseline:
    recording = open_routing(path)
    with blaming(path):
        return Baseline.of(recording, model)


class BaselineStore:
    """The files of all checkpoints with the same routers, so a quantised one is judged by its original's baseline.

    A model whose weights are not known, such as a replayed trace, goes by name and shape.
    """

    def __init__(self, state_dir: Path, model: Model) -> None:
        identity = (model.router_fingerprint or model.name, model.layers, model.experts, model.top_k)
        self._key = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
        self._model = model
        self._snapshots = state_dir / "snapshots"
        self.learned = state_dir / "baselines" / f"{self._key}.json"
        self.pinned = state_dir / "pinned" / f"{self._key}.json"

    def save(self, baseline: Baseline) -> None:
        if baseline.pinned:
            _write(self.pinned, baseline.origin or self._model, baseline.tally, None)
        else:
            _write(self.learned, self._model, baseline.tally, KEPT_BASELINES)

    def snapshot(self, condition: str, window: Tally, keep: int) -> Path:
        path = self._snapshots / f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{condition}-{self._key}.json"
        _write(path, self._model, window, keep)
        return path

    def remove(self, path: Path) -> None:
        with blaming(path):
            path.unlink(missing_ok=True)


def _write(path: Path, model: Model, tally: Tally, keep: int | None) -> None:
    """Writes a load file, and then deletes all but the newest `keep` files of its folder."""
    with blaming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_load(path, model, tally)
    if keep is not None:
        with blaming(path):
            for old in sorted(path.parent.glob("*.json"), key=lambda file: -file.stat().st_mtime_ns)[keep:]:
                old.unlink(missing_ok=True)
