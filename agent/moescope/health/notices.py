"""Follows each condition from when it is raised until it resolves: its log lines, its start, and what was steered."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from moescope.api.health import SEVERITIES, Condition
from moescope.health.verdict import FROM_STEERING, Verdict

_STEERED = (
    "It began while the router was steered with {actions}, which is the likely cause. `rebalance --status` shows what "
    "is in force, and `rebalance --reset` ends it. If the condition stays after that: {advice}"
)
_REMEMBERED_BLOCKS = 4096  # A window's worth even at one token a block.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Moment:
    tokens: float  # that had gone by
    time: float  # Unix
    steering: frozenset[str]  # the router's actions


class Notices:
    def __init__(self, name: str) -> None:
        self.verdicts: list[Verdict] = []  # worst first
        self._name = name
        self._blocks: deque[_Moment] = deque(maxlen=_REMEMBERED_BLOCKS)
        self._starts: dict[str, _Moment] = {}

    def note_block(self, tokens: float, steering: Collection[str]) -> None:
        """`tokens` have gone by with it, as the judge counts them."""
        if self._blocks and tokens < self._blocks[-1].tokens:  # It is a new judge.
            self._blocks.clear()
        self._blocks.append(_Moment(tokens, time.time(), frozenset(steering)))

    def update(self, verdicts: Iterable[Verdict]) -> list[Verdict]:
        """Takes the verdicts that hold now, and returns the new ones. Of two for one condition the first counts."""
        held: dict[str, Verdict] = {}
        for verdict in verdicts:
            held.setdefault(verdict.condition, verdict)
        for name in self._starts.keys() - held.keys():
            del self._starts[name]
            log.info("%r: %s has resolved", self._name, name)
        new = [verdict for verdict in held.values() if verdict.condition not in self._starts]
        for verdict in new:
            self._starts[verdict.condition] = self._start_of(verdict)
            level = logging.INFO if verdict.severity == "info" else logging.WARNING
            log.log(level, "%r: %s %s. %s", self._name, verdict.severity, verdict.condition, verdict.summary)
        self.verdicts = sorted(map(self._advised, held.values()), key=lambda own: -SEVERITIES.index(own.severity))
        return new

    def conditions(self) -> list[Condition]:
        return [Condition(**vars(verdict), since=self._starts[verdict.condition].time) for verdict in self.verdicts]

    def _start_of(self, verdict: Verdict) -> _Moment:
        if verdict.tokens is None:
            lasted = verdict.value if verdict.condition == "engine_stalled" else 0
            return _Moment(0, time.time() - lasted, frozenset())
        since = [block for block in self._blocks if block.tokens > verdict.tokens[0]] or [
            _Moment(0, time.time(), frozenset())
        ]
        # The onset is an estimate, so steering counts if it came at any time before the fault was noticed.
        return replace(since[0], steering=frozenset().union(*(block.steering for block in since)))

    def _advised(self, verdict: Verdict) -> Verdict:
        actions = self._starts[verdict.condition].steering
        if not actions or verdict.condition not in FROM_STEERING:
            return verdict
        return replace(verdict, advice=_STEERED.format(actions=" and ".join(sorted(actions)), advice=verdict.advice))
