"""What the hook cannot do in an engine shows in the metrics, in `status`, in `doctor` and on the page."""

import os
import subprocess
import sys
import time

import pytest

from moescope.exchange.reports import Recomputed, Unseen
from moescope.exchange.writer import RankWriter
from tests.support.agent import eventually, identity, process, running_agent
from tests.support.commands import moescope

STAND_ASIDE = """
from moescope.hook.engines import stand_aside
stand_aside("vLLM", "9.9", "0.30 to 0.36", "it has no Worker.load_model")
print(flush=True)
input()
"""


@pytest.fixture
def agent(folder):
    with running_agent(folder, env=os.environ | {"MOESCOPE_STALE_SECONDS": "600"}) as agent:
        yield agent


def test_each_layer_says_how_it_is_counted_and_each_missing_part_why(folder, agent):
    def methods():
        return {own["layer"]: own["method"] for own, _ in agent.series("moe_layer_counting")}

    writer = RankWriter(folder, identity(range(4), version="0.33.1"))
    writer.reports.unseen = Unseen((3,), "")
    writer.reports.unavailable = {"placement": "it has no EplbState"}
    for age, method in ((None, "recomputed"), (0, "sampled"), (61, "recomputed")):
        writer.reports.recomputed = Recomputed((1, 2), None if age is None else time.monotonic() - age)
        writer.publish()
        eventually(lambda method=method: methods() == {"0": "counted", "1": method, "2": method, "3": "unseen"})
    assert agent.value("moe_hook_part_unavailable", part="placement") == 1
    for command in ("status", "doctor"):
        text = " ".join(moescope(command, "--dir", folder.root).out.split())
        assert "routes by itself in layers 1-2" in text and "without placement: it has no EplbState" in text
        assert "tested with" not in text


def test_an_unknown_release_says_so_once_for_as_long_as_it_runs(folder, agent):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    options = {"env": os.environ | {"MOESCOPE_DIR": str(folder.root)}, "text": True}
    with process([sys.executable, "-c", STAND_ASIDE], **pipes, **options) as launcher:
        launcher.stdout.readline()
        worker = subprocess.run([sys.executable, "-c", STAND_ASIDE], input="\n", capture_output=True, **options)
        assert (worker.returncode, worker.stderr) == (0, "")
        (problem,) = eventually(lambda: agent.get("/api/v1/status").json()["problems"])
        assert problem.startswith("vLLM 9.9 runs unwatched, since it has no Worker.load_model.")
        assert moescope("doctor", "--dir", folder.root).out.count(problem) == 1
        assert launcher.communicate("\n")[1].count(problem) == 1
    eventually(lambda: not agent.get("/api/v1/status").json()["problems"])
