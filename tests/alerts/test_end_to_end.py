import re

import pytest
import torch

import moescope
from alerts.__main__ import RULES
from tests.support.agent import eventually, running_agent
from tests.support.alertmanager import alertmanager
from tests.support.busy import random_prompts, repeating
from tests.support.models import tiny_model
from tests.support.prometheus import prometheus, scrape_job

MODEL = 'org/tiny "1.5" %d'  # It has to survive the queries in the annotations.


@pytest.mark.parametrize("hurried", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["hurried", "as shipped"])
def test_a_collapse_in_a_live_model_reaches_a_webhook_as_firing_then_as_resolved(
    hurried, folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("MOESCOPE_MODEL", MODEL)
    for path in RULES.iterdir():
        text = path.read_text()
        (tmp_path / f"{path.stem}.rules").write_text(re.sub(r"for: [12]m\n", "for: 3s\n", text) if hurried else text)
    model = tiny_model(num_local_experts=16)
    router = next(weight for name, weight in model.named_parameters() if "layers.1." in name and "router" in name)
    healthy = router.detach().clone()
    with (
        running_agent(folder) as agent,
        alertmanager(tmp_path, wait="1s" if hurried else None) as (url, received),
        prometheus(
            tmp_path,
            [scrape_job("moescope", agent.url)],
            "500ms" if hurried else "15s",
            rule_files=["*.rules"],
            alerting={"alertmanagers": [{"static_configs": [{"targets": [url.removeprefix("http://")]}]}]},
        ) as query,
        moescope.attach(model, folder.root),
        repeating(random_prompts(model), pause=0.1),
        torch.no_grad(),
    ):
        eventually(lambda: query('moe_condition{condition="router_collapse"} == 0'))
        assert not query("ALERTS") and not received

        router.zero_()
        (firing,) = eventually(lambda: list(received["webhook"]), 200)[0]["alerts"]
        router.copy_(healthy)
        eventually(lambda: agent.value("moe_condition", condition="router_collapse") == 0)
        eventually(lambda: received["webhook"][-1]["status"] == "resolved", 300)
        eventually(lambda: received["pagerduty"][-1]["event_action"] == "resolve")
        ((info, _),) = agent.series("moe_model_info")

    address = agent.url.removeprefix("http://")
    assert firing["labels"] == {"alertname": "MoeRouterCollapse", "model": MODEL, "severity": "critical"}
    assert firing["annotations"]["summary"] == f"Router collapse: 100% of the pods of {MODEL}"
    assert f"Pods: {address}. Checkpoint {info['checkpoint']}: 1 affected." in firing["annotations"]["description"]
    assert firing["annotations"]["next_step"] == f"On {address}: moescope status"
    assert firing["status"] == "firing" and received["pagerduty"][0]["event_action"] == "trigger"
    assert len({body["dedup_key"] for body in received["pagerduty"]}) == 1
    assert not received["slack"]
