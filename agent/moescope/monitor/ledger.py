"""Totals that never go back and never count twice, whichever side restarts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from moescope.exchange.decoding import decode_state
from moescope.exchange.fast import read_frame, write_frame
from moescope.exchange.frames import BadFrame
from moescope.exchange.rank import EngineKey, RankState

_REMEMBERED = 256  # retired instances whose files are gone, in case someone puts them back


class Ledger:
    """The last state of each running rank, and the sums of those that have ended.

    It is a second copy: if it is lost, it is rebuilt from the ranks' own files, and the other way round.
    """

    def __init__(self, path: Path) -> None:
        self.running: dict[str, RankState] = {}
        self.retired: dict[str, None] = {}  # instances whose totals are in the sums, oldest first
        self.missing: set[str] = set()  # running ones without files, which may be dead or may come back
        self.changes = 0  # What has been worked out from it holds while this stays the same.
        self._sums: dict[tuple[EngineKey, tuple[int, ...]], RankState] = {}
        self._path = path
        self._saved: list[tuple[str, float]] | None = None
        with suppress(OSError, BadFrame, KeyError, TypeError):
            self._load()

    def states(self) -> Iterator[RankState]:
        """Everything that adds up to the totals."""
        yield from self._sums.values()
        yield from self.running.values()

    def update(self, state: RankState) -> None:
        known = self.running.get(state.instance)
        if known is None or state.beat >= known.beat:
            self.running[state.instance] = state
            self.changes += 1

    def retire(self, instance: str) -> None:
        self.retired[instance] = None
        self._saved = None
        self.changes += 1
        if state := self.running.pop(instance, None):
            part = (state.identity.key, state.identity.model.layers)
            earlier = self._sums.get(part)
            self._sums[part] = replace(state, totals=earlier.totals + state.totals) if earlier else state

    def compare(self, present: set[str]) -> None:
        """Takes note of which instances have files in the folder."""
        self.missing = self.running.keys() - present
        self.changes += 1
        for instance in [instance for instance in self.retired if instance not in present][:-_REMEMBERED]:
            del self.retired[instance]

    def forget(self, key: EngineKey) -> None:
        for instance in [state.instance for state in self.running.values() if state.identity.key == key]:
            self.retire(instance)
        self._sums = {part: state for part, state in self._sums.items() if part[0] != key}
        self.changes += 1

    def save(self) -> None:
        """Call it before showing totals, so that a restarted agent never shows less."""
        version = [(state.instance, state.beat) for state in self.states()]
        if version == self._saved:  # Both endpoints are often scraped between two ticks.
            return
        frames = [state.frame() for state in self.states()]
        arrays = {f"{at}.{name}": values for at, frame in enumerate(frames) for name, values in frame[1].items()}
        header = {"states": [frame[0] for frame in frames], "sums": len(self._sums), "retired": list(self.retired)}
        with suppress(OSError):
            write_frame(self._path, header, arrays)
            self._saved = version

    def _load(self) -> None:
        header, arrays = read_frame(self._path)
        states = [
            decode_state(
                (state, {name.partition(".")[2]: arrays[name] for name in arrays if name.startswith(f"{at}.")})
            )
            for at, state in enumerate(header["states"])
        ]
        sums, running, retired = states[: header["sums"]], states[header["sums"] :], dict.fromkeys(header["retired"])
        self._sums = {(state.identity.key, state.identity.model.layers): state for state in sums}
        self.running = {state.instance: state for state in running}
        self.retired = retired
