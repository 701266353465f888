"""What people have decided for all pods of a model. Pods' lists merge into the same one, in any order."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec

from moescope.api.fleet import Decision, Decisions
from moescope.atomic import replacing


def on_our_clock(sent: Decisions) -> list[Decision]:
    ahead = time.time() - sent.now
    return [each if each.until is None else replace(each, until=each.until + ahead) for each in sent.decisions]


def seconds_left(decision: Decision) -> float:
    return math.inf if decision.until is None else decision.until - time.time()


def overrules(later: Decision, earlier: Decision) -> bool:
    """Whether nothing of the earlier decision would ever show again."""
    if later.stamp <= earlier.stamp:
        return False
    if earlier.frozen is not None:
        return later.frozen is not None
    if later.reset or earlier.reset:
        return later.reset
    covered = all(
        any(new.action == old.action and set(new.layers) >= set(old.layers) for new in later.changes)
        for old in earlier.changes
    )
    return covered and set(later.routers) >= set(earlier.routers) and seconds_left(later) >= seconds_left(earlier)


def standing(decisions: Iterable[Decision]) -> list[Decision]:
    """Those that have neither lapsed nor been overruled, each once, the oldest first."""
    live = {decision.stamp: decision for decision in decisions if seconds_left(decision) > 0}
    return [live[stamp] for stamp in sorted(live) if not any(overrules(other, live[stamp]) for other in live.values())]


@dataclass
class DecisionLog:
    """It is kept in the exchange folder, as changes are, so that a restarted agent carries out none twice."""

    decisions: list[Decision] = field(default_factory=list)
    waiting: set[float] = field(default_factory=set)  # the stamps of changes that the engine is not ready for
    version: Literal[1] = 1  # of the file

    @classmethod
    def read(cls, path: Path) -> DecisionLog:
        """Empty, where the file is missing or damaged."""
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(path.read_bytes(), type=cls)
        return cls()

    def write(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(msgspec.json.encode(self))

    @property
    def stamps(self) -> list[float]:
        return [decision.stamp for decision in standing(self.decisions)]

    def merge(self, others: Iterable[Decision]) -> list[Decision]:
        """Returns the ones that are news."""
        known = {decision.stamp for decision in self.decisions}
        self.decisions = standing([*others, *self.decisions])
        self.waiting &= {decision.stamp for decision in self.decisions}
        return [decision for decision in self.decisions if decision.stamp not in known]
