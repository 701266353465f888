"""A real agent, and a stand-in for the server. Real servers are in tests/hook/engines."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from moescope.exchange.reports import Api, Checkable
from moescope.exchange.writer import RankWriter
from tests.support.agent import eventually, free_port, identity, random_steps, running_agent
from tests.support.checks import checked, held, latest, rounds
from tests.support.commands import moescope, refusal
from tests.support.stand_in_vllm import DAMAGED_LOSS, LOSS, PATIENT, await_verdict, stand_in_vllm


@contextlib.contextmanager
def engine(folder, damaged_row=None, key=None, **fields):
    writer = RankWriter(folder, identity(range(8), **fields))
    with stand_in_vllm(folder, writer, key, damaged_row=damaged_row) as stand_in:
        yield stand_in
    writer.close()


def gateway(agent):
    answer = agent.get("/api/v1/gateway")
    return answer.status_code, answer.json()["status"]


def serve(agent, writer, steps):
    before = agent.value("moe_tokens_total", layer="0") or 0
    writer.add(steps)
    writer.publish()
    eventually(lambda: agent.value("moe_tokens_total", layer="0") == before + steps.tokens[:, 0].sum())


def test_the_reference_outlasts_the_agent_and_the_weights_and_reset_accepts_a_change(folder):
    with running_agent(folder, env=PATIENT) as agent, engine(folder):
        latest(agent)
    with engine(folder, damaged_row=3, digest="other"), running_agent(folder, env=PATIENT) as agent:
        assert (latest(agent)["worst"]["layer"], gateway(agent)) == (3, (503, "critical"))
        assert moescope("baseline", "reset", "--dir", folder.root).status == 0
        await_verdict(agent, "same", ask=False)
        assert (held(agent), gateway(agent)) == (set(), (200, "ok"))


def test_nothing_is_learned_from_a_broken_model_and_no_traffic_is_let_in_to_test_it(folder):
    settings = PATIENT | {"MOESCOPE_CONDITIONS__RETEST_SECONDS": "0.5"}
    with running_agent(folder, env=settings) as agent, engine(folder) as server:
        latest(agent)
        server.damaged_row = 3
        await_verdict(agent, "broken")
        for seed in range(3):
            serve(agent, server.writer, random_steps(server.writer.identity.model, 8, 512, seed))
        eventually(lambda: rounds(agent)["broken"] > 2)
        assert (agent.value("moe_baseline_tokens"), gateway(agent)) == (0, (503, "critical"))
        server.damaged_row = None
        eventually(lambda: gateway(agent) == (200, "ok"))


def test_after_a_collapse_a_check_decides_when_traffic_comes_back(folder):
    settings = PATIENT | {"MOESCOPE_CONDITIONS__RETEST_SECONDS": "0.5"}
    with running_agent(folder, env=settings) as agent, engine(folder) as server:
        latest(agent)
        server.damaged_row = 3
        steps = random_steps(server.writer.identity.model, 8, 512)
        collapsed = np.zeros_like(steps.counts)
        collapsed[:, :, :2] = 512
        for _ in range(2):
            serve(agent, server.writer, replace(steps, counts=collapsed))
        eventually(lambda: held(agent) >= {"router_collapse", "model_broken"} and rounds(agent)["broken"] > 1)
        assert gateway(agent) == (503, "critical")
        server.damaged_row = None
        eventually(lambda: gateway(agent) == (200, "retesting"))


def test_a_bad_verdict_ends_with_its_engine_if_the_next_cannot_be_checked(folder):
    with running_agent(folder, env=PATIENT) as agent:
        with engine(folder) as server:
            latest(agent)
            server.damaged_row = 3
            await_verdict(agent, "broken")
        with engine(folder, key="secret"):
            eventually(lambda: "API key" in agent.get("/api/v1/check").json()["problem"])
            assert (held(agent), gateway(agent)) == (set(), (200, "unknown"))
            assert "wants an API key" in refusal("check", "--dir", folder.root)


@pytest.mark.parametrize("variable", ["MOESCOPE_CHECK__API_KEY", "VLLM_API_KEY"])
def test_the_key_comes_from_a_variable_and_is_never_shown(folder, variable):
    with running_agent(folder, env=PATIENT | {variable: "s3cret"}) as agent, engine(folder, key="s3cret"):
        assert latest(agent)["problem"] == ""
        assert not any("s3cret" in agent.get(path).text for path in ("/metrics", "/api/v1/status", "/api/v1/check"))


def test_nothing_is_sent_to_an_address_of_another_machine(folder):
    with engine(folder) as server:
        reports = server.writer.reports
        reports.checkable = replace(reports.checkable, api=Api("192.0.2.1", 80))  # Reserved for documentation.
        server.writer.publish()
        with running_agent(folder, env=PATIENT):
            assert "no address of this machine" in refusal("check", "--dir", folder.root)


def test_with_checks_off_only_the_command_runs_one_and_saves_it(folder, tmp_path):
    with engine(folder) as server, running_agent(folder, env=PATIENT | {"MOESCOPE_CHECK__ENABLED": "false"}) as agent:
        assert checked("--dir", folder.root, "-o", tmp_path / "good")[1]["verdict"] == "unknown"
        assert rounds(agent) == {"unknown": 1}
        assert agent.http.post("/api/v1/check").status_code == 401
        server.damaged_row = 5
        status, report = checked("--dir", folder.root, "--against", tmp_path / "good")
        assert (status, report["verdict"], report["layer"]) == (1, "broken", 5)
    pinned = PATIENT | {"MOESCOPE_CHECK__REFERENCE": str(tmp_path / "good"), "MOESCOPE_STATE_DIR": str(tmp_path)}
    with engine(folder, damaged_row=2), running_agent(folder, env=pinned) as agent:
        assert latest(agent)["worst"]["layer"] == 2


@pytest.mark.parametrize("damaged", [0, 1])
def test_each_replica_is_checked_by_itself_and_the_holder_is_named(folder, damaged):
    writers = [RankWriter(folder, identity(range(8), rank=rank, ranks=2, gpus=(f"GPU-{rank}",))) for rank in (0, 1)]
    with (
        stand_in_vllm(folder, writers[1 - damaged], replica=1 - damaged),
        stand_in_vllm(folder, writers[damaged], replica=damaged, damaged_row=4),
        running_agent(folder, env=PATIENT) as agent,
    ):
        reports = latest(agent)["replicas"]
        good, bad = reports[1 - damaged], reports[damaged]
        assert (good["verdict"], bad["verdict"]) == ("unknown", "broken")
        assert (bad["ranks"], bad["gpus"]) == ([damaged], [f"GPU-{damaged}"])
        assert bad["summary"].startswith(f"Replica {damaged}: ")
        assert bad["summary"].endswith(f"Held by rank {damaged}, on GPU-{damaged}.")

        def kept():
            return [agent.get("/api/v1/check/file", replica=number).is_success for number in (damaged, 1 - damaged)]

        assert kept() == [True, False]
        checked("--dir", folder.root)
        assert kept() == [True, True]


def test_every_replica_is_compared_with_a_file_and_the_holder_is_named(folder, tmp_path):
    writers = [RankWriter(folder, identity(range(8), rank=rank, ranks=2, gpus=(f"GPU-{rank}",))) for rank in (0, 1)]
    with (
        stand_in_vllm(folder, writers[0]) as first,
        stand_in_vllm(folder, writers[1], replica=1) as second,
        running_agent(folder, env=PATIENT) as agent,
    ):
        latest(agent)
        assert checked("--dir", folder.root, "-o", tmp_path / "good")[0] == 0
        first.damaged_row = second.damaged_row = 4
        await_verdict(agent, "broken")
        assert moescope("baseline", "reset", "--dir", folder.root).status == 0
        await_verdict(agent, "same", ask=False)
        first.damaged_row = None  # Now it is the one that differs from the agent's own reference.
        status, report = checked("--dir", folder.root, "--against", tmp_path / "good")
        assert (status, report["replica"], report["layer"], report["loss"]) == (1, 1, 4, DAMAGED_LOSS)
        assert (report["ranks"], report["gpus"]) == ([1], ["GPU-1"])


def test_replicas_in_other_pods_are_judged_by_their_loss_and_never_become_the_reference(folder):
    writer = RankWriter(folder, identity(range(8), ranks=3))
    with stand_in_vllm(folder, writer, route=0, routes=3) as server:
        server.elsewhere = {1: LOSS - 0.1, 2: LOSS}
        with running_agent(folder, env=PATIENT) as agent:
            assert [each["verdict"] for each in latest(agent)["replicas"]] == ["unknown", "changed", "same"]
            server.elsewhere[2] = DAMAGED_LOSS
            status, report = checked("--dir", folder.root)
            assert (status, report["replica"], report["layer"], gateway(agent)) == (1, 2, None, (503, "critical"))
            assert "in another pod" in report["summary"]
            server.elsewhere[2], server.damaged_row = LOSS, 3
            assert checked("--dir", folder.root)[1]["layer"] == 3


def test_a_pod_without_the_server_says_who_checks_it(folder):
    writer = RankWriter(folder, identity(range(8), rank=1, ranks=2))
    writer.reports.checkable = Checkable(None, "bfloat16", replica=1, route=1, routes=2)
    writer.publish()
    with running_agent(folder, env=PATIENT) as agent:
        eventually(lambda: "The agent beside that server checks" in agent.get("/api/v1/check").json()["problem"])
        assert "The agent beside that server checks" in " ".join(moescope("doctor", "--dir", folder.root).out.split())
        assert rounds(agent) == {}


@pytest.mark.parametrize("how", ["fails", "is not there"])
def test_a_server_that_never_becomes_healthy_counts_as_failed_checks_but_not_at_once(folder, how):
    with engine(folder) as server:
        reports, api = server.writer.reports, server.writer.reports.checkable.api
        if how == "fails":
            server.health = 503
        else:
            reports.checkable = replace(reports.checkable, api=replace(api, port=free_port()))
            server.writer.publish()
        with running_agent(folder, env=PATIENT) as agent:
            eventually(lambda: agent.get("/api/v1/check").json()["problem"])
            assert (rounds(agent), agent.value("moe_check_available")) == ({}, 0)
        with running_agent(folder, env=PATIENT | {"MOESCOPE_CHECK__TIMEOUT_SECONDS": "1"}) as agent:
            eventually(lambda: "failed" in rounds(agent))
            assert "HTTP server" in agent.get("/api/v1/check").json()["remedy"]
            server.health, reports.checkable = 200, replace(reports.checkable, api=api)
            server.writer.publish()
            eventually(lambda: agent.value("moe_check_available") == 1)
