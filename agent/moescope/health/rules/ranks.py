"""The rules on ranks' steps: one that does not end, and a rank that is slower than its peers.

Both read only the states of one engine's running ranks, and take their times from the heartbeats, never from a clock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_high, median_low
from typing import NamedTuple

from moescope.api.health import Severity
from moescope.exchange.rank import RankState
from moescope.exchange.reports import Pace, Progress
from moescope.health.verdict import Verdict, numbers

RANK_CONDITIONS: dict[str, tuple[Severity, str]] = {
    "engine_stalled": (
        "critical",
        "Restart the engine. First look at the ranks that have not entered the step, or else at the GPUs' errors and "
        "the links between them. `py-spy dump --pid PID` shows where a rank waits.",
    ),
    "slow_rank": (
        "warning",
        "Check these ranks' GPUs for throttling and errors, their links, and the CPU that their processes get.",
    ),
}

STALL_SECONDS = 60.0  # No shorter step is a stall: swapping, or a rebalance of experts, can take tens of seconds.
UNFAMILIAR_SECONDS = 120.0  # The same where a kernel may be compiled out of sight: for a new size, or in another pod.
STALL_FACTOR = 10.0  # times the usual time, which leaves room for longer contexts and a busy machine
COMPILE_SECONDS = 1800.0  # for a first step, and for one that compiles; a stale lock can make a compiler wait for good

SLOW_FACTOR = 2.0  # Repetitive traffic uses fewer experts, so healthy replicas differ by tens of percent.
RECOVERED_FACTOR = 1.5  # A slow rank stays reported until it is below this.
SLOW_SECONDS = 0.005  # A smaller difference a step is within the jitter of a host.
SLOW_STEPS = 32  # of one size, so that no pause of a few steps moves their median
PACE_SECONDS = 600.0  # Older steps say nothing about a rank now.


@dataclass(frozen=True, eq=False)
class _Rank:
    state: RankState
    progress: Progress

    @cached_property
    def lockstep(self) -> object:
        """The same for ranks that wait for each other in every step. Copies of a model in one rank each do not."""
        return self.state.instance if self.state.identity.ranks == 1 else self.state.identity.lockstep

    @cached_property
    def replica(self) -> object:
        """The same for ranks that run the same batches."""
        return self.lockstep, self.state.identity.replica

    @cached_property
    def paces(self) -> dict[int, Pace]:
        return self._telling(self.progress.paces)

    @cached_property
    def expert_paces(self) -> dict[int, Pace]:
        return self._telling(self.progress.expert_paces)

    def _telling(self, paces: Sequence[Pace]) -> dict[int, Pace]:
        """By size, latest first: those that rest on enough recent steps."""
        own = sorted(paces, key=lambda pace: -pace.at)
        return {p.size: p for p in own if p.steps >= SLOW_STEPS and self.state.beat - p.at <= PACE_SECONDS}


def engine_stalled(states: Sequence[RankState]) -> Verdict | None:
    """A step has been in progress for far longer than usual. `value` and `threshold` are in seconds."""
    groups: dict[object, list[_Rank]] = defaultdict(list)
    for rank in _ranks(states):
        groups[rank.lockstep].append(rank)
    partial = any(len(states) < state.identity.ranks for state in states)
    stalls = filter(None, (_stall(group, partial) for group in groups.values()))
    return max(stalls, key=lambda verdict: verdict.value, default=None)


def slow_rank(states: Sequence[RankState], held: bool = False) -> Verdict | None:
    """A rank is slower than its load explains. `held`: it was so last time. `value` and `threshold` are factors.

    Ranks that wait for each other all take as long as the slowest, so whole steps show a slow GPU only against
    another replica. Within one, it shows in the time of its experts, and a rank that arrives late waits least.
    """
    ranks = [rank for rank in _ranks(states) if not rank.progress.paused]
    limit = RECOVERED_FACTOR if held else SLOW_FACTOR
    found = [slow for rank in ranks for slow in _comparisons(rank, ranks) if slow.factor > limit]
    if not found:
        return None
    worst = max(found, key=lambda slow: slow.factor)
    named = _named([slow.rank for slow in found if slow.text is worst.text])
    times = {"longer": f"{worst.longer * 1000:,.0f} ms", "shorter": f"{worst.shorter * 1000:,.0f} ms"}
    return _verdict("slow_rank", worst.factor, limit, worst.text.format(ranks=named, tokens=worst.tokens, **times))


def _ranks(states: Sequence[RankState]) -> list[_Rank]:
    return [_Rank(state, progress) for state in states if (progress := state.reports.progress) and not progress.closed]


def _stall(group: list[_Rank], partial: bool) -> Verdict | None:
    """Among ranks that wait for each other, so that one's compiler or large batch excuses them all."""
    inside = [(rank.progress.since, rank) for rank in group if rank.progress.since is not None]
    if not inside:
        return None
    since, first = min(inside, key=lambda pair: pair[0] - pair[1].state.beat)
    if (seconds := first.state.beat - since) <= STALL_SECONDS:
        return None
    tokens = max(rank.progress.tokens for _, rank in inside)
    usual = max((_usual_seconds(rank.progress.paces, tokens) for rank in group if rank.progress.paces), default=None)
    familiar = not tokens or any(pace.size == Pace.size_of(tokens) for rank in group for pace in rank.progress.paces)
    least = STALL_SECONDS if familiar and not partial else UNFAMILIAR_SECONDS
    limit = COMPILE_SECONDS if usual is None else max(least, STALL_FACTOR * usual)
    compiling = max(rank.progress.compiled_at or since for rank in group) - since
    limit += min(max(compiling, 0.0), COMPILE_SECONDS)
    if seconds <= limit:
        return None
    expected = "no step has ended yet" if usual is None else f"it should take {usual:.2g} s"
    parts = [f"A step has been in progress for {seconds:,.0f} s, and {expected}."]
    for words, ranks in _whereabouts(group, first).items():
        parts.append(f"{words}: {_named(ranks)}.")
    return _verdict("engine_stalled", seconds, limit, " ".join(parts))


