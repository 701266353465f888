import subprocess

import pytest

from moescope.api.check import FAILING
from moescope.exchange.presence import TOKEN, read_notice
from tests.support.agent import MOESCOPE, eventually, process, running_agent
from tests.support.checks import save, trained_model
from tests.support.commands import DEMO, moescope, reported

_OWN_NETWORK = ["unshare", "--map-root-user", "--net"]


def test_a_demo_that_others_can_reach_keeps_its_token_out_of_the_log(folder):
    if subprocess.run([*_OWN_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace")
    command = [*_OWN_NETWORK, *MOESCOPE, "demo", "--dir", folder.root, "--listen", "0.0.0.0:9663"]
    with process(command, stdout=subprocess.PIPE, text=True) as demo:
        said = "".join(demo.stdout.readline() for _ in range(3))
        assert str(folder.agent / TOKEN) in said and read_notice(folder, TOKEN) not in said


def test_the_check_command_names_the_expert_that_the_demo_has_broken(folder, tmp_path):
    with running_agent(folder, command="demo", stdout=subprocess.DEVNULL) as agent:
        eventually(lambda: moescope("check", "--dir", folder.root, "-o", tmp_path / "good.npz").out.startswith("same"))
        agent.write("PUT", "/api/v1/demo", {"injected": True, "kind": "expert"})
        eventually(lambda: moescope("check", "--dir", folder.root).status == 1)
        found = moescope("check", "--dir", folder.root, "--against", tmp_path / "good.npz")
        assert found.status == 1 and "layer 8, in the tokens of expert 5" in found.out


def test_the_two_traces_of_the_demo_can_be_compared_by_their_loss():
    report = reported(DEMO.with_name("granite-expert.npz"), "--baseline", DEMO, "--require-perplexity")
    assert report["perplexity"]["before"] == pytest.approx(20.45, abs=0.01)


@pytest.mark.slow
def test_a_fault_in_a_real_model_is_found_by_a_check_and_healed(folder, tmp_path):
    save(trained_model(), tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").write_text("{% for own in messages %}{{ own.content }}{% endfor %}")
    with running_agent(folder, "--model", tmp_path / "model", command="demo", stdout=subprocess.DEVNULL) as agent:

        def checked(verdict):
            if agent.process.poll() is not None:
                pytest.fail("the demo has ended")
            engines = agent.get("/api/v1/status").json()["engines"]
            return (
                engines and (check := engines[0]["check"]) and check["worst"]["verdict"] in verdict and check["worst"]
            )

        eventually(lambda: checked(["same"]), 180)
        agent.write("PUT", "/api/v1/demo", {"injected": True, "kind": "collapse"})
        assert eventually(lambda: checked(FAILING))["layer"] == 2
        agent.write("PUT", "/api/v1/demo", {"injected": False})
        eventually(lambda: checked(["same"]))
