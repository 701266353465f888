"""A real model under the hook is healthy only while it is watched, whatever the rate of its traffic."""

import logging
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
import torch

from moescope.collectors.conditions import ConditionsCollector
from moescope.exchange.reports import Progress
from moescope.exchange.writer import RankWriter
from moescope.health.rules import ranks
from moescope.monitor.monitor import Monitor
from moescope.monitor.status import agent_status, engine_status
from moescope.settings.agent import Settings
from tests.support.agent import eventually, identity, process, random_steps
from tests.support.control import closed_loop, routers


@pytest.fixture
def loop(folder):
    with closed_loop(folder) as loop:
        yield loop


def status(loop):
    loop.tick()
    return engine_status(loop.engine)


def exported(loop):
    samples = ConditionsCollector(loop.monitor).collect()
    return {sample.labels[2]: sample.value for sample in samples if sample.metric.name == "moe_condition"}


def test_an_engine_is_idle_then_learning_then_healthy_and_at_last_gone(loop):
    assert status(loop) == "idle"
    loop.step(2)
    assert status(loop) == "learning"
    loop.step(12)
    assert status(loop) == agent_status(loop.monitor.engines) == "healthy"
    loop.handle.detach()
    loop.monitor.tick(time.monotonic())
    assert engine_status(loop.engine) == "gone"


def test_a_paused_hook_is_not_healthy_and_exports_no_condition_as_absent(loop):
    loop.step(14)
    assert exported(loop)["router_collapse"] == 0
    loop.do(paused=True)
    assert (status(loop), exported(loop)) == ("paused", {})
    loop.do(reset=True)
    assert status(loop) == "healthy"


def test_a_forward_pass_that_hangs_in_a_layer_is_a_stall(loop, monkeypatch):
    monkeypatch.setattr(ranks, "STALL_SECONDS", 0.2)
    loop.step(14)
    go_on = threading.Event()
    with routers(loop.model)[1].register_forward_pre_hook(lambda *_: go_on.wait() and None):
        (hanging := threading.Thread(target=loop.model, args=[torch.randint(3, 128, (4, 64))])).start()
        try:
            loop.configure(conditions={"retest_seconds": 0.01})
            eventually(lambda: status(loop) == "stalled")
            assert status(loop) == "stalled" and not loop.engine.health.retesting
            assert exported(loop)["engine_stalled"] == 1
        finally:
            go_on.set()
            hanging.join()
    assert status(loop) == "healthy"


@torch.no_grad()
@pytest.mark.parametrize("embedded", [True, False], ids=["its own embedding", "other vectors"])
def test_one_repeated_embedding_is_no_collapse(loop, embedded):
    loop.step(14)
    for _ in range(12):
        ids = torch.full((1, 256), 7)
        loop.model(inputs_embeds=loop.model.get_input_embeddings()(ids) if embedded else torch.ones(1, 256, 32))
        assert status(loop) == "healthy"


@torch.no_grad()
@pytest.mark.parametrize("steps_between_reads", [2, 8, 32])
def test_weights_that_become_zero_are_critical_at_any_rate(loop, steps_between_reads):
    loop.step(14)
    for weight in loop.model.parameters():
        weight.zero_()
    for _ in range(steps_between_reads):
        loop.model(torch.zeros((4, 64), dtype=torch.long))
    assert (status(loop), loop.conditions) == ("critical", {"router_collapse"})


@torch.no_grad()
def test_a_short_collapse_in_the_middle_of_one_read_is_seen(loop, caplog):
    weight, original = routers(loop.model)[1].weight, routers(loop.model)[1].weight.clone()
    for step in range(33):
        weight.copy_(original * (step != 16))
        loop.model(torch.randint(3, 128, (4, 64)))
    assert status(loop) == "healthy"
    assert "critical router_collapse. Layer 1" in caplog.text


def test_a_condition_that_steering_caused_names_it_and_is_dated(loop):
    loop.step(14)
    began = time.time()
    loop.do(tau=0.2, force=True)
    loop.until(lambda: "entropy_shift" in loop.conditions)
    (condition,) = loop.engine.health.describe().verdicts
    assert condition.advice.startswith("It began while the router was steered with tau")
    assert began <= condition.since <= time.time()


def test_a_killed_engine_leaves_a_warning_in_the_log(folder, caplog):
    program = (
        "import sys, time, moescope; from tests.support.models import tiny_model;"
        "handle = moescope.attach(tiny_model(), sys.argv[1]); handle.flush(); print(flush=True); time.sleep(600)"
    )
    folder.create_for_agent()
    settings = Settings(dir=folder.root)
    monitor = Monitor(folder, lambda: settings)
    with process([sys.executable, "-c", program, folder.root], stdout=subprocess.PIPE) as engine:
        engine.stdout.readline()
        monitor.tick(time.monotonic())
        engine.kill(), engine.wait()
    with caplog.at_level(logging.WARNING):
        monitor.tick(time.monotonic())
    assert "is gone without a last heartbeat" in caplog.text
    assert agent_status(monitor.engines) == "gone"


def test_the_agent_is_as_bad_as_its_worst_engine_but_forgets_those_that_were_stopped_or_replaced(folder):
    folder.create_for_agent()
    settings = Settings(dir=folder.root)
    monitor = Monitor(folder, lambda: settings)

    def start(name, **who):
        writer = RankWriter(folder, identity(name=name, **who))
        writer.reports.progress = Progress()
        writer.add(random_steps(writer.identity.model))
        writer.publish()
        return writer

    def now():
        monitor.tick(time.monotonic())
        return agent_status(monitor.engines)

    assert now() == "no_engine"
    running, stopped, killed = start("running"), start("stopped"), start("killed")
    stopped.reports.progress = replace(stopped.reports.progress, closed=True)
    stopped.publish(), stopped.close()
    assert now() == "learning"
    killed.close()
    assert now() == "gone"
    half = start("successor", ranks=2)
    assert now() == "partly_seen"
    running.reports.error = "out of memory"
    running.publish()
    assert now() == "unseen"
    half.close()
