"""What a release has stored opens whole in every later one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from moescope.exchange.reader import Reader
from moescope.exchange.tuning import read_schedule
from moescope.exchange.writer import RankWriter
from moescope.formats import open_routing
from moescope.formats.bias import bias_from, read_bias_file
from tests.support.agent import running_agent
from tests.support.commands import reported

STORED = Path(__file__).with_name("fixtures") / "0.1.0"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def assert_holds(found, expected):
    """Everything in `expected` is in `found`, which may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value)
    elif isinstance(expected, list):
        for own, value in zip(found, expected, strict=True):
            assert_holds(own, value)
    else:
        assert found == (pytest.approx(expected, rel=1e-5) if isinstance(expected, float) else expected)


@pytest.fixture
def stored(folder):
    shutil.copytree(STORED / "exchange", folder.root)
    shutil.copytree(STORED / "state", folder.agent / "state")
    return folder


@pytest.mark.parametrize("name", ["trace.npz", "load.json"])
def test_a_trace_and_a_load_file_give_the_same_report(name):
    assert_holds(reported(STORED / name), EXPECTED["reports"][name])


def test_a_bias_keeps_its_values():
    bias = bias_from(read_bias_file(STORED / "bias.json"), open_routing(STORED / "trace.npz").model)
    np.testing.assert_allclose(bias, json.loads((STORED / "bias.json").read_text())["bias"], rtol=1e-6)


def test_a_snapshot_still_shows_its_collapse():
    (snapshot,) = (STORED / "state" / "snapshots").iterdir()
    assert reported(snapshot)["conditions"][0]["condition"] == "router_collapse"


def test_a_ranks_steps_add_up_to_its_totals(stored):
    (update,) = Reader(stored).poll().updates
    assert sum(batch.steps.counts.sum(axis=0) for batch in update.batches).tolist() == EXPECTED["counts"]


@pytest.mark.parametrize("lost", [[], ["agent/ledger"], ["ranks/*"]])
def test_an_agent_goes_on_from_the_exchange_and_state_folders(stored, lost):
    (update,) = Reader(stored).poll().updates
    for path in (path for pattern in lost for path in stored.root.glob(pattern)):
        path.unlink()
    restarted = RankWriter(stored, update.state.identity)
    restarted.reports.steering = replace(update.state.reports.steering, digest="", actions=())
    restarted.publish()
    with running_agent(stored) as agent:
        assert {labels["layer"]: value for labels, value in agent.series("moe_tokens_total")} == EXPECTED["tokens"]
        assert agent.counts().tolist() == EXPECTED["counts"]
        assert agent.get("/api/v1/baseline").json()["state"] == "pinned"
        assert_holds(agent.get("/api/v1/baseline/load").json(), EXPECTED["baseline"])
        (control,) = agent.get("/api/v1/control").json()["engines"]
        assert control["frozen"]
        assert_holds(control["journal"], EXPECTED["journal"])
        assert control["pending"].startswith("tau 2 in layers 0-1 and a bias within 0.2 in all layers")
        schedule, _ = read_schedule(next(stored.agent.glob("*.orders")))
        assert schedule.stages[0][0].digest == update.state.reports.steering.digest
