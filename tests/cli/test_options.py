import json

import pytest

from tests.support.agent import MOESCOPE, process
from tests.support.commands import DEMO, moescope, refusal
from tests.support.control import rebalance


@pytest.mark.parametrize(
    "arguments",
    [
        "status --dir a --dir b",
        "agent --listen 127.0.0.1:0 --listen=127.0.0.1:1",
        "record -o a.json --out b.json",
        "run --dir a --dir b -- true",
        "baseline --model a --model b",
        "baseline --dir a reset --dir b",
    ],
)
def test_moescope_refuses_two_values_for_one_option(arguments):
    assert "two different values" in refusal(*arguments.split())


@pytest.mark.parametrize(
    "arguments",
    [
        "--dir a --dir b --reset",
        "--dir a --pause --resume",
        "--dir=a plan --dir b",
        "--model a evaluate --model b --prompts p",
        "plan --prometheus 127.0.0.1:1 --label pod=a --label pod=b",
    ],
)
def test_rebalance_refuses_two_values_for_one_option(arguments):
    done = rebalance(*arguments.split())
    assert (done.returncode, "two different values" in done.stderr) == (2, True)


def test_the_same_value_may_be_repeated(tmp_path):
    done = moescope("report", DEMO, "--json", "--json", "--devices", 4, "--devices=04", "--fail-on", "CRITICAL")
    assert (done.status, json.loads(done.out)["judged"]) == (0, True)
    assert f"watches {tmp_path};" in refusal("baseline", "--dir", tmp_path, "reset", "--dir", f"{tmp_path}/")


def test_only_the_options_that_find_an_engine_may_stand_before_a_subcommand(tmp_path):
    assert f"no agent watches {tmp_path};" in rebalance(f"--dir={tmp_path}", "plan").stderr
    assert "put the options after" in rebalance("--tau", 2, "evaluate").stderr


def test_run_leaves_the_options_of_its_program_alone(folder):
    command = [*MOESCOPE, "run", "--dir", folder.root, "--listen", "127.0.0.1:0", "true", "--dir", "a", "--dir", "b"]
    with process(command) as child:
        assert child.wait(60) == 0
