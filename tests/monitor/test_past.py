"""What the agent keeps of the past, on a clock that the tests move."""

import base64
import time
from dataclasses import replace

import numpy as np
import pytest

from moescope.exchange.writer import RankWriter
from moescope.monitor.monitor import Monitor
from moescope.monitor.window import History, packed_shares, unpacked_shares
from moescope.routing.measures import Measures, shares
from moescope.routing.tally import Tally
from moescope.server import past
from moescope.settings.agent import Settings
from tests.support.agent import identity, random_steps


@pytest.fixture
def monitor(folder):
    settings = Settings(stale_seconds=3600)
    return Monitor(folder, lambda: settings)


def published(folder, who):
    writer = RankWriter(folder, who)
    writer.add(random_steps(who.model))
    writer.publish()
    return writer


def test_a_packed_share_is_within_three_percent_and_zero_only_without_routes():
    counts = np.random.default_rng(0).integers(1, 50, (4, 512)) ** 2
    counts[0, :3], counts[1] = 0, 0
    kept = unpacked_shares(packed_shares(counts))
    common = shares(counts) > 2**-16
    assert kept[common] == pytest.approx(shares(counts)[common], rel=0.03)
    assert ((kept == 0) == (shares(counts) == 0)).all() and np.isnan(kept[1]).all()


def test_the_history_reaches_back_an_hour_in_a_few_megabytes():
    history, counts = History(), np.ones((61, 256), np.int64)
    measures = Measures.of(Tally.zeros(61, 256), 8)
    for now in np.arange(1, 4000, 5.0):
        history.add(counts)
        history.mark(now, measures)
    kept = [*history.recent, *history.hour]
    assert now - history.hour[0].at + history.hour[0].seconds >= 3600
    assert sum(point.shares.nbytes + point.trends.nbytes + point.routes.nbytes for point in kept) < 4 << 20


def test_a_restart_on_another_checkpoint_keeps_the_timeline_and_the_load_before_it(monitor, folder):
    first = published(folder, identity(digest="old"))
    monitor.tick(start := time.monotonic())
    before, counts = time.time() - 0.5, monitor.find().window.counts
    first.close()
    monitor.tick(start + 2)
    second = [published(folder, identity(digest="new", rank=0, ranks=2))]
    monitor.tick(start + 4)
    second.append(published(folder, replace(second[0].identity, rank=1)))
    monitor.tick(start + 6)
    timeline = monitor.timelines[monitor.find().key]
    assert [event.text.split()[2].rstrip(".") for event in timeline.events] == ["began", "restarted", "changed"]
    assert [(episode.name, episode.ended is not None) for episode in timeline.episodes] == [("gone", True)]
    assert np.array(past.heatmap_at(monitor.find(), before).counts) == pytest.approx(counts, abs=1)


def test_a_layers_shares_are_given_as_numbers_or_as_bytes(monitor, folder):
    published(folder, identity())
    monitor.tick(now := time.monotonic())
    engine = monitor.find()
    plain, small = (past.trends(engine.history.points(hour=True), (0, 1), 1, now, packed=own) for own in (False, True))
    true = pytest.approx(shares(engine.window.counts)[1], rel=0.03)
    assert plain.shares[0] == true
    assert [small.levels[byte] for byte in base64.b64decode(small.packed[0])] == true


def test_a_stall_of_the_agent_is_an_event_and_no_point_stands_for_it(monitor, folder):
    writer = published(folder, identity())
    for seconds in (0, 2, 50):
        monitor.tick(time.monotonic() + seconds)
    engine = monitor.find()
    assert monitor.timelines[engine.key].events[-1].text.startswith("The agent stalled for 4")
    assert [round(point.seconds) for point in engine.history.recent] == [1, 2, 1]
    assert past.heatmap_at(engine, time.time() + 25).times is None
    writer.close()
