"""Takes each seam away from a stand-in vLLM in turn, or changes its signature. The engine must run on."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace as Fields

import numpy as np
import pytest

from moescope.exchange.notices import posted
from moescope.exchange.tuning import TuningUpdate
from moescope.hook.engines.vllm import seams
from moescope.routing.steps import DECODE, MIXED
from moescope.routing.tuning import Tuning
from tests.support.vllm_cluster import LAYERS, Cluster, ModelRunner, Worker, declared_seams

START = [[0, 1, 2, 3, 4, 5, 6, 7, 0, 1]] * 2
# One engine that uses every part.
CLUSTER = Cluster(kernel="both", moves={0: START, 3: [START[0][::-1]] * 2})
OWN = CLUSTER.expected(replicas=[0]).tolist()
PARTS = {
    "logits": seams.V1_BATCH,
    "placement": seams.PLACEMENT,
    "reloads": seams.RELOADS,
    "steering": (*seams.UPDATES, *seams.STEERING),
}


def name_of(seam):
    return seam.places[0].partition(":")[2]


def ways_to_break(part):
    """Each seam that is checked at run time, with the function that takes its place, or None."""
    for seam in (seam for seam in part if not seam.fields):
        if seam is seams.ROUTE_SAMPLE:  # Counting needs that method too, but only its logits.
            yield pytest.param(seam, lambda self, other, router_logits: None, id=f"another {name_of(seam)}")
            continue
        yield pytest.param(seam, None, id=f"no {name_of(seam)}")
        if seam.takes:
            yield pytest.param(seam, lambda self, other: None, id=f"another {name_of(seam)}")


def breaking(seam, changed):
    """Alters what vLLM's module offers. The engine's objects keep their classes, as they would after a renaming."""

    def change():
        module, _, names = seam.places[0].partition(":")
        *kinds, name = names.split(".")
        owner = sys.modules[module]
        for kind in kinds:
            members = {key: value for key, value in vars(getattr(owner, kind)).items() if callable(value)}
            setattr(owner, kind, owner := Bare(members))
        delattr(owner, name)
        if changed:
            setattr(owner, name, changed)

    return change


class Bare:
    """Has the given attributes and no others, not even `__init__`."""

    def __init__(self, members):
        vars(self).update(members)

    def __getattribute__(self, name):
        if name != "__dict__" and name not in vars(self):
            raise AttributeError(name)
        return object.__getattribute__(self, name)


def ran_as_without_the_plugin(worker):
    plain = Worker(worker.cluster, 0)
    plain.compile_or_warm_up_model()
    plain.serve(Fields(schedule=lambda step, tokens: Fields(step=step, total_num_scheduled_tokens=tokens)))
    return worker.model_runner.outputs == plain.model_runner.outputs


def is_patched(worker):
    runners = worker.model_runner.runners
    parts = [worker.model_runner, *(part for runner in runners for part in (runner.router, runner.routed_experts))]
    return any(callable(value) for part in parts for name, value in vars(part).items() if name != "commits")


def temper(worker):
    update = TuningUpdate("", Tuning(LAYERS, tau=np.full(2, 2.0)))
    worker.model_runner.execute_model(Fields(step=0, total_num_scheduled_tokens=0, moescope_update=update))


@pytest.fixture(autouse=True)
def _armed(monkeypatch):
    monkeypatch.setenv("MOESCOPE_STEERING", "tau")


@pytest.mark.parametrize("old", [False, True])
def test_with_every_seam_every_part_works(serve, warnings, old):
    worker = Worker(replace(CLUSTER, old=old), 0)

    def then():
        assert ran_as_without_the_plugin(worker) and is_patched(worker)
        temper(worker)

    state = serve(worker, then)

    assert state.totals.counts.tolist() == OWN and state.placement.slots.tolist() == CLUSTER.moves[3]
    assert state.totals.phase_tokens[:, DECODE].tolist() == state.totals.tokens.tolist()
    assert state.reports.steering.actions == ("tau",) and not warnings()


@pytest.mark.parametrize(("seam", "changed"), list(ways_to_break(seams.COUNTING)))
def test_without_a_counting_seam_nothing_is_patched_and_that_is_said_once(serve, folder, warnings, seam, changed):
    workers = [Worker(CLUSTER, 0), Worker(CLUSTER, 0)]
    for worker in workers:
        assert serve(worker, change=breaking(seam, changed)) is None
        assert ran_as_without_the_plugin(worker) and not is_patched(worker) and "load_model" not in vars(worker)

    (notice,) = posted(folder, os.listdir(folder.ranks))
    assert warnings() == [f"moescope: {notice}"]
    assert notice.startswith("vLLM 0.36.0 runs unwatched") and name_of(seam) in notice


@pytest.mark.parametrize(
    ("part", "seam", "changed"),
    [pytest.param(part, *way.values, id=way.id) for part, own in PARTS.items() for way in ways_to_break(own)],
)
def test_an_optional_part_fails_alone(serve, warnings, part, seam, changed):
    worker = Worker(replace(CLUSTER, old=part == "logits"), 0)

    def then():
        assert ran_as_without_the_plugin(worker)
        temper(worker)

    state = serve(worker, then, breaking(seam, changed))

    assert state.totals.counts.tolist() == OWN and state.reports.error is None
    assert list(state.reports.unavailable) == [part] and name_of(seam) in state.reports.unavailable[part]
    assert sum(f"without {part}" in line for line in warnings()) == 1
    assert (state.placement is None) == (part == "placement")
    report = state.reports.steering
    assert (report.actions, name_of(seam) in report.refusals.get("tau", "")) == (
        ((), True) if part == "steering" else (("tau",), False)
    )
    assert ("paused" in report.refusals) == (seam in seams.UPDATES)


@pytest.mark.parametrize(("seam", "changed"), list(ways_to_break(seams.RECOMPUTATION)))
def test_a_kernel_that_is_out_of_reach_is_unseen_and_cannot_be_steered(serve, seam, changed):
    worker = Worker(replace(CLUSTER, kernel="monolithic"), 0)
    state = serve(worker, change=breaking(seam, changed))

    assert ran_as_without_the_plugin(worker)
    assert state.reports.unseen.layers == LAYERS and not state.totals.counts.any()
    assert name_of(seam) in state.reports.unavailable["recomputation"]
    assert name_of(seam) in state.reports.steering.refusals["tau"]


def test_without_the_start_of_a_microbatch_it_is_worked_out(serve, warnings):
    worker = Worker(Cluster(((5, 3), (13, 14)), graphs=True, microbatches=True), 0)
    state = serve(worker, change=breaking(seams.MICROBATCH_START, None))

    assert state.totals.counts.tolist() == worker.cluster.expected(replicas=[0]).tolist() and not warnings()


def test_without_the_balancers_policy_a_placement_is_refused_and_moves_are_still_followed(serve):
    state = serve(Worker(CLUSTER, 0))  # This stand-in has no EplbState.

    assert name_of(seams.BALANCER_STEP) in state.reports.balancer.refusal
    assert state.placement.slots.tolist() == CLUSTER.moves[3] and not state.reports.unavailable


def test_those_are_all_the_seams():
    broken = {
        *seams.COUNTING,
        *seams.RECOMPUTATION,
        *seams.BALANCER,
        seams.MICROBATCH_START,
        seams.SERVER_ARGUMENTS,
        seams.NEW_MODEL,
        seams.SUPERVISED_ARGUMENTS,
    }.union(*PARTS.values())
    assert [name_of(seam) for seam in declared_seams() if not seam.fields and seam not in broken] == []


@pytest.mark.parametrize(("field", "part"), [("is_prefilling_np", "phase"), ("num_tokens_after_padding", "logits")])
def test_a_batch_without_a_field_costs_only_its_part(serve, monkeypatch, field, part):
    def forget(runner, state):
        delattr(state.input_batch, field)
        runner.kept = state

    monkeypatch.setattr(ModelRunner, "execute_model_state", property(lambda self: self.kept, forget), raising=False)
    state = serve(Worker(replace(CLUSTER, graphs=True), 0))

    assert state.totals.counts.tolist() == OWN and state.totals.scheduled.tolist() == state.totals.tokens.tolist()
    assert list(state.reports.unavailable) == [part] and field in state.reports.unavailable[part]
    assert state.totals.phase_tokens[:, MIXED if part == "phase" else DECODE].tolist() == state.totals.tokens.tolist()


def test_a_config_without_a_field_leaves_the_engine_unpatched(serve, folder):
    worker = Worker(CLUSTER, 0)
    del worker.vllm_config.parallel_config.nnodes

    assert serve(worker) is None and ran_as_without_the_plugin(worker) and not is_patched(worker)
    (notice,) = posted(folder, os.listdir(folder.ranks))
    assert "nnodes" in notice


def test_a_move_that_cannot_be_read_withdraws_the_placement(serve):
    worker = Worker(replace(CLUSTER, moves={0: START, 1: [[0, 1, 2]] * 2, 3: START}), 0)
    state = serve(worker)

    assert state.totals.counts.tolist() == OWN
    assert state.placement is None and list(state.reports.unavailable) == ["placement"]
