import math
import os
import pickle
import time

import numpy as np
import pytest

from moescope.exchange.tuning import DryRun, Schedule, ScheduleReader, schedule_path, write_schedule
from moescope.routing.tuning import Tuning
from tests.support.agent import eventually

HOT = Tuning((0, 2), np.array([2, 1], np.float32), np.eye(2, 4, dtype=np.float32), cache_size=3)


@pytest.fixture
def path(folder):
    folder.create_for_agent()
    return schedule_path(folder, "vllm", "org/model")


@pytest.fixture
def inbox(folder, path):
    inbox = ScheduleReader(folder, "vllm", "org/model")
    yield inbox
    inbox.close()


def test_orders_arrive_whole_and_once(inbox, path):
    assert inbox.poll() is None
    write_schedule(path, Schedule("a", ((HOT, math.inf),), DryRun("t", (Tuning(), HOT), 64, math.inf)))
    update = pickle.loads(pickle.dumps(eventually(inbox.poll)))
    assert (update.id, update.tuning.digest, update.reroutes) == ("a", HOT.digest, True)
    assert [candidate.digest for candidate in update.trial.candidates] == ["", HOT.digest]
    write_schedule(path, Schedule("a", ((HOT, time.monotonic() + 600),)))  # A renewal is no news.
    time.sleep(0.3)
    assert inbox.poll() is None
    write_schedule(path, Schedule("b", ((HOT.without("cache_size"), math.inf),)))
    assert not eventually(inbox.poll).reroutes


def test_stages_run_out_with_no_word_from_the_agent(inbox, path, monkeypatch):
    now = time.monotonic()
    write_schedule(path, Schedule("a", ((HOT, now + 1000), (HOT.only("tau"), now + 2000))))
    assert eventually(inbox.poll).tuning.actions == ("tau", "bias", "cache_size")
    path.unlink()
    monkeypatch.setattr(time, "monotonic", lambda: now + 1001)
    assert inbox.poll().tuning.actions == ("tau",)
    monkeypatch.setattr(time, "monotonic", lambda: now + 2001)
    assert inbox.poll().tuning.actions == ()
    assert inbox.poll() is None


def test_orders_from_before_the_engine_started_are_ignored(folder, path):
    since = time.monotonic()
    write_schedule(path, Schedule("a", ((HOT, math.inf),)))
    late, early = ScheduleReader(folder, "vllm", "org/model"), ScheduleReader(folder, "vllm", "org/model", since=since)
    assert eventually(early.poll).id == "a"
    time.sleep(0.2)
    assert late.poll() is None


def test_a_folder_that_others_can_write_is_not_obeyed(inbox, path):
    path.parent.chmod(0o777)
    write_schedule(path, Schedule("a", ((HOT, math.inf),)))
    update = eventually(inbox.poll)
    assert (update.tuning.actions, "other users can write" in update.problem) == ((), True)
    path.parent.chmod(0o755)
    write_schedule(path, Schedule("b", ((HOT, math.inf),)))
    assert eventually(lambda: (found := inbox.poll()) and found.id == "b" and found).problem == ""


def test_only_the_named_user_is_obeyed(inbox, path, monkeypatch):
    monkeypatch.setenv("MOESCOPE_AGENT_UID", str(os.getuid() + 1))
    write_schedule(path, Schedule("a", ((HOT, math.inf),)))
    update = eventually(inbox.poll)
    assert (update.tuning.actions, "agent's user" in update.problem) == ((), True)


def test_a_damaged_file_leaves_the_last_good_orders(inbox, path):
    write_schedule(path, Schedule("a", ((HOT, math.inf),)))
    eventually(inbox.poll)
    path.write_bytes(path.read_bytes()[:-9])
    update = eventually(inbox.poll)
    assert (update.tuning.digest, update.reroutes, "damaged" in update.problem) == (HOT.digest, False, True)
