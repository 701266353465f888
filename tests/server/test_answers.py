"""The API's typed answers and requests, from a real agent."""

import json

import msgspec
import pytest

from moescope.api.control import ControlStatus
from moescope.api.health import BaselineStatus, Gateway
from moescope.api.status import Heatmap, PlacementStatus, RecentTrends, Status
from moescope.exchange.writer import RankWriter
from moescope.monitor.monitor import MAX_ENGINES
from tests.support.agent import eventually, identity, random_steps, running_agent
from tests.support.commands import moescope

ANSWERS = {
    "status": Status,
    "heatmap": Heatmap,
    "history": RecentTrends,
    "placement": PlacementStatus,
    "baseline": BaselineStatus,
    "gateway": Gateway,
    "control": ControlStatus,
}


def publish(folder, name):
    writer = RankWriter(folder, identity(name=name))
    writer.add(random_steps(identity().model))
    writer.publish()
    return writer


@pytest.fixture
def agent(folder):
    writers = [publish(folder, name) for name in "ab"]
    with running_agent(folder) as running:
        yield running
    for writer in writers:
        writer.close()


def test_each_answer_is_exactly_its_documented_type(agent):
    paths = agent.get("/api/v1/openapi.json").json()["paths"]
    for route, kind in ANSWERS.items():
        content = paths[f"/api/v1/{route}"]["get"]["responses"]["200"]["content"]
        assert content["application/json"]["schema"]["$ref"].endswith(f"/{kind.__name__}")
        answer = agent.get(f"/api/v1/{route}", model="a").json()
        assert json.loads(msgspec.json.encode(msgspec.convert(answer, kind))) == answer


def test_a_status_of_the_first_release_is_read(agent):
    answer = agent.get("/api/v1/status", model="a").json()
    (engine,) = answer["engines"]
    del answer["notes"], engine["ranks"][0]["steering"], engine["control"]["model"], engine["control"]["engine"]
    engine["control"]["journal"] = [{"time": 1, "action": "tau", "source": "manual", "outcome": "applied", "text": "x"}]
    assert msgspec.convert(answer, Status).engines[0].control.journal[0].action == "tau"


def test_status_shows_only_the_engines_that_were_asked_for(agent):
    for options, models in (("", "ab"), ("--model b", "b"), ("--engine vllm", "ab"), ("--model a --engine x", "")):
        answer = json.loads(moescope("status", "--json", "--url", agent.url, *options.split()).out)
        assert sorted(engine["model"] for engine in answer["engines"]) == list(models)


def test_a_request_with_an_unknown_key_or_a_wrong_type_is_refused(agent):
    def status(body):
        return agent.write("POST", "/api/v1/control/actions", body, model="a").status_code

    wrong = [{"tau": True}, {"tau": "2"}, {"force": "no"}, {"cache_size": 1.5}, {"layers": ["1"]}, {"temperature": 2}]
    assert [status({"tau": 2} | body) for body in wrong] == [422] * len(wrong)
    assert (status([]), status({"tau": 11, "layers": [1]})) == (422, 400)


def test_dropped_totals_are_noted_by_status_and_doctor(folder):
    with running_agent(folder) as agent:
        for number in range(MAX_ENGINES):
            publish(folder, f"model-{number}").close()
        eventually(lambda: len(agent.get("/api/v1/status").json()["engines"]) == MAX_ENGINES)
        publish(folder, "one-more").close()
        (note,) = eventually(lambda: agent.get("/api/v1/status").json()["notes"])
        assert note in " ".join(moescope("status", "--url", agent.url).out.split())
        assert f"note   agent     {note}" in moescope("doctor", "--url", agent.url).out
