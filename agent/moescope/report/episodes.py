"""Shows a trace to the agent's judge in order, and remembers each time that a condition held."""

from __future__ import annotations

from dataclasses import replace

from moescope.health.judge import Judge
from moescope.health.rules import BY_REFERENCE
from moescope.health.verdict import Verdict
from moescope.routing.placement import Placement
from moescope.routing.tally import Tally

MAX_EPISODES = 20  # of one condition. Later ones are joined to the last, so that a long trace takes no more memory.


class EpisodeLog:
    """An episode is a verdict with every layer that it reached, and with its figures from when it was at its worst."""

    def __init__(self, judge: Judge, placement: Placement | None) -> None:
        self.overflowed: set[str] = set()  # the conditions that had more episodes than are kept apart
        self._judge, self._placement = judge, placement
        self._episodes: list[Verdict] = []
        self._open: list[int] = []  # those that held after the last block

    def add(self, block: Tally) -> None:
        self._judge.feed(placed(block, self._placement))
        self._open = [self._remember(verdict) for verdict in self._judge.episodes]

    @property
    def episodes(self) -> list[Verdict]:
        """As a collapse begins and ends, lesser conditions may hold in its layers. Only the collapse is reported."""
        causes = [episode for episode in self._episodes if episode.severity == "critical"]
        return [episode for episode in self._episodes if not any(self._explains(cause, episode) for cause in causes)]

    def _explains(self, cause: Verdict, effect: Verdict) -> bool:
        assert cause.tokens and effect.tokens
        margin = self._judge.settings.window_tokens
        during = cause.tokens[0] - margin <= effect.tokens[0] and effect.tokens[1] <= cause.tokens[1] + margin
        return during and effect.condition in BY_REFERENCE and set(effect.layers) <= set(cause.layers)

    def _remember(self, verdict: Verdict) -> int:
        own = [at for at, episode in enumerate(self._episodes) if episode.condition == verdict.condition]
        going_on = [at for at in own if at in self._open and set(self._episodes[at].layers) & set(verdict.layers)]
        if not going_on and len(own) < MAX_EPISODES:
            self._episodes.append(verdict)
            return len(self._episodes) - 1
        if not going_on:
            self.overflowed.add(verdict.condition)
        at = going_on[0] if going_on else own[-1]
        self._episodes[at] = _extended(self._episodes[at], verdict)
        return at


def _extended(episode: Verdict, verdict: Verdict) -> Verdict:
    assert episode.tokens and verdict.tokens
    worst = max(episode, verdict, key=lambda held: (len(held.layers), abs(held.value - held.threshold)))
    layers = tuple(sorted({*episode.layers, *verdict.layers}))
    return replace(worst, layers=layers, tokens=(episode.tokens[0], verdict.tokens[1]), detected=episode.detected)


def placed(tally: Tally, placement: Placement | None) -> Tally:
    return tally.on_devices(placement.device_load(tally.counts)) if placement else tally
