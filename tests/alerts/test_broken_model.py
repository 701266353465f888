from alerts.__main__ import RULES
from moescope.exchange.writer import RankWriter
from tests.support.agent import eventually, identity, running_agent
from tests.support.alertmanager import alertmanager
from tests.support.prometheus import prometheus, scrape_job
from tests.support.stand_in_vllm import PATIENT, await_verdict, stand_in_vllm

MODEL = 'org/tiny "1.5" %d'  # It has to survive the queries in the annotations.


def test_a_broken_model_without_traffic_pages_with_its_layer_and_gpu(folder, tmp_path):
    writer = RankWriter(folder, identity(range(8), name=MODEL, gpus=("GPU-7",)))
    with (
        running_agent(folder, env=PATIENT) as agent,
        stand_in_vllm(folder, writer) as engine,
        alertmanager(tmp_path, wait="1s") as (url, received),
        prometheus(
            tmp_path,
            [scrape_job("moescope", agent.url)],
            "1s",
            rule_files=[f"{RULES}/*.yaml"],
            alerting={"alertmanagers": [{"static_configs": [{"targets": [url.removeprefix("http://")]}]}]},
        ),
    ):
        await_verdict(agent, "unknown", ask=False)
        engine.damaged_row = 3
        await_verdict(agent, "broken")
        page = eventually(lambda: list(received["pagerduty"]), 200)[0]["payload"]

    address = agent.url.removeprefix("http://")
    assert page["summary"] == f"Model broken: 100% of the pods of {MODEL}"
    assert f"In {address} it starts at layer 3. Ranks: 0. GPUs: GPU-7." in page["custom_details"]["firing"]
    assert page["custom_details"]["next_step"] == f"On {address}: moescope check"
