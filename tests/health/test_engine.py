"""Baselines across restarts and checkpoints, pinning, snapshots, reloaded settings, and a starved verdict."""

import os
from dataclasses import replace

import numpy as np
import pytest

from moescope.errors import MoescopeError
from moescope.formats import open_routing, write_load
from moescope.health.baseline import Baseline
from moescope.health.engine import EngineHealth
from moescope.settings.agent import Settings
from moescope.settings.conditions import ConditionSettings
from tests.support.traffic import Router, collapsed, silenced, write_stream

ROUTER = Router(4, 32, 4)
PROSE = ROUTER.traffic(6144)
DEAD = silenced(ROUTER.traffic(3072), 1, range(8), np.random.default_rng(0))
MODEL = replace(PROSE.model, digests=("a",) * 4)
RETRAINED = replace(MODEL, digests=("b",) * 4)


class Watch:
    def __init__(self, state, model=MODEL, **settings):
        self.settings, self.now = Settings(**settings), 0.0
        self.health = EngineHealth(model, lambda: self.settings, state)

    def feed(self, stream):
        for block in stream.blocks(512):
            self.health.feed(block)
            self.wait(0.5)
        return [verdict.condition for verdict in self.health.verdicts if verdict.severity != "info"]

    def wait(self, seconds, **changes):
        self.now += seconds
        self.settings = self.settings.model_copy(update=changes)
        self.health.tick(self.now)

    @property
    def baseline(self):
        return vars(self.health.describe().baseline)


def test_a_restart_keeps_the_baseline_even_without_a_clean_stop(tmp_path):
    Watch(tmp_path).feed(PROSE)
    restarted = Watch(tmp_path)
    assert restarted.baseline["state"] == "ready"
    assert restarted.feed(DEAD) == ["dead_experts"]


def test_a_new_checkpoint_starts_anew_and_a_rollback_finds_its_own(tmp_path):
    first = Watch(tmp_path)
    first.feed(PROSE)
    first.health.close()
    other = Watch(tmp_path, RETRAINED)
    assert (other.baseline["state"], other.baseline["tokens"]) == ("learning", 0)
    other.feed(DEAD + DEAD)
    other.health.close()
    restored = Watch(tmp_path).health.baseline
    assert restored.tally.tokens.tolist() == [4096] * 4
    assert restored.entropy == pytest.approx(first.health.baseline.entropy)


@pytest.mark.parametrize("damage", [b"", b'{"logical_count": [[1, 2', b"\x00\xff", b'{"logical_count": [[1, 2]]}'])
def test_a_damaged_file_is_reported_and_replaced(tmp_path, damage):
    Watch(tmp_path).feed(PROSE)
    (stored,) = (tmp_path / "baselines").iterdir()
    stored.write_bytes(damage)
    watch = Watch(tmp_path)
    assert watch.baseline["state"] == "learning"
    assert "ignored" in watch.baseline["notes"][0]
    watch.feed(PROSE)
    assert (watch.baseline["notes"], Watch(tmp_path).baseline["state"]) == ([], "ready")


def test_a_state_folder_that_cannot_be_written_stops_no_verdict(tmp_path):
    (tmp_path / "file").touch()
    watch = Watch(tmp_path / "file")
    assert watch.feed(PROSE + collapsed(PROSE)) == ["router_collapse"]
    assert [note.split(":")[0] for note in watch.baseline["notes"]] == [
        "The baseline will not survive a restart",
        "No snapshot was saved",
    ]


def test_a_pin_lasts_until_a_reset(tmp_path):
    watch = Watch(tmp_path)
    with pytest.raises(MoescopeError, match="has 0 tokens and needs 1,024"):
        watch.health.pin()
    watch.feed(PROSE)
    watch.health.pin()
    watch = Watch(tmp_path)
    assert watch.feed(PROSE + DEAD) == ["dead_experts"]
    assert (watch.baseline["state"], watch.baseline["tokens"]) == ("pinned", 4096)
    watch.health.reset()
    assert (watch.health.verdicts, Watch(tmp_path).baseline["state"]) == ([], "learning")
    assert watch.feed(DEAD + DEAD) == []


