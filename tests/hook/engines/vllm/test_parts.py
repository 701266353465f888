import subprocess
from pathlib import Path

import pytest

from tests.support.vllm import EACH_RIG, environment, in_vllm


@pytest.mark.rig
@pytest.mark.parametrize("rig", EACH_RIG)
def test_the_plugins_parts_work_on_the_real_classes(tmp_path, folder, rig):
    command = in_vllm(rig, "python", "-P", Path(__file__).with_name("vllm_parts.py"))
    answer = subprocess.run(command, env=environment(tmp_path, folder, rig), capture_output=True, text=True)
    assert answer.returncode == 0, answer.stderr[-4000:]
