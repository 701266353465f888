import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from moescope.formats import Routes, write_trace
from moescope.health.verdict import CONDITIONS
from moescope.report.advice import for_a_file
from tests.support.commands import DEMO, moescope, refusal, reported
from tests.support.traffic import Router, collapsed

NAME = "</title><img src=x onerror=\"document.title='ran'\">[bold red]`x`[/]\x1b[2J\n"
SHOWN = NAME.replace("\x1b", "\\x1b").replace("\n", "\\n")


@pytest.fixture
def odd(tmp_path):
    """A trace with a collapsed layer, whose file and model have names that look like markup."""
    stream, path = collapsed(Router(4, 16, 2).traffic(4096), 3), tmp_path / "<b id=x>[red]'\".npz"
    write_trace(path, replace(stream.model, name=NAME, layers=(2, 3, 4, 7)), [Routes(stream.ids)])
    return path


def test_the_terminal_shows_every_part_of_the_demo_trace():
    report, text = reported(DEMO), moescope("report", DEMO).out
    # Granite's model card gives 1.3B parameters, of which 400M are active.
    assert report["activation_ratios"] == pytest.approx({"routed": 0.226, "active": 0.321, "flops": 0.321}, abs=0.001)
    for part in (
        "No fault found",
        "32.1%",
        f"{report['mean']['router_entropy']:.2f}",
        "Overflow by",
        "Expert cache",
        "Planned",
    ):
        assert part in text


def test_names_stay_text_in_the_terminal(odd):
    text = moescope("report", odd, "--baseline", odd).out
    assert text.splitlines()[0] == SHOWN
    assert odd.name in text
    assert "\x1b" not in text
    assert reported(odd)["model"]["name"] == NAME


def test_the_page_never_replaces_its_input_and_a_bad_place_is_named(odd, tmp_path):
    assert "would overwrite" in refusal("report", odd, "--html", odd)
    assert "No such file" in refusal("report", odd, "--html", tmp_path / "absent" / "report.html")


def test_a_model_too_large_for_the_planner_is_still_reported(tmp_path):
    np.savez(tmp_path / "t.npz", ids=np.ones((1, 512, 1), int), num_experts=2048)
    report = reported(tmp_path / "t.npz")
    assert (len(report["layers"]), report["placements"]) == (512, [])
    assert "No placement was planned" in report["notes"][-1]


def test_the_terminal_marks_a_faulty_layer(odd):
    text = moescope("report", odd).out
    assert re.findall(r"^ *! (\d+) ", text, re.MULTILINE) == ["7"]


@pytest.mark.parametrize("condition", CONDITIONS)
def test_advice_names_only_commands_that_need_no_running_engine(condition):
    advice = for_a_file(CONDITIONS[condition][1])
    commands = re.findall("`((?:moescope|rebalance)[^`]*)`", advice)
    assert advice.endswith(".")
    assert all(own.startswith(("rebalance plan FILE", "moescope check --checkpoint")) for own in commands)


def test_a_cache_that_holds_every_used_expert_misses_only_because_it_starts_cold(tmp_path):
    np.savez(tmp_path / "t.npz", ids=np.tile([14, 15], (4096, 2, 1)), num_experts=16)
    text = " ".join(moescope("report", tmp_path / "t.npz").out.split())
    assert "The cache starts cold" in text
    assert " 2 12.5% 0.0% " in text


def test_the_page_needs_no_web_server(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "moescope", "report", DEMO, "--html", tmp_path / "r.html"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "moescope.server.viewer" in imported and "fastapi" not in imported