def _usual_seconds(paces: Sequence[Pace], tokens: int) -> float:
    """The least that a known size allows, if time grew in proportion to the tokens beyond it."""
    return min(pace.seconds * max(1.0, tokens / pace.tokens) for pace in paces)


def _whereabouts(group: list[_Rank], first: _Rank) -> dict[str, list[_Rank]]:
    """Where each rank is, beside the step that `first` has not finished. An earlier pipeline stage is past it."""
    places: dict[str, list[_Rank]] = {"In it": [], "Not entered": [], "Past it": [], "Silent": []}
    for rank in group:
        if first.state.beat - rank.state.beat > STALL_SECONDS / 2:
            places["Silent"].append(rank)
        elif rank.progress.since is not None:
            places["In it"].append(rank)
        elif rank.replica == first.replica and rank.progress.finished > first.progress.finished:
            places["Past it"].append(rank)
        else:
            places["Not entered"].append(rank)
    return {words: ranks for words, ranks in places.items() if ranks}


_SLOWER = (
    "Slower than other replicas: {ranks}. A step of {tokens:,} tokens takes {longer}; its load explains {shorter}."
)
_SLOW_EXPERTS = "Slow in the experts: {ranks}. For {tokens:,} tokens they take {longer}, and {shorter} in other ranks."
_LATE = (
    "Late for each step: {ranks}. A step of {tokens:,} tokens takes {shorter} there, and {longer} in ranks that wait."
)


class _Slowness(NamedTuple):
    rank: _Rank
    text: str
    tokens: int
    longer: float
    shorter: float

    @property
    def factor(self) -> float:
        return self.longer / self.shorter if self.shorter > 0 and self.longer - self.shorter > SLOW_SECONDS else 1.0


def _comparisons(rank: _Rank, ranks: list[_Rank]) -> Iterator[_Slowness]:
    """With peers that hold the same layers on the same hardware, at the size of its latest steps that they have too."""
    alike = (rank.state.identity.model, rank.progress.hardware)
    peers = [
        peer for peer in ranks if peer is not rank and (peer.lockstep != rank.lockstep or peer.replica == rank.replica)
    ]
    peers = [peer for peer in peers if (peer.state.identity.model, peer.progress.hardware) == alike]
    own, theirs = _common_paces(rank, [peer for peer in peers if peer.lockstep != rank.lockstep])
    if own and own.context and (explained := [_explained(own, pace) for pace in theirs if pace.context]):
        yield _Slowness(rank, _SLOWER, own.tokens, own.seconds, median_high(explained))
    shards = [peer for peer in peers if peer.replica == rank.replica]
    own, theirs = _common_paces(rank, shards, experts=True)
    if own:
        layers = len(rank.state.identity.model.layers)  # One of them was timed.
        usual = median_high(pace.seconds for pace in theirs)
        yield _Slowness(rank, _SLOW_EXPERTS, own.tokens, own.seconds * layers, usual * layers)
    own, theirs = _common_paces(rank, shards)
    if own:
        yield _Slowness(rank, _LATE, own.tokens, median_low(pace.seconds for pace in theirs), own.seconds)


def _common_paces(rank: _Rank, peers: list[_Rank], *, experts: bool = False) -> tuple[Pace | None, list[Pace]]:
    if not peers:
        return None, []
    ours, *others = (each.expert_paces if experts else each.paces for each in (rank, *peers))
    for size, own in ours.items():
        if theirs := [paces[size] for paces in others if size in paces]:
            return own, theirs
    return None, []


def _explained(own: Pace, other: Pace) -> float:
    """The most that the other rank could take under this load, since attention grows with tokens times context."""
    return other.seconds * max(1.0, own.tokens / other.tokens) * max(1.0, own.context / other.context)


def _named(ranks: list[_Rank]) -> str:
    """Copies of a model are each rank 0, so they go by their processes."""
    if all(rank.state.identity.ranks == 1 for rank in ranks):
        return numbers("pid", sorted({rank.progress.pid for rank in ranks}))
    return numbers("rank", sorted({rank.state.identity.rank for rank in ranks}))


def _verdict(condition: str, value: float, threshold: float, summary: str) -> Verdict:
    severity, advice = RANK_CONDITIONS[condition]
    return Verdict(condition, severity, (), (), value, threshold, summary, advice)
