import math
import os
import pickle
import time

import numpy as np
import pytest

from moescope.exchange.tuning import DryRun, Schedule, ScheduleReader, write_schedule
from moescope.routing.tuning import Tuning
from tests.support.agent import eventually

HOT = Tuning((0, 2), np.array([2, 1], np.float32), np.eye(2, 4, dtype=np.float32), cache_size=3)


@pytest.fixture
def path(folder):
    folder.create_for_agent()
    return folder.schedule("address")


@pytest.fixture
def reader(folder, path):
    reader = ScheduleReader(folder, "address")
    yield reader
    reader.close()


def test_a_schedule_arrives_whole_and_once(reader, path):
    assert reader.poll() is None
    write_schedule(path, Schedule("a", ((HOT, math.inf),), DryRun("t", (Tuning(), HOT), 64, math.inf)))
    update = pickle.loads(pickle.dumps(eventually(reader.poll)))
    assert (update.id, update.tuning.digest, update.reroutes) == ("a", HOT.digest, True)
    assert [candidate.digest for candidate in update.dry_run.candidates] == ["", HOT.digest]
    write_schedule(path, Schedule("a", ((HOT, time.monotonic() + 600),)))  # A renewal is no news.
    time.sleep(0.3)
    assert reader.poll() is None
    write_schedule(path, Schedule("b", ((HOT.without("cache_size"), math.inf),)))
    assert not eventually(reader.poll).reroutes


def test_stages_run_out_with_no_word_from_the_agent(reader, path, monkeypatch):
    now = time.monotonic()
    write_schedule(path, Schedule("a", ((HOT, now + 1000), (HOT.only("tau"), now + 2000))))
    assert eventually(reader.poll).tuning.actions == ("tau", "bias", "cache_size")
    path.unlink()
    monkeypatch.setattr(time, "monotonic", lambda: now + 1001)
    assert reader.poll().tuning.actions == ("tau",)
    monkeypatch.setattr(time, "monotonic", lambda: now + 2001)
    assert reader.poll().tuning.actions == ()
    assert reader.poll() is None


def test_a_schedule_from_before_the_engine_started_is_ignored(folder, path):
    since = time.monotonic()
    write_schedule(path, Schedule("a", ((HOT, math.inf),)))
    late, early = ScheduleReader(folder, "address"), ScheduleReader(folder, "address", since=since)
    assert eventually(early.poll).id == "a"
    time.sleep(0.2)
    assert late.poll() is None


def test_a_folder_that_others_can_write_is_not_obeyed(reader, path):
    path.parent.chmod(0o777)
    write_schedule(path, Schedule("a", ((HOT, math.inf),)))
    update = eventually(reader.poll)
    assert (update.tuning.actions, "other users can write" in update.problem) == ((), True)
    path.parent.chmod(0o755)
    write_schedule(path, Schedule("b", ((HOT, math.inf),)))
    assert eventually(lambda: (found := reader.poll()) and found.id == "b" and found).problem == ""


@pytest.mark.skipif(os.getuid() != 0, reason="giving a file to another user needs root")
@pytest.mark.parametrize(
    ("named", "obeyed"), [("", False), ("1002", False), ("1001", True), ("7,1001", True), ("any", True)]
)
def test_another_user_is_obeyed_only_if_named(named, obeyed, folder, path, monkeypatch):
    monkeypatch.setenv("MOESCOPE_AGENT_UID", named)
    write_schedule(path, Schedule("a", ((HOT, math.inf),)))
    for each in (path, path.parent):
        os.chown(each, 1001, 1001)
    update = eventually(ScheduleReader(folder, "address", since=0).poll)
    assert (bool(update.tuning.actions), "set MOESCOPE_AGENT_UID=1001" in update.problem) == (obeyed, not obeyed)


def test_a_damaged_file_leaves_the_last_good_schedule(reader, path):
    write_schedule(path, Schedule("a", ((HOT, math.inf),)))
    eventually(reader.poll)
    path.write_bytes(path.read_bytes()[:-9])
    update = eventually(reader.poll)
    assert (update.tuning.digest, update.reroutes, "damaged" in update.problem) == (HOT.digest, False, True)
