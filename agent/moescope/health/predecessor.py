"""The baseline that a model had before it came back with other routers."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from moescope.errors import MoescopeError
from moescope.formats.recording import blaming
from moescope.health.baseline import Baseline
from moescope.health.store import BaselineStore, read_baseline
from moescope.routing.model import Model


class Predecessors:
    """They are the stored baselines of other checkpoints with the model's name and shape."""

    def __init__(self, state_dir: Path, model: Model) -> None:
        self._state_dir, self._model = state_dir, model
        self._own = BaselineStore(state_dir, model)
        self._accepted = state_dir / "accepted" / self._own.learned.stem

    def find(self, own: Baseline | None) -> Baseline | None:
        """The latest one, unless the model's `own` stored baseline can stand alone.

        Layers with a fault learn nothing. So a baseline that lacks some is not done with its predecessor, and is the
        last choice as one.
        """
        if (own and (own.pinned or _is_whole(own))) or not self._model.router_fingerprint:
            return None
        partial = None
        with suppress(OSError):
            for path in () if self._accepted.exists() else self._newest_first():
                if baseline := self._read(path):
                    if _is_whole(baseline):
                        return baseline
                    partial = partial or baseline
        return partial

    def keep(self, baseline: Baseline) -> None:
        """Stores a peer's baseline of other routers, so that a restarted agent finds it."""
        if baseline.origin:
            BaselineStore(self._state_dir, baseline.origin).save(replace(baseline, pinned=False))

    def dismiss(self) -> None:
        """A person has accepted these routers, so they are compared with no earlier ones again."""
        with blaming(self._accepted):
            self._accepted.parent.mkdir(parents=True, exist_ok=True)
            self._accepted.touch()

    def _newest_first(self) -> list[Path]:
        paths = (path for own in (self._own.learned, self._own.pinned) for path in own.parent.glob("*.json"))
        return sorted(paths, key=lambda path: -path.stat().st_mtime_ns)

    def _read(self, path: Path) -> Baseline | None:
        with suppress(MoescopeError):  # It is of another shape, or damaged.
            baseline = read_baseline(path, self._model)
            if baseline.origin and baseline.origin.name == self._model.name and baseline.foreign_to(self._model):
                return replace(baseline, pinned=False)
        return None


def _is_whole(baseline: Baseline) -> bool:
    """Whether every layer has learned about as much as the others."""
    return bool(baseline.tally.tokens.min() >= baseline.tally.tokens.max() / 2)
