import time

import httpx
import pytest

from moescope.exchange.writer import RankWriter
from moescope.server import agent as agents
from moescope.server.serving import serving
from moescope.settings.live import LiveSettings
from tests.support.agent import identity, random_steps


@pytest.mark.parametrize("path", ["/metrics", "/metrics/experts", "/api/v1/status"])
def test_a_request_makes_up_for_the_tick_that_was_left_out(folder, monkeypatch, path):
    monkeypatch.setattr(agents, "TICK_SECONDS", 3600)
    writers = [RankWriter(folder, identity(rank=rank, ranks=2)) for rank in range(2)]

    def publish():
        for writer in writers:
            writer.add(random_steps(writer.identity.model))
            writer.publish()

    publish()
    with serving(LiveSettings({"dir": folder.root, "listen": "127.0.0.1:0"})) as agent:
        httpx.get(agent.url + path, trust_env=False)
        publish()
        httpx.get(agent.url + path, trust_env=False)
        assert agent.monitor.find().totals().tokens.tolist() == [128, 128]
        agent.ticked = time.monotonic() - 3601
        httpx.get(agent.url + path, trust_env=False)
        assert agent.monitor.find().totals().tokens.tolist() == [256, 256]
