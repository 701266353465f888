"""Conditions as a user meets them: a real agent, `replay`, the gateway route, `baseline` and `report`."""

import json
from dataclasses import replace

import numpy as np
import pytest

from moescope.formats import write_load
from tests.support.agent import eventually, running_agent
from tests.support.commands import moescope, refusal, reported
from tests.support.traffic import Router, collapsed, silenced, write_stream

ROUTER = Router(4, 32, 4)
PROSE = ROUTER.traffic(4096)
DEAD = silenced(ROUTER.traffic(3072), 1, range(8), np.random.default_rng(0))
GATEWAY = "/api/v1/gateway"


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "agent.yaml").write_text("{}")
    return path


@pytest.fixture
def agent(folder, config):
    with running_agent(folder, "--config", config) as running:
        yield running


@pytest.fixture
def replay(agent, folder, tmp_path):
    """Publishes a stream, or a file, and returns the conditions that hold after it."""

    def publish(source):
        path = write_stream(tmp_path / "trace.npz", source) if hasattr(source, "ids") else source
        before = agent.value("moe_tokens_total", layer="0") or 0
        said = moescope("replay", path, "--dir", folder.root, "--step-tokens", 32, "--model", "m").out
        total = before + int(said.split()[1].replace(",", ""))
        eventually(lambda: agent.value("moe_tokens_total", layer="0") == total)
        return {(labels["condition"], labels["severity"]) for labels, value in agent.series("moe_condition") if value}

    return publish


def test_the_gateway_route_is_503_while_a_collapse_holds(agent, replay, config, folder):
    def exits(*arguments):
        return moescope("status", "--dir", folder.root, *arguments).status

    assert (exits("--fail-on", "warning"), exits("--fail-on", "critical")) == (1, 0)
    assert agent.get(GATEWAY).json() == {"status": "unknown", "conditions": []}
    assert (replay(PROSE[:100]), agent.series("moe_condition")) == (set(), [])
    assert replay(PROSE) == set()
    assert (len(agent.series("moe_condition")), agent.get(GATEWAY).json()["status"]) == (14, "ok")
    assert (agent.value("moe_agent_status", status="healthy"), exits("--fail-on", "warning")) == (1, 0)

    assert replay(collapsed(PROSE, 2)) - {("drift", "info")} == {("router_collapse", "critical")}
    answer = agent.get(GATEWAY)
    assert (answer.status_code, answer.json()["conditions"][0]["layers"]) == (503, [2])
    assert (exits(), exits("--fail-on", "critical"), exits("--json", "--fail-on", "warning")) == (0, 1, 1)
    assert agent.http.head(GATEWAY).status_code == 503
    assert agent.get("/healthz").status_code == agent.get(GATEWAY, model="other").status_code == 200
    (engine,) = agent.get("/api/v1/status").json()["engines"]
    (found,) = reported(engine["health"]["snapshot"])["conditions"]
    assert (found["condition"], found["layers"]) == ("router_collapse", [2])

    config.write_text("conditions: {retest_seconds: 0.1}")
    eventually(lambda: agent.get(GATEWAY).status_code == 200)
    assert agent.get(GATEWAY).json()["status"] == "retesting"
    limits = {labels["name"]: value for labels, value in agent.series("moe_threshold")}
    assert (limits["retest_seconds"], limits["nvlink_utilization"], "gpu_memory" in limits) == (0.1, 0.85, False)
    assert replay(PROSE) == set()
    assert agent.get(GATEWAY).json() == {"status": "ok", "conditions": []}


def test_a_baseline_is_exported_reset_and_pinned(agent, replay, folder, tmp_path):
    here, good = ("--dir", folder.root), tmp_path / "good.json"
    assert "no engine has published" in refusal("baseline", *here)
    replay(PROSE[:100])
    assert "needs 1,024" in refusal("baseline", "export", good, *here)
    replay(PROSE)
    assert moescope("baseline", *here, "export", good).status == 0
    assert agent.http.delete("/api/v1/baseline").status_code == 401
    assert moescope("baseline", "reset", *here).out == "The baseline is learning: 0 tokens.\n"
    assert agent.value("moe_baseline_ready") == 0

    assert moescope("baseline", "pin", good, *here).out == "The baseline is pinned: 2,112 tokens.\n"
    assert ("dead_experts", "warning") in replay(DEAD)
    assert (agent.value("moe_dead_experts"), agent.value("moe_baseline_pinned")) == (8, 1)
    assert agent.value("moe_drift", layer="1") > 10 * agent.value("moe_drift", layer="0")
    assert agent.get(GATEWAY).status_code == 200
    found = reported(write_stream(tmp_path / "dead.npz", DEAD), "--baseline", good)["conditions"]
    assert found[0]["condition"] == "dead_experts"

    (bare := tmp_path / "bare.json").write_text(json.dumps({"logical_count": PROSE.tally().counts.tolist()}))
    assert moescope("baseline", "pin", bare, *here).out == "The baseline is pinned: 4,096 tokens.\n"
    other = write_stream(tmp_path / "other.npz", Router(3, 32, 4).traffic(2048))
    assert "has 3 layers" in refusal("baseline", "pin", other, *here)


def test_another_checkpoints_baseline_needs_force(replay, folder, tmp_path):
    for name in ("old", "new"):
        write_load(tmp_path / f"{name}.json", replace(PROSE.model, digests=(name,) * 4), PROSE.tally())
    replay(tmp_path / "new.json")
    pin = ("baseline", "pin", tmp_path / "old.json", "--dir", folder.root)
    assert "--force" in refusal(*pin)
    assert "comes from another checkpoint" in moescope(*pin, "--force").out
