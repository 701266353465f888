"""The stretches of latest tokens that the sequential rules look at, and what each is compared with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from moescope.health.baseline import summed
from moescope.health.evidence import BUCKETS, Evidence
from moescope.health.rules.view import View
from moescope.routing.steps import Array
from moescope.routing.tally import Tally
from moescope.settings.conditions import ConditionSettings

# In buckets. A plain fault is proved by a short span soon after it begins, and a faint one by a long span later.
SHORT_SPANS = (2, 4, 8, BUCKETS)
_LONGER_SPANS = (12, 20, BUCKETS)
_LEAST_SPAN = 4  # for a comparison, which needs a span with four quarters
_CLOSEST_BUCKETS = 6  # Fewer give too rough a reference, and more are likelier to be other traffic.
REFERENCE_BUCKETS = BUCKETS // 2  # A reference with fewer tokens than these hold is not used.


@dataclass
class Spans:
    """It is made for one judgement, and works out only what the rules ask for."""

    evidence: Evidence
    top_k: int
    settings: ConditionSettings
    recent: Tally  # the healthy tokens that have left the window lately
    silences: Array  # [L, E] how many of the latest of those have passed each expert by
    baseline: View
    predecessor: View | None  # the baseline of a checkpoint whose experts may be numbered otherwise
    usable: float  # latest buckets that came after the last run of one repeated token
    steered: bool  # whether the window holds steered tokens
    uncompared: tuple[float, float]  # the positions between which tokens have not been compared yet
    _latest: dict[int, View] = field(default_factory=dict)

    def latest(self, buckets: int) -> View:
        if buckets not in self._latest:
            self._latest[buckets] = self.view(self.evidence.latest(buckets), buckets)
        return self._latest[buckets]

    def view(self, tally: Tally, buckets: int) -> View:
        return View.of(tally, self.top_k, buckets * self.evidence.bucket_tokens)

    @property
    def shortest(self) -> int:
        """Of the spans that are compared with a reference. It holds `confirm_tokens`."""
        return min(max(round(self.settings.confirm_tokens / self.evidence.bucket_tokens), _LEAST_SPAN), BUCKETS)

    @cached_property
    def lengths(self) -> list[int]:
        """Of those that are due. A span is looked at whenever a quarter of it is new.

        Spans that lie within one block all show the same, so the longest of them stands for the others.
        """
        size, (earlier, now) = self.evidence.bucket_tokens, self.uncompared
        every = [self.shortest, *(length for length in _LONGER_SPANS if length > self.shortest)]
        least = max((length for length in every if length <= self.evidence.alike), default=0)
        due = (length for length in every if now - now % (length * size / 4) > earlier)
        return [length for length in due if least <= length <= self.usable]

    @cached_property
    def comparisons(self) -> list[tuple[int, View, View]]:
        """Each span's length and tokens, with a reference: the healthy tokens just before it, or the baseline.

        The first catches a fault in traffic that the baseline has hardly seen, and the second one that is there at a
        restart.
        """
        return [
            (length, now, usual)
            for length in self.lengths
            if (now := self.latest(length)).enough.any()
            for usual in (self._before(length), self.baseline)
            if usual.enough.any()
        ]

    def with_predecessor(self) -> Iterator[tuple[View, View]]:
        """For the rules that do not depend on the experts' numbers."""
        yield from ((now, usual) for _, now, usual in self.comparisons)
        if self.predecessor and BUCKETS in self.lengths:
            yield self.latest(BUCKETS), self.predecessor

    def just_before(self, buckets: int) -> View:
        """The closest reference of a span: the few tokens before it, which are most likely of the same traffic."""
        return self.view(self.evidence.trusted_before(buckets, _CLOSEST_BUCKETS), _CLOSEST_BUCKETS)

    def _before(self, buckets: int) -> View:
        return self.view(summed(self.recent, self.evidence.trusted_before(buckets)), REFERENCE_BUCKETS)
