"""Shows a trace to the agent's judge in order, and remembers every condition that held along the way."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from moescope.health.evidence import BUCKETS
from moescope.health.judge import Judge
from moescope.health.rules.departures import DEPARTURES
from moescope.health.verdict import Verdict
from moescope.routing.measures import mean_entropy
from moescope.routing.placement import Placement
from moescope.routing.tally import Tally

FINE_WINDOWS = 64  # a trace up to this long is judged as often as the agent would judge it
JOINED_WINDOWS = 8  # in a longer one, up to so many consecutive windows that route alike are judged as one
_ALIKE_NATS = 0.05  # windows whose mean router entropy differs by more than this are not joined
_TELLING_ROUTES = 10  # an expert that should get this many and gets none has changed


@dataclass(frozen=True)
class Episode:
    """A condition that held at some time, with every layer that it reached."""

    verdict: Verdict  # as it first stood, or else when it last spread to more layers
    tokens: tuple[int, int] | None = None  # tokens gone by when it first held and when it last did


class EpisodeLog:
    def __init__(self, judge: Judge, tokens: int, placement: Placement | None) -> None:
        window = judge.settings.window_tokens
        self.coarse = tokens > FINE_WINDOWS * window
        self.block_tokens = window if self.coarse else window // BUCKETS
        self.episodes: dict[str, Episode] = {}
        self.total = Tally.zeros(len(judge.model.layers), judge.model.experts)
        self._judge, self._placement = judge, placement
        self._block: Tally | None = None  # not yet full
        self._joined: Tally | None = None  # not yet judged

    def add(self, part: Tally) -> None:
        self._block = self._block + part if self._block else part
        if self._block.tokens.max() >= self.block_tokens:
            self._close_block()

    def finish(self) -> None:
        self._close_block()
        self._feed()
        # As a window fills with a collapse, lesser conditions hold for a while. Only the collapse is reported.
        for name in DEPARTURES.keys() & self.episodes.keys():
            if any(self._explains(held, self.episodes[name]) for held in self.episodes.values()):
                del self.episodes[name]

    def _explains(self, cause: Episode, effect: Episode) -> bool:
        """Whether `effect` held only in the layers of a critical `cause`, and within two windows of it."""
        if cause.verdict.severity != "critical" or not (cause.tokens and effect.tokens):
            return False
        margin = 2 * self._judge.settings.window_tokens
        during = cause.tokens[0] - margin <= effect.tokens[0] and effect.tokens[1] <= cause.tokens[1] + margin
        return during and set(effect.verdict.layers) <= set(cause.verdict.layers)

    def _close_block(self) -> None:
        if block := self._block:
            if self._joined and self.coarse and self._continues(self._joined, block):
                block += self._joined
            else:
                self._feed()
            self._block, self._joined = None, block

    def _continues(self, before: Tally, block: Tally) -> bool:
        """Whether `block` routes so much like `before` that judging them as one cannot hide a condition."""
        if before.tokens.max() >= JOINED_WINDOWS * self.block_tokens or before.nonfinite.any() or block.nonfinite.any():
            return False
        tokens = np.maximum(block.tokens, 1)[:, None]
        earlier = np.maximum(before.tokens, 1)[:, None]
        was, now = before.counts / earlier, block.counts / tokens
        entropy = mean_entropy(block) - mean_entropy(before)
        return not (
            np.abs(now - was).max() > self._judge.settings.hot_gain / 2
            or ((block.counts == 0) & (was > _TELLING_ROUTES / tokens)).any()
            or ((before.counts == 0) & (now > _TELLING_ROUTES / earlier)).any()
            or (np.abs(entropy) > _ALIKE_NATS).any()
        )

    def _feed(self) -> None:
        if block := self._joined:
            self._joined, self.total = None, self.total + block
            self._judge.feed(placed(block, self._placement))
            for verdict in self._judge.verdicts:
                self._remember(verdict, int(self.total.tokens.max()), int(block.tokens.max()))

    def _remember(self, verdict: Verdict, now: int, fed: int) -> None:
        earlier = self.episodes.get(verdict.condition, Episode(verdict))
        widest = max(earlier.verdict, verdict, key=lambda held: len(held.layers))
        reached = tuple(sorted({*earlier.verdict.layers, *verdict.layers}))
        since = earlier.tokens[0] if earlier.tokens else now - max(fed - self.block_tokens, 0) * self.coarse
        self.episodes[verdict.condition] = Episode(replace(widest, layers=reached), (since, now))


def placed(tally: Tally, placement: Placement | None) -> Tally:
    return tally.on_devices(placement.device_load(tally.counts)) if placement else tally
