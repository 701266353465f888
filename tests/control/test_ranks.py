"""Engines of several ranks, made of the hook's real parts around a plain top-k."""

import time
from types import SimpleNamespace

import pytest
import torch

from moescope.errors import MoescopeError
from moescope.exchange.tuning import ScheduleReader
from moescope.hook.recording.counting import Counts
from moescope.hook.recording.recorder import Recorder
from moescope.hook.steering.router import Steering
from moescope.hook.steering.tuner import Tuner
from moescope.routing.steps import PREFILL
from tests.support.agent import identity
from tests.support.control import Loop

CPU = torch.device("cpu")


def select(row, logits):
    return logits.softmax(-1).topk(2)


class Ranks(Loop):
    def __init__(self, folder, stages, armed=True, first=0, ranks=None, **flags):
        super().__init__(folder, None, flags)
        self.capacity, self.number, self.deaf = 1.0, 0, set()
        self.recorders, self.tuners = [], []
        for rank, layers in enumerate(stages, first):
            recorder = Recorder(identity(layers, rank=rank, ranks=ranks or len(stages)), CPU, folder, drops=True)
            steering = Steering(recorder.identity.model, CPU, select) if armed else None
            self.recorders.append(recorder)
            self.tuners.append(Tuner(recorder, steering, select=select, setters={"capacity_factor": self.set_capacity}))
        self.set_capacity(None)
        self.reader = ScheduleReader(folder, self.tuners[0].address)
        self.handle = SimpleNamespace(flush=lambda: [recorder.flush() for recorder in self.recorders])
        self.tick()

    def set_capacity(self, factor):
        self.capacity = factor or 1.0
        self.recorders[0].reports.capacity_factor = self.capacity

    def step(self, times=1):
        for _ in range(times):
            self.number += 1
            update = self.reader.poll()
            for rank, (recorder, tuner) in enumerate(zip(self.recorders, self.tuners, strict=True)):
                if update and rank not in self.deaf:
                    tuner.apply(update, self.number)
                logits = torch.randn(len(recorder.identity.model.layers), 512, 8, generator=self.random)
                logits[..., 0] += 2
                ids = select(0, logits)[1]
                loads = torch.nn.functional.one_hot(ids, 8).sum((1, 2))
                dropped = (loads - int(self.capacity * 128)).clamp_min(0).sum(1)
                if step := recorder.begin(512):
                    recorder.end(step, PREFILL, Counts(loads, dropped), logits[:, step.sample.rows])
            self.tick()


@pytest.fixture
def ranks(folder):
    made = []
    yield lambda *stages, **options: made.append(Ranks(folder, stages, **options)) or made[-1]
    for recorder in made[0].recorders:
        recorder.close()


def test_success_needs_every_rank(ranks):
    loop = ranks((0, 1), (2, 3))
    loop.deaf = {1}
    job = loop.ask(tau=2)
    loop.until(lambda: loop.tuners[0].tuning.actions)
    loop.step(2)
    assert (job.state, [change.text for change in loop.status.in_force]) == (
        "pending",
        ["tau 2 in all layers, on 1 of 2 ranks"],
    )
    loop.deaf = set()
    assert "Acknowledged by 2 of 2 ranks from step" in loop.do(tau=2).lines[0]


def test_a_dry_run_joins_the_stages_and_needs_no_arming(ranks):
    loop = ranks((0, 1), (2, 3), armed=False)
    with pytest.raises(MoescopeError, match="MOESCOPE_STEERING=1"):
        loop.ask(tau=2)
    figures = loop.do(tau=2, layers=[3], dry_run=True).figures
    assert figures["predicted"]["entropy"] > figures["now"]["entropy"] + 0.2
    assert figures["predicted"]["elbi"] == figures["now"]["elbi"]


def test_an_agent_away_from_rank_0_says_where_to_ask(ranks):
    loop = ranks((0, 1), first=1, ranks=2)
    with pytest.raises(MoescopeError, match="rank 0"):
        loop.ask(tau=2)


def test_orders_that_the_engine_distrusts_fail_with_its_reason(ranks, folder):
    loop = ranks((0, 1))
    folder.agent.chmod(0o777)
    assert "other users can write" in loop.do(tau=2).error
    assert not loop.tuners[0].tuning.actions


def test_capacity_rises_in_steps_until_few_routes_drop(ranks):
    loop = ranks((0, 1), auto="capacity")
    loop.until(lambda: len(loop.journal("verified")) == 3)
    loop.until(lambda: "overflow" not in loop.conditions)
    assert [text.split(",")[0].split()[-1] for text in loop.journal("applied")] == ["3.375", "2.25", "1.5"]


def test_the_pause_between_actions_is_kept(ranks):
    loop = ranks((0, 1), auto="capacity", controller={"pause_seconds": 3600})
    loop.until(lambda: loop.journal("verified"))
    time.sleep(0.2)
    loop.step(12)
    assert (loop.capacity, "overflow" in loop.conditions) == (1.5, True)


@pytest.mark.parametrize("asked", [{"tau": 2, "dry_run": True}, {"tau": "auto"}], ids=["dry run", "refused"])
@pytest.mark.parametrize("auto", ["capacity", "bias"])
def test_a_request_that_changes_nothing_lets_a_verification_finish(ranks, asked, auto):
    loop = ranks((0, 1), auto=auto, profile="fixed", controller={"verify_tokens": 4096, "sample_tokens": 2048})
    loop.until(lambda: loop.journal("applied"))
    assert not loop.journal("verified")
    loop.engine.health.reset()  # Without a baseline, `--tau auto` is refused.
    assert loop.do(**asked).state == ("done" if "dry_run" in asked else "failed")
    loop.until(lambda: loop.journal("verified") or loop.journal("rolled_back"))
    assert not any("interrupted" in text for text in loop.journal("rolled_back"))


def test_a_dry_run_leaves_a_pending_change_alone(ranks):
    loop = ranks((0, 1))
    change, dry = loop.ask(tau=2), loop.ask(tau=3, dry_run=True)
    loop.until(lambda: not (change.running or dry.running))
    assert (change.state, dry.state, loop.tuners[0].tuning.tau.tolist()) == ("done", "done", [2, 2])


def test_a_persons_change_interrupts_a_verification(ranks):
    loop = ranks((0, 1), auto="capacity", controller={"verify_tokens": 4096})
    loop.until(lambda: loop.journal("applied"))
    loop.do(tau=2)
    assert "interrupted" in loop.journal("rolled_back")[0]


def test_a_dry_run_is_refused_where_the_hook_has_no_logits(folder):
    loop = Ranks(folder, [(0, 1)])
    loop.recorders[0].without("logits", "its batches have changed")
    loop.tick()
    job = loop.do(tau=2, dry_run=True)
    assert job.state == "failed" and "its batches have changed" in job.error
