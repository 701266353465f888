"""NVML read beside the engine, for a collector that cannot load it."""

import contextlib
import subprocess
import sys

import psutil
import pytest

from moescope.collectors import gpu
from moescope.collectors.nvml import relay
from moescope.errors import MoescopeError
from moescope.kube.prepare import install
from tests.support.agent import eventually, process
from tests.support.nvml import FakeNvml, build, uuid

# It has only the standard library and what the init step copies, and answers each line that it reads.
RANK = """
import sys
from moescope.exchange.folder import Folder
from moescope.hook.gpu_reader import start_gpu_reader
start_gpu_reader(Folder.at())
for line in sys.stdin:
    print(line, end="", flush=True)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    home = tmp_path_factory.mktemp("container")
    install(home / "site")
    return home / "site", build(home)


@pytest.fixture
def fake(tmp_path, installed):
    return FakeNvml(tmp_path, installed[1])


@pytest.fixture
def start_rank(folder, fake, installed):
    def start(**variables):
        env = {"PYTHONPATH": str(installed[0]), "MOESCOPE_DIR": str(folder.root), "MOESCOPE_READ_GPUS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        rank = stack.enter_context(process([sys.executable, "-SPc", RANK], env=env | fake.env | variables, **pipes))
        assert answers(rank)
        return rank

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def collector(folder):
    folder.create_for_agent()
    built = gpu.GpuCollector(lambda: frozenset([uuid(1)]), folder, interval=0.05)
    built.start()
    yield built
    built.stop()


def answers(rank):
    print("step", file=rank.stdin, flush=True)
    return rank.stdout.readline() == "step\n"


def readers(*ranks):
    return [child for rank in ranks for child in psutil.Process(rank.pid).children()]


def has_ended(reader):
    return not reader.is_running() or reader.status() == psutil.STATUS_ZOMBIE


def test_ranks_share_one_reader_that_ends_with_the_last_of_them_even_while_nvml_hangs(fake, folder, start_rank):
    fake.set(hang=1)
    first, second = start_rank(), start_rank()
    (reader,) = readers(first, second)
    eventually(lambda: reader.num_threads() >= 3)  # The third is inside NVML.
    first.kill()
    first.wait()
    folder.gpu_readings.unlink(missing_ok=True)
    eventually(folder.gpu_readings.exists)
    assert answers(second)
    second.kill()
    eventually(lambda: has_ended(reader))
    fake.set(hang=0)
    assert len(readers(start_rank())) == 1


def test_the_engines_gpus_are_relayed_and_a_loss_outlasts_the_engine(fake, folder, start_rank, collector, monkeypatch):
    fake.set(gpu=1, temperature=70)
    rank = start_rank()
    eventually(lambda: [(row.index, row.temperature) for row in collector.snapshot()] == [(1, 70)])
    assert gpu.POWER(350, "1", uuid(1)) in list(collector.collect())
    fake.set(gpu=1, lost=1)
    eventually(lambda: collector.snapshot()[0].up is False)
    rank.kill()
    monkeypatch.setattr(relay, "SILENT_SECONDS", 0.5)
    eventually(lambda: "has stopped" in str(collector.problem))
    assert [(row.up, row.name) for row in collector.snapshot()] == [(False, None)]


def test_no_reader_starts_unasked_and_one_that_cannot_start_does_not_stop_the_engine(folder, start_rank):
    assert not readers(start_rank(MOESCOPE_READ_GPUS=""))
    assert not readers(start_rank(MOESCOPE_DIR="/dev/null/folder"))


@pytest.mark.parametrize(
    "content", [b"", b"[" * 100_000, b'{"version": 1, "beat": 1, "problem": null, "gpus": [{"index": "x"}]}'], ids=len
)
def test_damaged_readings_are_named(folder, collector, content):
    folder.gpu_reader.touch()
    folder.gpu_readings.write_bytes(content)
    with pytest.raises(MoescopeError, match="cannot use the GPU reader's file"):
        list(collector.collect())


def test_readings_of_another_format_are_refused(folder, collector):
    folder.gpu_reader.touch()
    folder.gpu_readings.write_bytes(b'{"version": 2, "beat": 1, "problem": null, "gpus": []}')
    assert "format 2, not 1: use one moescope release on both sides" in collector.problem
