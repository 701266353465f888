"""A model that returns with other routers is compared with what it was."""

from dataclasses import replace

import numpy as np
import pytest

from moescope.health.engine import EngineHealth
from moescope.routing.model import Model
from moescope.settings.sources import load_settings
from tests.support.traffic import Router, alarms

LAYERS, EXPERTS, TOP_K = 12, 32, 4


def started(state_dir, routers, name="chat"):
    settings = load_settings({})
    return EngineHealth(
        Model(name, tuple(range(LAYERS)), EXPERTS, TOP_K, (routers,) * LAYERS), lambda: settings, state_dir
    )


def warnings_of(health, seed=0, scale=1.0):
    """After 6,144 tokens and the end of the agent. Routers of another `seed` have other experts at each number."""
    for block in Router(LAYERS, EXPERTS, TOP_K, seed).traffic(6144, scale=scale).blocks(256):
        health.feed(block)
    health.close()
    return [verdict.condition for verdict in alarms(health.verdicts)]


@pytest.fixture
def state_dir(tmp_path):
    assert warnings_of(started(tmp_path, "first")) == []
    return tmp_path


@pytest.mark.parametrize("scale", [3, np.where(np.arange(LAYERS) < 2, 5, 1)[:, None]], ids=["all layers", "two"])
def test_faulty_routers_warn_after_every_restart_until_a_person_accepts_them(state_dir, scale):
    for _ in range(2):
        assert warnings_of(started(state_dir, "scaled"), scale=scale) == ["entropy_shift"]
    started(state_dir, "scaled").reset()
    assert warnings_of(started(state_dir, "scaled"), scale=scale) == []


def test_retrained_routers_a_rollback_and_another_model_do_not_warn(state_dir):
    assert warnings_of(started(state_dir, "retrained"), seed=1) == []
    assert warnings_of(started(state_dir, "scaled"), scale=3) != []
    assert warnings_of(started(state_dir, "first")) == []
    assert warnings_of(started(state_dir, "sharp", name="other"), scale=3) == []


def test_a_peers_baseline_of_other_routers_outlasts_a_restart(state_dir, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("pod")
    started(elsewhere, "scaled").adopt(replace(started(state_dir, "first").trusted_baseline, pinned=True))
    assert warnings_of(started(elsewhere, "scaled"), scale=3) == ["entropy_shift"]
