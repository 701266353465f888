import multiprocessing
import threading
import time

import pytest
import torch

import moescope
from moescope.exchange.tuning import ScheduleReader
from tests.support.models import left_padded, published, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
BATCH = left_padded([5, 2])


@pytest.fixture(autouse=True)
def _one_thread():
    """OpenMP's own threads do not survive a fork."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def succeeds_in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=lambda: check() or 1 / 0)
    child.start()
    child.join(20)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize("cache_size", [None, 2])
def test_children_forked_while_a_thread_serves_give_the_same_outputs_and_are_counted(cache_size, folder, monkeypatch):
    model, done = tiny_model().requires_grad_(False), threading.Event()
    expected, poll = model(**BATCH).logits, ScheduleReader.poll
    monkeypatch.setattr(ScheduleReader, "poll", lambda reader: time.sleep(0.002) or poll(reader))  # It holds a lock.
    server = threading.Thread(target=lambda: [model(**left_padded([9])) for _ in iter(done.is_set, True)])
    with moescope.attach(model, folder.root, cache_size=cache_size):
        server.start()
        try:
            for _ in range(12):
                assert succeeds_in_a_child(lambda: torch.equal(model(**BATCH).logits, expected))
        finally:
            done.set()
            server.join()
    assert [state.totals.tokens[0] for state in published(folder)[1:]] == [7] * 12


def test_a_child_needs_none_of_the_locks_that_its_parents_recorder_holds(folder):
    model, held, done = tiny_model(), threading.Event(), threading.Event()

    def hold():
        with recorder._lock, recorder._publisher._busy, recorder._publisher._wake._cond:
            held.set()
            done.wait()

    def report_and_step():
        recorder.publish_soon()
        return model(**BATCH)

    with moescope.attach(model, folder.root) as handle:
        recorder = handle.hook.recorder
        threading.Thread(target=hold).start()
        held.wait()
        succeeded = succeeds_in_a_child(report_and_step)
        done.set()
    assert succeeded
    assert [state.totals.tokens[0] for state in published(folder)] == [0, 7]


def test_a_childs_edit_of_cached_experts_stays_in_the_child(folder):
    model = tiny_model().requires_grad_(False)
    expected = model(**BATCH).logits

    def edit():
        model.model.layers[0].block_sparse_moe.experts.down_proj.mul_(2)
        return not torch.equal(model(**BATCH).logits, expected)

    with moescope.attach(model, folder.root, cache_size=2):
        assert succeeds_in_a_child(edit)
        assert torch.equal(model(**BATCH).logits, expected)
