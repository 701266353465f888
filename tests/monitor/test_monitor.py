import shutil
import time

import numpy as np
import pytest

from moescope.collectors.engine import EngineCollector
from moescope.collectors.routing import RoutingCollector
from moescope.errors import MoescopeError
from moescope.exchange.writer import RankWriter
from moescope.monitor.monitor import MAX_ENGINES, Monitor
from moescope.settings.agent import Settings
from tests.support.agent import identity, random_steps


def start(folder, **settings):
    folder.create_for_agent()
    current = Settings(dir=folder.root, **settings)
    return Monitor(folder, lambda: current)


def rank(folder, steps=4, **who):
    who = identity(**who)
    writer = RankWriter(folder, who)
    writer.add(random_steps(who.model, steps))
    writer.publish()
    return writer


def seen(monitor, later=0):
    monitor.tick(time.monotonic() + later)
    return monitor.find()


def tokens(monitor):
    return seen(monitor).totals().tokens.tolist()


def test_shards_add_up_and_pipeline_stages_join(folder):
    writers = [rank(folder, layers=layers, rank=n, ranks=4) for n, layers in enumerate([(3, 4), (3, 4), (5,), (5,)])]
    engine = seen(start(folder))
    assert engine.model.fingerprint == identity(layers=(3, 4, 5)).model.fingerprint
    assert engine.totals().tokens.tolist() == engine.window.tokens.tolist() == [128] * 3
    assert (engine.up, engine.partial, len(engine.ranks)) == (True, False, len(writers))


def test_one_dead_rank_takes_the_hook_down_until_the_engine_restarts(folder):
    monitor, writers = start(folder), [rank(folder, rank=n, ranks=2) for n in (0, 1)]
    assert seen(monitor).up
    writers[1].close()
    assert not seen(monitor).up and not seen(monitor).partial
    writers[0].close()
    writers = [rank(folder)]
    assert seen(monitor).up
    assert tokens(monitor) == [192, 192]


@pytest.mark.parametrize("lost", ["nothing", "ledger", "rank files"])
def test_totals_survive_restarts_of_both_sides_and_the_loss_of_either_copy(folder, lost):
    monitor = start(folder)
    rank(folder).close()
    running = rank(folder)
    assert tokens(monitor) == [128, 128]
    monitor.ledger.save()
    for path in {"nothing": [], "ledger": [folder.agent / "ledger"], "rank files": folder.ranks.glob("*.state")}[lost]:
        path.write_bytes(b"garbage")
    monitor = start(folder)
    assert tokens(monitor) == [128, 128]
    running.add(random_steps(identity().model))
    running.publish()
    assert tokens(monitor) == [192, 192]


def test_a_wiped_folder_neither_loses_nor_doubles_a_count(folder):
    monitor, writer = start(folder), rank(folder)
    assert tokens(monitor) == [64, 64]
    shutil.rmtree(folder.root)
    assert tokens(monitor) == [64, 64]
    assert "cannot read" in monitor.problems[0]
    writer.publish()
    assert tokens(monitor) == [64, 64]
    assert seen(monitor).up and not monitor.problems


def test_a_silent_source_loses_its_gauges_and_shows_its_age(folder):
    monitor, _writer = start(folder), rank(folder)
    assert np.isfinite(seen(monitor).measures.elbi).all()
    engine = seen(monitor, later=20)
    assert np.isnan(engine.measures.elbi).all() and np.isnan(engine.tokens_per_second).all()
    assert engine.age >= 20 and not engine.up
    assert engine.totals().tokens[0] == 64


def test_an_idle_engine_is_up_with_an_empty_window(folder):
    monitor, _writer = start(folder, window_seconds=5, stale_seconds=1000), rank(folder)
    seen(monitor)
    engine = seen(monitor, later=10)
    assert engine.up and np.isnan(engine.measures.elbi).all() and not engine.tokens_per_second.any()


