import contextlib
import json
import random
import socket
import subprocess
import sys
import time

import httpx
import numpy as np
import pytest

from moescope.exchange.writer import RankWriter
from moescope.routing.placement import Placement
from moescope.server.guard import MAX_BODY_BYTES
from tests.support.agent import MOESCOPE, eventually, identity, parse, process, random_steps, running_agent
from tests.support.models import published
from tests.support.prometheus import program

NAME = 'a "model" \\ with\n100% <b>odd</b> text'
LARGE = identity(range(3, 64), 256, 8, NAME, home=0)


@pytest.fixture
def large(folder):
    writer = RankWriter(folder, LARGE)
    writer.placement = Placement.in_order(61, 256, 8)
    steps = random_steps(LARGE.model, 8, 512)
    steps.counts[:, 0, 5] = 0
    writer.add(steps)
    writer.publish()
    with running_agent(folder, env={"MOESCOPE_STALE_SECONDS": "600", "MOESCOPE_WINDOW_SECONDS": "600"}) as agent:
        yield agent, steps


def test_a_large_model_is_served_whole_in_valid_scrapes_of_bounded_size(large):
    agent, steps = large
    counts = steps.counts.sum(axis=0)
    np.testing.assert_array_equal(agent.counts(model=NAME, engine="vllm"), counts)
    assert agent.value("moe_elbi", layer="3") == pytest.approx(1 - counts[0].std() / counts[0].mean())
    assert agent.value("moe_tokens_total", layer="63") == 8 * 512
    assert agent.value("moe_step_duration_seconds_bucket", le="0.025") == 8
    assert agent.value("moe_cross_device_ratio") == pytest.approx(1 - counts[:, :32].sum() / counts.sum())
    assert agent.series("moe_router_entropy_nats") == []
    assert agent.value("moe_rank_resident_memory_bytes") > 0
    assert agent.value("moe_collector_success", collector="routing") == 1
    assert agent.get("/api/v1/heatmap").json()["counts"] == counts.tolist()
    main = parse(agent.get("/metrics").text)
    assert not {name for _, labels, _ in main for name in labels} & {"pod", "namespace", "container", "job", "instance"}
    for path in ("/metrics", "/metrics/experts"):
        scraped = agent.get(path)
        assert scraped.headers["content-type"].startswith("text/plain; version=0.0.4")
        check = subprocess.run([program("promtool"), "check", "metrics"], input=scraped.content, capture_output=True)
        assert check.returncode == 0, check.stderr


def test_expert_series_beyond_the_limit_are_left_out_and_counted(folder):
    writer = RankWriter(folder, identity())
    writer.publish()
    with running_agent(folder, env={"MOESCOPE_EXPERT_SERIES_LIMIT": "15"}) as agent:
        assert parse(agent.get("/metrics/experts").text) == [("moe_expert_series_omitted", {}, 16)]


def test_writes_need_the_token_and_large_requests_are_refused(folder):
    with running_agent(folder, env={"MOESCOPE_TOKEN": "configured"}) as agent:
        paths = agent.get("/api/v1/openapi.json").json()["paths"]
        writes = [
            (method, path) for path, methods in paths.items() for method in methods if method not in ("get", "head")
        ]
        assert writes
        for method, path in writes:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": agent.token}):
                assert agent.http.request(method, path, headers=headers).status_code == 401
        for token in ("configured", agent.token):
            assert (
                agent.http.delete("/api/v1/baseline", headers={"Authorization": f"Bearer {token}"}).status_code == 400
            )
        with socket.create_connection(("127.0.0.1", httpx.URL(agent.url).port)) as connection:
            connection.sendall(b"PUT /api/v1/baseline HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999999\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 413"
        chunks = (b" " * (1 << 20) for _ in range((MAX_BODY_BYTES >> 20) + 1))
        headers = {"Authorization": f"Bearer {agent.token}", "Content-Type": "application/json"}
        assert agent.http.put("/api/v1/baseline", content=chunks, headers=headers).status_code == 413


def test_a_second_agent_and_a_taken_port_get_one_line(folder, tmp_path):
    with running_agent(folder) as agent:
        for root, listen, cause in (
            (folder.root, "127.0.0.1:0", "another agent"),
            (tmp_path, agent.url[7:], "--listen"),
        ):
            second = subprocess.run(
                [*MOESCOPE, "agent", "--dir", root, "--listen", listen], capture_output=True, text=True
            )
            assert (second.returncode, second.stderr.count("\n")) == (2, 1) and cause in second.stderr
        assert (folder.agent / "address").read_text() == agent.url


ENGINE = """
import sys, time
from moescope.exchange.folder import Folder
from moescope.exchange.writer import RankWriter
from tests.support.agent import identity, random_steps
writer, steps = RankWriter(Folder.at(sys.argv[1]), identity()), random_steps(identity().model)
for _ in range(60_000):
    writer.add(steps)
    writer.publish()
    time.sleep(0.002)
"""


def test_killing_either_side_never_makes_a_total_wrong(folder):
    rng, shown = random.Random(0), [0]

    def grows(agent):
        shown.append(agent.value("moe_tokens_total", layer="0") or 0)
        return shown[-1] > shown[-2]

    with contextlib.ExitStack() as stack:
        sides = {
            "engine": lambda: stack.enter_context(process([sys.executable, "-c", ENGINE, folder.root])),
            "agent": lambda: stack.enter_context(running_agent(folder)),
        }
        engine, agent = sides["engine"](), sides["agent"]()
        for victim in ("agent", "engine", "engine", "agent", "engine"):
            eventually(lambda agent=agent: grows(agent))
            time.sleep(rng.random() / 2)
            assert engine.poll() is None and agent.process.poll() is None
            killed = engine if victim == "engine" else agent.process
            killed.kill(), killed.wait()
            engine, agent = (sides["engine"](), agent) if victim == "engine" else (engine, sides["agent"]())
        engine.kill(), engine.wait()
        expected = sum(state.totals.counts for state in published(folder))
        eventually(lambda: np.array_equal(agent.counts(), expected))
        assert shown == sorted(shown)
        assert eventually(lambda: agent.value("moe_hook_up") == 0)


def test_status_shows_the_heatmap_and_keeps_names_as_text(large, folder):
    shown = subprocess.run(
        [*MOESCOPE, "status", "--dir", folder.root], capture_output=True, text=True, check=True
    ).stdout
    assert NAME.replace("\n", "\\n") in shown
    assert "61 layers x 256 experts, top-8; 4,096 tokens" in shown
    assert sum(line.split()[0].isdigit() and "▒" in line for line in shown.splitlines() if line.strip()) == 61
    answer = subprocess.run([*MOESCOPE, "status", "--url", large[0].url, "--json"], capture_output=True, check=True)
    assert json.loads(answer.stdout)["engines"][0]["model"] == NAME
