"""What a rank's heartbeat says about its steps."""

import contextlib
import multiprocessing
import os
import signal
import threading

import pytest
import torch

import moescope
from moescope.hook.recording import progress
from moescope.hook.recording.recorder import Recorder
from tests.support.agent import identity
from tests.support.gpu_queue import STEP_SECONDS, pretend_gpu
from tests.support.models import published, tiny_model

PROMPT = torch.arange(3, 15)[None]


@pytest.fixture
def recorder(folder):
    with contextlib.closing(Recorder(identity(), torch.device("cpu"), folder)) as recorder:
        yield recorder


def heartbeat(recorder):
    recorder.flush()
    (state,) = published(recorder.folder)
    assert not state.reports.error
    return state.reports.progress


def run(recorder, tokens, **known):
    recorder.enter(tokens, **known)
    recorder.leave()


def test_a_rank_that_owns_no_tokens_reports_its_steps_and_adds_none_to_the_engines(recorder):
    for tokens in (1, 1, 1, 40, 50, 60):
        run(recorder, tokens, context=10 * tokens)
    beat = heartbeat(recorder)
    assert (beat.entered, beat.finished, beat.since, sum(beat.step_buckets)) == (6, 6, None, 6)
    assert sorted((pace.tokens, pace.context, pace.steps) for pace in beat.paces) == [(1, 10, 3), (50, 500, 3)]
    assert not published(recorder.folder)[0].totals.step_buckets.any()


def test_checks_and_dummy_steps_are_followed_but_are_not_in_the_step_time(recorder):
    run(recorder, 0)
    run(recorder, 500, checking=True)
    beat = heartbeat(recorder)
    assert (beat.finished, sum(beat.step_buckets), [pace.tokens for pace in beat.paces]) == (2, 0, [500])


def test_a_step_that_hangs_on_the_device_is_in_progress_though_the_host_has_left_it(recorder, monkeypatch):
    gpu = pretend_gpu(recorder, monkeypatch)
    run(recorder, 1)
    gpu.hangs = True
    run(recorder, 2)
    run(recorder, 3)
    stuck = heartbeat(recorder)
    assert (stuck.entered, stuck.finished, stuck.tokens) == (3, 1, 2)
    assert heartbeat(recorder).since == stuck.since
    gpu.finish_one_pass()
    moved = heartbeat(recorder)
    assert (moved.finished, moved.tokens) == (2, 3) and moved.since > stuck.since
    gpu.finish_one_pass()
    done = heartbeat(recorder)
    assert (done.finished, done.since, done.step_seconds) == (3, None, 3 * STEP_SECONDS)


def test_a_layers_experts_are_timed_in_the_passes_that_run_their_python(recorder, monkeypatch):
    pretend_gpu(recorder, monkeypatch)
    experts = recorder.time_experts(lambda states: states + 1)
    assert experts(0) == 1  # Warm-up is no pass.
    run(recorder, 1)  # As in the replay of a graph.
    recorder.enter(500)
    experts(0)
    recorder.leave()
    assert [(pace.tokens, pace.seconds) for pace in heartbeat(recorder).expert_paces] == [(500, STEP_SECONDS)]


def test_a_paused_rank_says_so_and_follows_no_step(recorder):
    recorder.paused = True
    run(recorder, 1)
    assert (heartbeat(recorder).paused, heartbeat(recorder).entered) == (True, 0)


def test_a_pass_that_waits_in_a_layer_is_in_progress_until_it_returns(folder):
    model, inside, go_on = tiny_model("mixtral"), threading.Event(), threading.Event()
    with moescope.attach(model, folder.root) as handle:
        model(PROMPT)
        model.model.layers[1].register_forward_pre_hook(lambda *_: inside.set() or (go_on.wait() and None))
        thread = threading.Thread(target=model, args=(PROMPT,))
        thread.start()
        inside.wait()
        stuck = heartbeat(handle.hook.recorder)
        go_on.set()
        thread.join()
        assert (stuck.entered, stuck.finished, stuck.tokens, stuck.compiled_at) == (2, 1, 12, None) and stuck.since
        assert heartbeat(handle.hook.recorder).since is None


def test_a_pass_that_has_raised_is_over_and_has_no_time(folder):
    model = tiny_model("mixtral")
    with moescope.attach(model, folder.root) as handle:
        with pytest.raises(IndexError):
            model(PROMPT + 10**6)
        beat = heartbeat(handle.hook.recorder)
    assert (beat.entered, beat.finished, beat.since, beat.paces) == (1, 1, None, ())


def test_a_long_pass_is_seen_to_compile_only_while_it_does(recorder, monkeypatch):
    monkeypatch.setattr(progress, "_LONG_SECONDS", 0.0)
    beats = []

    def backend(graph, examples):
        beats.append(heartbeat(recorder))
        return lambda *inputs: beats.append(heartbeat(recorder)) or graph(*inputs)

    recorder.enter(1)
    assert heartbeat(recorder).compiled_at is None
    torch.compile(lambda values: values + 1, backend=backend)(torch.ones(1))
    ran_at = published(recorder.folder)[0].beat
    compiling, running = beats
    assert compiling.since < compiling.compiled_at <= running.compiled_at < ran_at
    assert heartbeat(recorder).compiled_at == running.compiled_at


def live_briefly(folder, killed):
    recorder = Recorder(identity(), torch.device("cpu"), folder)
    recorder.flush()
    if killed:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("killed", [False, True])
def test_only_a_rank_that_was_killed_ends_without_a_last_heartbeat(folder, killed):
    child = multiprocessing.get_context("fork").Process(target=live_briefly, args=(folder, killed))
    child.start()
    child.join(60)
    (state,) = published(folder)
    assert folder.has_ended(state.instance)
    assert (state.reports.progress.closed, state.reports.progress.pid) == (not killed, child.pid)