def test_a_new_checkpoint_gets_a_new_window_and_keeps_the_counters(folder):
    monitor = start(folder)
    rank(folder, digest="old").close()
    old = seen(monitor).model.fingerprint
    _writer = rank(folder, steps=1, digest="new")
    engine = seen(monitor)
    assert engine.model.fingerprint != old
    assert (engine.window.tokens[0], engine.totals().tokens[0]) == (16, 80)


def test_models_of_one_name_and_different_sizes_stay_apart(folder):
    monitor, _writers = start(folder), [rank(folder), rank(folder, experts=16)]
    monitor.tick(time.monotonic())
    assert {engine.labels[1] for engine in monitor.engines} == {"vllm-8e", "vllm-16e"}
    with pytest.raises(MoescopeError, match="several engines"):
        monitor.find()


def test_ended_engines_make_room_for_new_ones_and_the_agent_says_so(folder, caplog):
    monitor = start(folder)
    for number in range(MAX_ENGINES + 3):
        rank(folder, name=f"model-{number}").close()
        monitor.tick(time.monotonic())
    assert len(monitor.engines) == MAX_ENGINES
    assert monitor.engines[0].labels[0] == f"model-{MAX_ENGINES + 2}"
    assert list(monitor.notes) == [text for text in caplog.messages if "dropped" in text] and len(monitor.notes) == 3
    assert "the totals of 'model-0' on 'vllm', which has ended after 64 tokens" in monitor.notes[0]


def test_a_what_if_topology_gives_device_load(folder):
    _writer = rank(folder)
    engine = seen(start(folder, what_if_devices=2))
    np.testing.assert_array_equal(engine.window.device_routes, engine.window.counts.reshape(2, 2, 4).sum(axis=2))
    assert np.isnan(engine.measures.cross_device).all()


def test_an_agent_that_starts_on_many_ended_engines_keeps_the_newest(folder):
    for number in range(MAX_ENGINES + 3):
        rank(folder, name=f"model-{number}").close()
    monitor = start(folder)
    assert seen(monitor).labels[0] == f"model-{MAX_ENGINES + 2}"
    assert (len(monitor.engines), monitor.problems) == (MAX_ENGINES, [])


def test_files_that_go_away_and_come_back_count_once(folder):
    monitor, _writer = start(folder), rank(folder)
    rank(folder).close()
    assert tokens(monitor) == [128, 128]
    folder.ranks.rename(folder.root / "away")
    folder.ranks.mkdir()
    assert seen(monitor, later=10_000).ranks == []
    (folder.root / "away").replace(folder.ranks)
    assert tokens(monitor) == [128, 128]


def test_ranks_from_before_a_reboot_do_not_hide_a_live_one(folder, monkeypatch):
    with monkeypatch.context() as before_the_reboot:
        before_the_reboot.setattr(time, "monotonic", lambda: 1e9)
        rank(folder).close()
    _writer = rank(folder)
    engine = seen(start(folder))
    assert (engine.stale, engine.up, engine.totals().tokens[0]) == (False, True, 128)


def test_a_name_that_is_not_unicode_becomes_a_valid_label(folder):
    _writer = rank(folder, name="/models/caf\udce9")
    assert seen(start(folder)).labels[0] == "/models/caf?"


@pytest.mark.parametrize("later", [(0, 1, 2), (4, 5, 6, 7), (9,)])
def test_no_counter_goes_back_when_a_model_with_other_layers_takes_the_name(folder, later):
    def counters():
        monitor.tick(time.monotonic())
        samples = (*RoutingCollector(monitor).collect(), *EngineCollector(monitor).collect())
        return {(each.metric.name, each.labels): each.value for each in samples if each.metric.kind == "counter"}

    monitor = start(folder)
    rank(folder, steps=80, layers=range(6)).close()
    before = counters()
    _writer = rank(folder, steps=8, layers=later)
    after = counters()
    assert all(after[series] >= value for series, value in before.items())
    assert tokens(monitor) == [128 + 1280 * (layer < 6) for layer in later]
