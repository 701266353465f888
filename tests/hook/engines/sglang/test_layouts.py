"""The plugin against the installed SGLang, in the layouts that its CPU build cannot serve."""

import json
import re
import subprocess

import pytest

from moescope.exchange.folder import Folder
from tests.support.rigs import ROOT
from tests.support.sglang import NEWEST, OLDER, environment, in_release

pytestmark = pytest.mark.rig

CASES = [
    f"{module.stem}.{name}"
    for module in sorted((ROOT / "tests/support/sglang_layouts").glob("*.py"))
    for name in re.findall(r"^def (\w+)\(\):", module.read_text(), re.MULTILINE)
]


@pytest.fixture(scope="module", params=[NEWEST, *OLDER])
def failures(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("layouts")
    env = environment(home, Folder(home / "exchange"), TORCH_COMPILE_DISABLE=0)
    command = in_release(request.param, "python", "-P", "-m", "tests.support.sglang_layouts", *CASES)
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-6000:]
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.parametrize("case", CASES)
def test_that(failures, case):
    if failures[case]:
        pytest.fail(failures[case], pytrace=False)
