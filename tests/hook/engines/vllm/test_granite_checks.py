"""Checks of real Granite under `vllm serve`, with every default. With `-s`, the test prints what it measured."""

import time

import pytest

import moescope
from alerts.__main__ import RULES
from moescope.offline.pretrained import load_pretrained
from tests.support.agent import eventually, running_agent
from tests.support.alertmanager import alertmanager
from tests.support.checks import checked, held, latest, with_experts_permuted
from tests.support.models import GRANITE
from tests.support.prometheus import prometheus, scrape_job
from tests.support.vllm import EAGER, serving

pytestmark = [pytest.mark.rig, pytest.mark.granite, pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.fixture
def home(tmp_path):
    """Holds a check that was made in transformers, and a checkpoint whose experts are permuted."""
    model, tokenizer = load_pretrained(GRANITE, "float32", "cpu")
    moescope.check(model, tokenizer).save(tmp_path / "reference.npz")
    with_experts_permuted(model.bfloat16()).save_pretrained(tmp_path / "damaged")
    tokenizer.save_pretrained(tmp_path / "damaged")
    return tmp_path


def test_damage_pages_without_traffic_and_a_rollback_clears_it(home, folder):
    def served(checkpoint):
        return serving(home, checkpoint, *EAGER, "--max-num-batched-tokens", 512, folder=folder, tokenizer=True)

    timing = {"global": {"scrape_interval": "15s", "evaluation_interval": "30s"}}  # as in alerts/prometheus.yaml
    with running_agent(folder) as agent, alertmanager(home) as (url, received):
        alerting = {"alertmanagers": [{"static_configs": [{"targets": [url.removeprefix("http://")]}]}]}
        jobs = [scrape_job("moescope", agent.url)]
        with prometheus(home, jobs, rule_files=[f"{RULES}/*.yaml"], alerting=alerting, **timing):
            with served(GRANITE) as server:
                assert latest(agent)["worst"]["repeated"] == 1
                assert checked("--dir", folder.root, "--against", home / "reference.npz")[1]["verdict"] == "same"
                server.call("scale_expert", 8, 5, 2.0**-20)
                status, report = checked("--dir", folder.root)
                assert (status, report["layer"], report["experts"]) == (1, 8, [5])

            with served(home / "damaged"):
                ready = time.monotonic()
                eventually(lambda: agent.get("/api/v1/gateway").status_code == 503, 600)
                refused = time.monotonic()
                page = eventually(lambda: list(received["pagerduty"]), 600)[0]["payload"]
                print(
                    f"After it was ready: 503 in {refused - ready:.0f} s, a page in {time.monotonic() - ready:.0f} s."
                )
                assert page["summary"].startswith("Model broken")

            with served(GRANITE):
                eventually(lambda: agent.value("moe_check_verdict", verdict="same") == 1, 600)
                assert (held(agent), agent.get("/api/v1/gateway").status_code, agent.counts().sum()) == (set(), 200, 0)
