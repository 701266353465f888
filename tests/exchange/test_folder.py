import os
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moescope.exchange import writer as writing
from moescope.exchange.folder import Folder
from moescope.exchange.frames import read_frame, write_frame
from moescope.exchange.presence import FolderTaken, Presence
from moescope.exchange.reader import Reader
from moescope.exchange.writer import RankWriter
from tests.support.agent import identity, random_steps
from tests.support.disks import fill, small_tmpfs

WHO = identity()
WITH_FIXTURES = settings(deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])


def publish(writer, **shape):
    steps = random_steps(WHO.model, **shape)
    writer.add(steps)
    writer.publish()
    return steps


def size(folder):
    return sum(path.stat().st_size for path in folder.ranks.iterdir())


def test_each_batch_is_read_once_and_as_it_was_written(folder):
    writer, reader = RankWriter(folder, WHO), Reader(folder)
    for seed in range(3):
        steps = publish(writer, seed=seed)
        (update,) = reader.poll().updates
        (batch,) = update.batches
        assert update.state.identity == WHO
        np.testing.assert_equal(batch.steps.arrays(), steps.arrays())
    assert list(reader.poll().updates[0].batches) == []


@WITH_FIXTURES
@given(st.data())
def test_a_damaged_file_is_never_believed(folder, data):
    shutil.rmtree(folder.root, ignore_errors=True)
    writer = RankWriter(folder, WHO)
    steps = publish(writer)
    path = data.draw(st.sampled_from([".state", ".0.steps"]).map(lambda end: folder.ranks / f"{writer.instance}{end}"))
    whole = path.read_bytes()
    start = data.draw(st.integers(0, 1999)) * len(whole) // 2000
    garbage = data.draw(st.binary(max_size=64))
    path.write_bytes(whole[:start] + garbage + data.draw(st.sampled_from([b"", whole[start + len(garbage) :]])))
    poll = Reader(folder).poll()
    writer.close()
    assert poll.updates or poll.problems
    for update in poll.updates:
        np.testing.assert_array_equal(update.state.totals.counts, steps.counts.sum(axis=0))
        assert all((batch.steps.counts == steps.counts).all() for batch in update.batches)


@WITH_FIXTURES
@given(
    st.sampled_from(["instance", "identity", "started", "beat", "batches", "reports"]),
    st.recursive(
        st.none() | st.integers() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)
    ),
)
def test_a_state_with_a_strange_field_harms_no_other_rank(folder, name, value):
    shutil.rmtree(folder.root, ignore_errors=True)
    sound, strange = RankWriter(folder, WHO), RankWriter(folder, WHO)
    publish(sound), publish(strange)
    header, arrays = read_frame(folder.state(strange.instance))
    write_frame(folder.state(strange.instance), header | {name: value}, arrays)
    assert sound.instance in [update.state.instance for update in Reader(folder).poll().updates]
    sound.close(), strange.close()


def test_a_pipe_a_copy_and_another_format_are_named_and_skipped(folder):
    writer = RankWriter(folder, WHO)
    publish(writer)
    whole = folder.state(writer.instance).read_bytes()
    os.mkfifo(folder.state("pipe"))
    folder.state("copy").write_bytes(whole)
    folder.state("future").write_bytes(whole[:4] + b"\x63" + whole[5:])
    poll = Reader(folder).poll()
    assert len(poll.updates) == 1
    assert sorted(problem.split(".")[0] for problem in poll.problems) == ["copy", "future", "pipe"]
    assert any("format 99" in problem for problem in poll.problems)


def test_the_folder_stays_bounded_without_an_agent(folder, monkeypatch):
    monkeypatch.setattr(writing, "ENDED_BYTES", 100_000)
    for _ in range(30):
        writer = RankWriter(folder, WHO, steps_bytes=20_000)
        for _ in range(10):
            publish(writer, steps=50)
        writer.close()
    assert size(folder) < 130_000
    assert [update.state.totals.tokens[0] for update in Reader(folder).poll().updates] == [8000] * 30


def test_a_batch_beyond_the_budget_is_thinned_and_keeps_its_sums(folder):
    steps = publish(RankWriter(folder, WHO, steps_bytes=40_000), steps=5000)
    (batch,) = Reader(folder).poll().updates[0].batches
    assert batch.steps.passes.sum() == 5000
    np.testing.assert_array_equal(batch.steps.counts.sum(axis=0), steps.counts.sum(axis=0))


def test_a_full_file_system_loses_no_total(tmp_path):
    with small_tmpfs(tmp_path, "128k"):
        folder = Folder(tmp_path)
        writer = RankWriter(folder, WHO)
        publish(writer)
        fill(tmp_path)
        publish(writer, steps=500)  # Its own steps make way.
        assert Reader(folder).poll().updates[0].state.totals.tokens[0] == 504 * 16
        fill(tmp_path)
        publish(writer)  # Now there is no room for a second copy of its state.
        assert Reader(folder).poll().updates[0].state.totals.tokens[0] == 508 * 16


def test_a_named_user_can_read_a_rank_whatever_its_umask(folder, monkeypatch):
    monkeypatch.setenv("MOESCOPE_AGENT_UID", "1001")
    before = os.umask(0o077)
    try:
        publish(RankWriter(folder, WHO))
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o7777 for path in (folder.root, folder.ranks)} == {0o1777}
    assert {path.stat().st_mode & 0o777 for path in folder.ranks.iterdir()} == {0o644}


def test_one_agent_claims_a_folder_and_only_its_user_reads_the_token(folder):
    first = Presence(folder)
    first.maintain("http://127.0.0.1:1", "secret")
    assert (folder.agent / "token").stat().st_mode & 0o777 == 0o600
    with pytest.raises(FolderTaken):
        Presence(folder).maintain("http://127.0.0.1:2", "other")
    first.close()
    Presence(folder).maintain("http://127.0.0.1:2", "other")
