import multiprocessing
import threading

import numpy as np
import pytest
import torch

from moescope.exchange.reader import Reader
from moescope.hook.recording import arena, entropy
from moescope.hook.recording.entropy import Sampler
from moescope.hook.recording.recorder import Recorder
from moescope.routing.placement import Placement
from moescope.routing.steps import DECODE
from moescope.routing.tally import Tally
from tests.support.agent import eventually, identity
from tests.support.gpu_queue import pretend_gpu
from tests.support.models import published

CPU = torch.device("cpu")


def record(recorder, ids, **known):
    recorder.enter(len(ids[0]))
    step = recorder.begin(len(ids[0]))
    recorder.leave()
    recorder.end(step, DECODE, ids, **known)


@pytest.mark.parametrize("tokens", [3, 50_000])
def test_ids_out_of_range_are_discarded(folder, tokens):
    ids = torch.randint(8, (2, tokens, 2))
    ids[0, 0], ids[1, 1, 0], ids[1, 2, 1] = -1, 8, 10**12
    recorder = Recorder(identity(), CPU, folder)
    record(recorder, list(ids))
    recorder.close()
    totals = published(folder)[0].totals
    expected = [np.bincount(layer[(layer >= 0) & (layer < 8)], minlength=8) for layer in ids.numpy()]
    np.testing.assert_array_equal(totals.counts, expected)
    assert totals.tokens.tolist() == [tokens - 1, tokens]


def test_the_guard_stops_the_recording_on_an_error_and_lets_an_interrupt_through(folder):
    recorder = Recorder(identity(), CPU, folder)
    with pytest.raises(KeyboardInterrupt), recorder.guard:
        raise KeyboardInterrupt
    assert recorder.begin(1) is not None
    with recorder.guard:
        raise ValueError("odd")
    assert recorder.begin(1) is None and recorder.reports.error == "ValueError: odd"
    recorder.close()


def test_a_full_ring_loses_detail_and_no_count(folder):
    recorder, ids = Recorder(identity(), CPU, folder), torch.randint(8, (1000, 2, 3, 2))
    with recorder._publisher._busy:  # The thread is kept from emptying the ring.
        for step in ids:
            record(recorder, step, scheduled=3)
    recorder.close()
    (update,) = Reader(folder).poll().updates
    passes = np.concatenate([batch.steps.passes for batch in update.batches])
    assert passes.sum() == 1000 > len(passes)
    assert update.state.totals.scheduled.tolist() == [3000, 3000]
    np.testing.assert_array_equal(update.state.totals.counts, [np.bincount(ids[:, row].flatten()) for row in (0, 1)])


def test_counts_survive_the_wrap_of_the_devices_counters(folder):
    recorder = Recorder(identity(), CPU, folder)
    recorder._ring.counts.fill_(2**31 - 2)
    recorder._ring._taken.fill(2**31 - 2)
    record(recorder, torch.zeros(2, 5000, 2, dtype=torch.long))
    recorder.close()
    assert published(folder)[0].totals.counts[:, 0].tolist() == [10_000, 10_000]


@pytest.mark.parametrize("room", [1 << 20, 256], ids=["with room for ids", "in a full arena"])
def test_steps_counted_on_the_host_and_on_the_device_each_keep_their_own_counts(folder, monkeypatch, room):
    monkeypatch.setattr(arena, "_BYTES", room)
    recorder = Recorder(identity(), CPU, folder)
    steps = [torch.randint(-1, 10, (2, tokens, 2)) for tokens in (3, 2000, 1, 0, 5, 2000, 40_000, 2)]
    with recorder._publisher._busy:  # All steps go into one batch.
        for ids in steps:
            record(recorder, list(ids), valid=torch.arange(ids.shape[1]) != 1)
    recorder.close()
    (update,) = Reader(folder).poll().updates
    real = [ids.numpy()[:, np.arange(ids.shape[1]) != 1] for ids in steps]
    expected = [[[(layer == expert).sum() for expert in range(8)] for layer in ids] for ids in real]
    assert np.concatenate([batch.steps.counts for batch in update.batches]).tolist() == expected


def test_an_idle_engine_publishes_its_last_step_by_itself(folder):
    recorder = Recorder(identity(), CPU, folder)
    record(recorder, torch.randint(8, (2, 5, 2)))
    eventually(lambda: [state.totals.tokens[0] for state in published(folder)] == [5])
    recorder.close()


def test_physical_ids_follow_the_placement_of_their_time(folder):
    recorder = Recorder(identity(layers=[0], experts=3, top_k=1, home=0), CPU, folder, slots=4)
    for slots in ([0, 1, 2, 0], [2, 1, 0, 1]):
        recorder.place(Placement(np.array([slots]), devices=2))
        record(recorder, torch.tensor([[[0], [3], [3]]]))
    recorder.close()
    totals = published(folder)[0].totals
    assert totals.counts.tolist() == [[3, 2, 1]]
    assert (totals.device_routes.tolist(), totals.remote[0]) == ([[2, 4]], 4)


