import subprocess

import pytest

from moescope.exchange.presence import TOKEN, read_notice
from tests.support.agent import MOESCOPE, process

_OWN_NETWORK = ["unshare", "--map-root-user", "--net"]


def test_a_demo_that_others_can_reach_keeps_its_token_out_of_the_log(folder):
    if subprocess.run([*_OWN_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace")
    command = [*_OWN_NETWORK, *MOESCOPE, "demo", "--dir", folder.root, "--listen", "0.0.0.0:9663"]
    with process(command, stdout=subprocess.PIPE, text=True) as demo:
        said = "".join(demo.stdout.readline() for _ in range(3))
        assert str(folder.agent / TOKEN) in said and read_notice(folder, TOKEN) not in said
