"""How each rank steps, whether or not it owns tokens."""

from __future__ import annotations

from collections.abc import Iterator

from moescope.collectors.metric import ENGINE, Histogram, Metric, Sample
from moescope.exchange.rank import RankState
from moescope.monitor.monitor import Monitor
from moescope.routing.tally import STEP_BUCKETS

_RANK = (*ENGINE, "rank")

RANK_STEP_TIME = Metric(
    "moe_rank_step_duration_seconds", "histogram", "Time of a forward pass in a rank, with its waits for others.", _RANK
)
IN_PROGRESS = Metric(
    "moe_rank_step_in_progress_seconds", "gauge", "How long a rank had been in a step at its heartbeat, or 0.", _RANK
)


class RankCollector:
    name = "ranks"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Sample]:
        for engine in self._monitor.engines:
            # Copies of a model are each rank 0. The oldest stands for them, so that its counts never go back.
            oldest: dict[int, RankState] = {state.identity.rank: state for state in reversed(engine.ranks)}
            for rank, state in oldest.items():
                if (progress := state.reports.progress) is None:
                    continue
                labels = (*engine.labels, str(rank))
                if any(progress.step_buckets):
                    yield RANK_STEP_TIME(Histogram(STEP_BUCKETS, progress.step_buckets, progress.step_seconds), *labels)
                if engine.is_fresh(state):
                    yield IN_PROGRESS(0.0 if progress.since is None else max(0.0, state.beat - progress.since), *labels)