def test_a_layer_that_misses_steps_is_reported_once_and_has_no_tokens(folder, caplog):
    recorder = Recorder(identity(), CPU, folder, remedy="Turn the fused kernel off.")
    for _ in range(2):
        record(recorder, [torch.randint(8, (5, 2)), None], scheduled=5)
        recorder.flush()
    recorder.close()
    (state,) = published(folder)
    assert (state.totals.tokens.tolist(), state.totals.scheduled.tolist()) == ([10, 0], [10, 10])
    assert state.reports.unseen.layers == (1,)
    assert caplog.text.count("Turn the fused kernel off.") == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_counts_its_own_steps_and_not_its_parents(folder):
    recorder = Recorder(identity(), CPU, folder)
    record(recorder, torch.randint(8, (2, 5, 2)))
    child = multiprocessing.get_context("fork").Process(target=record, args=(recorder, torch.randint(8, (2, 3, 2))))
    child.start()
    child.join(60)
    recorder.flush()
    assert not folder.has_ended(recorder.instance)
    recorder.close()
    assert [state.totals.tokens[0] for state in published(folder)] == [5, 3]


def test_closing_stops_the_thread(folder):
    before = set(threading.enumerate())
    Recorder(identity(), CPU, folder).close()
    eventually(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("tokens", [1, 7, 64, 300, 4096])
def test_samples_stand_for_all_tokens_whatever_the_size_of_a_step(tokens):
    sampler = Sampler(256)
    samples = filter(None, (sampler.pick(tokens) for _ in range(4000)))
    assert sum(len(range(tokens)[rows]) * weight for rows, weight in samples) == pytest.approx(4000 * tokens, rel=0.01)


def test_no_short_prompt_stands_for_another_and_steady_decoding_is_still_sampled_thinly(monkeypatch):
    monkeypatch.setattr(entropy, "_EVERY_SECONDS", float("inf"))
    sampler = Sampler(8)
    assert {sampler.pick(tokens, tokens).weight for tokens in (40, *[64] * 12, 20, 200, 190)} == {1}
    samples = [sampler.pick(batch) for batch in (32, 40, 24, 32) * 20]
    assert sum(bool(sample and sample.weight) for sample in samples) == 10


def timed_steps(folder):
    return [(state.totals.tokens[0], state.totals.step_buckets.sum()) for state in published(folder)]


def test_a_time_that_the_gpu_gives_after_the_counts_is_published_later_and_once(folder, monkeypatch):
    recorder = Recorder(identity(), CPU, folder)
    gpu = pretend_gpu(recorder, monkeypatch)
    record(recorder, torch.randint(8, (2, 5, 2)))
    eventually(lambda: timed_steps(folder) == [(5, 0)])
    record(recorder, torch.randint(8, (2, 3, 2)))
    eventually(lambda: timed_steps(folder) == [(8, 1)], 10)
    recorder.close()
    assert timed_steps(folder) == [(8, 2)]
    assert published(folder)[0].totals.step_seconds[DECODE] == 0.5
    assert gpu.askers == {threading.current_thread()}
    (update,) = Reader(folder).poll().updates
    assert sum(Tally.of(batch.steps).steps for batch in update.batches).tolist() == [2, 2]


@pytest.mark.gpu
def test_on_a_gpu_a_step_before_a_pause_gets_its_time_and_a_capture_is_not_disturbed(folder):
    recorder = Recorder(identity(), torch.device("cuda", 0), folder)
    ids = torch.randint(8, (2, 5, 2), device="cuda")
    record(recorder, ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doubled = ids * 2
        eventually(lambda: timed_steps(folder) == [(5, 0)])
    graph.replay()
    assert torch.equal(doubled, ids * 2)
    record(recorder, ids)
    eventually(lambda: timed_steps(folder) == [(10, 1)])
    recorder.close()
    assert timed_steps(folder) == [(10, 2)]


@pytest.mark.parametrize(
    ("ranks", "tokens", "in_pass", "waits"),
    [(1, 5, True, True), (1, 5, False, False), (1, 200, True, False), (2, 5, True, False)],
)
def test_only_a_few_tokens_of_a_busy_sole_rank_wait_for_a_later_heartbeat(
    folder, monkeypatch, ranks, tokens, in_pass, waits
):
    recorder = Recorder(identity(ranks=ranks), CPU, folder)
    beats, due = [], threading.Semaphore(0)
    monkeypatch.setattr(recorder._publisher._wake, "wait", lambda seconds: beats.append(seconds) or not due.acquire())
    eventually(lambda: beats)
    record(recorder, torch.randint(8, (2, tokens, 2)))
    if in_pass:
        recorder.enter(1)

    seen = []
    for beat in range(3):
        due.release()
        eventually(lambda beat=beat: len(beats) == beat + 2)
        seen += [(state.beat, state.totals.tokens[0]) for state in published(folder)]
    recorder.close()
    due.release()
    assert len({beat for beat, _ in seen}) == 3
    assert [total for _, total in seen] == ([0, 0, tokens] if waits else [tokens] * 3)
