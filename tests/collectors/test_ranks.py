import time

import pytest

from moescope.collectors.ranks import RankCollector
from moescope.collectors.scrape import Scrape
from moescope.collectors.text import exposition
from moescope.exchange.reports import Progress
from moescope.exchange.writer import RankWriter
from moescope.monitor.monitor import Monitor
from moescope.routing.tally import STEP_BUCKETS
from moescope.settings.agent import Settings
from tests.support.agent import identity, parse


def test_each_rank_has_its_step_time_and_says_how_long_it_has_been_in_a_step(folder, tmp_path):
    writers = [RankWriter(folder, identity(rank=rank, ranks=3)) for rank in range(3)]
    three_steps = {"step_buckets": (3, *[0] * len(STEP_BUCKETS)), "step_seconds": 0.002}
    writers[0].reports.progress = Progress(**three_steps)
    writers[1].reports.progress = Progress(since=time.monotonic() - 900, **three_steps)
    for writer in writers:  # The last is of a release that reports no progress.
        writer.publish()
    monitor = Monitor(folder, lambda: Settings(state_dir=tmp_path))
    monitor.tick(time.monotonic())
    series = parse(exposition(Scrape([RankCollector(monitor)]).samples()).decode())

    def by_rank(name):
        return {labels["rank"]: value for own, labels, value in series if own == name}

    assert by_rank("moe_rank_step_duration_seconds_count") == {"0": 3, "1": 3}
    assert by_rank("moe_rank_step_in_progress_seconds") == {"0": 0, "1": pytest.approx(900, rel=0.5)}
