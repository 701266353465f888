"""Audits, the token table and liveness in real vLLM and SGLang servers of two tensor-parallel ranks."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import pytest

from moescope.exchange.folder import Folder
from moescope.health.rules.ranks import engine_stalled, slow_rank
from tests.support import sglang, vllm
from tests.support.agent import eventually
from tests.support.models import published

pytestmark = [pytest.mark.rig, pytest.mark.timeout(1800)]

SEEDS = count()
VOCABULARY = 64


@dataclass
class Live:
    server: vllm.Server | sglang.Server
    folder: Folder
    faults: Path

    def states(self):
        states = sorted(published(self.folder), key=lambda state: state.identity.rank)
        assert not any(state.reports.error or state.reports.unavailable for state in states)
        return states

    def settled(self):
        """The states, once each rank has had two heartbeats, of which the first may have begun too early."""
        for _ in range(2):
            last = max(state.beat for state in self.states())
            eventually(lambda last=last: min(state.beat for state in self.states()) > last)
        return self.states()

    def serve(self, rounds=1):
        """What concurrent prompts add to the totals. Some are longer than a chunk, and two share a prefix."""
        before = self.settled()[0].totals
        for _ in range(rounds):
            prompts = vllm.prompts([150, 5, 200, 1, 90], next(SEEDS), VOCABULARY)
            self.server.complete_all(prompts, 4)
            self.server.complete(prompts[2][:170] + prompts[0], 2)
        return self.settled()[0].totals - before

    @contextlib.contextmanager
    def fault(self, name):
        (self.faults / name).touch()
        try:
            yield
        finally:
            (self.faults / name).unlink()


@pytest.fixture(scope="module", params=["vllm", pytest.param("sglang", marks=pytest.mark.slow)])
def live(request, tmp_path_factory):
    home = tmp_path_factory.mktemp(request.param)
    folder, model = Folder(home / "exchange"), home / "model"
    known = {"folder": folder, "ENGINE_FAULTS": home}
    if request.param == "vllm":  # Its router chooses one group of two.
        vllm.tiny_checkpoint(model, "glm4_moe", moe_intermediate_size=64, tie_word_embeddings=False)
        with vllm.serving(home, model, *vllm.EAGER, "-tp", 2, **known) as server:
            yield Live(server, folder, home)
    else:
        sglang.tiny_checkpoint(model)
        known["SGLANG_PLUGINS"] = "moescope,faults,experts"  # Its own CPU kernel raises for an expert taken twice.
        with sglang.launched(home, model, "--tp-size", 2, **known) as wait:
            yield Live(wait(), folder, home)


def test_healthy_traffic_is_audited_and_breaks_no_rule(live):
    totals = live.serve(rounds=3)
    assert totals.audited.min() > 16 and totals.positions_audited[0] > 1500
    assert not totals.invalid.any() and not totals.positions_invalid.any()
    assert totals.inputs.tolist() == totals.tokens.tolist()


def test_tokens_that_leave_their_usual_experts_show_in_the_table_alone(live):
    healthy = live.serve(rounds=3)
    with live.fault("shift"):
        shifted = live.serve(rounds=2)
    assert healthy.kept[0] / healthy.compared[0] > 0.85 and shifted.kept[0] / shifted.compared[0] < 0.7
    assert not shifted.invalid.any()


def test_an_expert_taken_twice_is_found(live):
    with live.fault("repeat"):
        totals = live.serve()
    assert totals.audited.all() and totals.invalid.tolist() == totals.audited.tolist()


def test_positions_that_restart_inside_a_request_are_found(live):
    with live.fault("restart"):
        assert live.serve().positions_invalid[0] >= 5


def test_every_rank_times_its_steps_and_the_engine_counts_each_once(live):
    states = live.settled()
    steps = [sum(state.reports.progress.step_buckets) for state in states]
    assert steps[0] == steps[1] == sum(state.totals.step_buckets.sum() for state in states) > 0


def test_a_rank_whose_experts_are_slow_is_named_though_both_take_as_long_over_a_step(live):
    with live.fault("slow"):
        live.server.complete([5, 6, 7], 70)
    assert slow_rank(live.settled()).summary.startswith("Slow in the experts: rank 1.")


def test_a_rank_that_hangs_in_a_layer_holds_the_other_and_is_a_stall_in_time(live):
    def later(states):
        return [replace(state, beat=state.beat + 600) for state in states]

    assert engine_stalled(later(live.settled())) is None
    with ThreadPoolExecutor(1) as pool, live.fault("hang"):
        answer = pool.submit(live.server.complete, [5, 6, 7], 2)
        eventually(lambda: all(state.reports.progress.since for state in live.states()))
        assert engine_stalled(later(live.states())).summary.endswith("In it: ranks 0-1.")
    answer.result()
    assert engine_stalled(later(live.settled())) is None