def test_the_configured_file_is_followed_as_it_comes_changes_and_goes(tmp_path):
    path = tmp_path / "good.npz"
    watch = Watch(tmp_path, baseline=path)
    assert "No such file" in watch.baseline["notes"][0]
    write_stream(path, PROSE)
    watch.wait(1)
    assert watch.baseline == {"state": "pinned", "tokens": 6144, "file": str(path), "notes": []}
    assert watch.feed(DEAD) == ["dead_experts"]
    with pytest.raises(MoescopeError, match="setting"):
        watch.health.reset()
    os.utime(write_stream(path, Router(4, 8, 2).traffic(2048)), ns=(1, 1))
    watch.wait(1)
    assert "4 layers of 8 experts, top-2, but the model has 4 layers of 32" in watch.baseline["notes"][0]
    watch.wait(1, baseline=None)
    assert (watch.baseline["state"], watch.baseline["notes"]) == ("learning", [])


def test_another_checkpoints_file_is_never_used_silently(tmp_path, caplog):
    write_load(tmp_path / "old.json", MODEL, PROSE.tally())
    assert Watch(tmp_path, baseline=tmp_path / "old.json").baseline["notes"] == []
    (note,) = Watch(tmp_path, RETRAINED, baseline=tmp_path / "old.json").baseline["notes"]
    assert "another checkpoint" in note
    assert note in caplog.text


def test_new_settings_take_effect_and_keep_the_baseline(tmp_path):
    watch = Watch(tmp_path)
    watch.feed(PROSE)
    watch.wait(1, profile="fixed")
    assert "expert_imbalance" in watch.feed(PROSE)
    watch.wait(1, conditions=ConditionSettings(elbi=-5))
    assert "expert_imbalance" not in watch.feed(PROSE)
    tokens = watch.baseline["tokens"]
    watch.wait(1, profile="adaptive")
    assert watch.baseline["tokens"] == tokens > 8192


def test_each_critical_episode_saves_one_snapshot_and_old_ones_go(tmp_path):
    (tmp_path / "snapshots").mkdir()
    for age in range(3):
        (old := tmp_path / "snapshots" / f"{age}.json").touch()
        os.utime(old, (age, age))
    watch = Watch(tmp_path, conditions={"snapshots": 2})
    watch.feed(PROSE + collapsed(PROSE, 2))
    snapshot = watch.health.describe().snapshot
    assert set(map(str, (tmp_path / "snapshots").iterdir())) == {snapshot, str(old)}
    assert open_routing(snapshot).tally().counts[2].tolist() == [512] * 4 + [0] * 28


def test_a_starved_critical_verdict_asks_for_tokens_until_it_has_had_a_window(tmp_path):
    watch = Watch(tmp_path)
    watch.feed(collapsed(PROSE[:5120]))
    watch.wait(100)
    assert not watch.health.retesting
    watch.wait(30)
    assert (watch.feed(collapsed(PROSE[:512])), watch.health.retesting) == (["router_collapse"], True)
    assert (watch.feed(collapsed(PROSE[:2048])), watch.health.retesting) == (["router_collapse"], False)
    watch.wait(130)
    assert watch.health.retesting
    assert (watch.feed(PROSE[:2560]), watch.health.retesting) == ([], False)


def test_an_adopted_baseline_replaces_what_was_learned_and_judges_the_window_again(tmp_path):
    watch = Watch(tmp_path)
    assert watch.feed(DEAD + DEAD) == []
    watch.health.adopt(Baseline(PROSE.tally(), origin=MODEL))
    assert [verdict.condition for verdict in watch.health.verdicts] == ["dead_experts"]
    assert Watch(tmp_path).feed(DEAD) == ["dead_experts"]


def test_a_baseline_of_other_routers_is_only_a_predecessor(tmp_path):
    watch, old = Watch(tmp_path, RETRAINED), Baseline(PROSE.tally(), pinned=True, origin=MODEL)
    watch.health.adopt(old)
    assert (watch.baseline["state"], watch.health.trusted_baseline.origin) == ("learning", MODEL)
    assert watch.feed(Router(4, 32, 4, seed=1).traffic(4096)) == []
    assert (watch.baseline["state"], watch.health.trusted_baseline.origin) == ("ready", RETRAINED)
