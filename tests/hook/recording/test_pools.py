import subprocess
import sys

import pytest

from tests.support.models import published

PROGRAM = """
import multiprocessing, os, signal, sys, torch
sys.path.append(".")
from moescope.exchange.folder import Folder
from moescope.hook.recording import publisher
from moescope.hook.recording.recorder import Recorder
from tests.support.agent import eventually, identity

publisher.INTERVAL = 3600
recorder = Recorder(identity(), torch.device("cpu"), Folder.at(sys.argv[1]))

def work(tokens):
    recorder.end(recorder.begin(tokens), 0, torch.randint(8, (2, tokens, 2)))
    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

def stay(path):  # A worker that is idle might exit by itself, just ahead of the signal.
    os.mkdir(path)
    signal.pause()

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
        assert all(pool.map(work, range(1, 21), 1))
        pool.map_async(stay, paths := [__file__ + ".a", __file__ + ".b"], 1)
        eventually(lambda: all(map(os.path.exists, paths)))
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pools_workers_lose_no_count_and_still_end_on_sigterm(method, folder, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    subprocess.run([sys.executable, program, folder.root, method], check=True, timeout=120)
    assert sum(state.totals.tokens[0] for state in published(folder)) == sum(range(1, 21))
