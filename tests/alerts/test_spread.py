import re

from prometheus_client import CollectorRegistry, Gauge, MetricsHandler

from alerts.__main__ import files
from tests.support.agent import eventually
from tests.support.alertmanager import alertmanager, serving
from tests.support.prometheus import prometheus, scrape_job

PODS = 200


def test_a_fault_that_paged_for_one_pod_opens_a_new_incident_when_it_reaches_all_200(tmp_path):
    for name in ("routing", "spread"):
        hurried = re.sub(r"(for:|offset) ([12])m\b", r"\1 \2s", files()[f"{name}.yaml"])
        (tmp_path / f"{name}.rules").write_text(hurried)
    registry, labels = CollectorRegistry(), ["namespace", "pod", "instance", "revision", "team", "model"]
    ranks = Gauge("moe_ranks", "", labels, registry=registry)
    condition = Gauge("moe_condition", "", [*labels, "condition", "severity"], registry=registry)
    pods = [("prod", f"p{number}", f"p{number}:9663", "abc", "search", "m") for number in range(PODS)]
    for pod in pods:
        ranks.labels(*pod).set(8)

    def collapse(some):
        for pod in some:
            condition.labels(*pod, "router_collapse", "critical").set(1)

    with (
        serving(MetricsHandler.factory(registry)) as fleet,
        alertmanager(tmp_path, wait="1s") as (url, received),
        prometheus(
            tmp_path,
            [scrape_job("moescope", fleet) | {"honor_labels": True}],
            rule_files=["*.rules"],
            alerting={"alertmanagers": [{"static_configs": [{"targets": [url.removeprefix("http://")]}]}]},
        ),
    ):

        def incidents(count):
            found = {body["dedup_key"]: body["payload"]["summary"] for body in reversed(received["pagerduty"])}
            assert len(found) == count
            return sorted(found.values())

        collapse(pods[:1])
        first = "Router collapse: 0.5% of the pods of m, in revision abc"
        assert eventually(lambda: incidents(1)) == [first]
        collapse(pods)
        assert eventually(lambda: incidents(2)) == ["Fault spreading: 100% of the pods of m", first]
    assert {body["commonLabels"]["team"] for body in received["webhook"]} == {"search"}
