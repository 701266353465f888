import re
import subprocess

import httpx
import yaml

from alerts.__main__ import files
from tests.support.agent import eventually
from tests.support.alertmanager import EXAMPLE, alertmanager
from tests.support.prometheus import program

SEVERITY = {
    rule["alert"]: rule["labels"]["severity"]
    for text in files().values()
    for rule in yaml.safe_load(text)["groups"][0]["rules"]
    if "alert" in rule
}


def alert(name, namespace, **labels):
    return {
        "labels": {"alertname": name, "severity": SEVERITY[name], "namespace": namespace, **labels},
        "annotations": {"summary": f"{name} in {namespace}", "next_step": "run this", "runbook_url": "read that"},
    }


def test_amtool_accepts_the_example():
    subprocess.run([program("amtool"), "check-config", EXAMPLE], check=True)


def test_the_example_names_only_real_alerts():
    for rule in yaml.safe_load(EXAMPLE.read_text())["inhibit_rules"]:
        for matcher in (*rule["source_matchers"], *rule["target_matchers"]):
            pattern = matcher.split('"')[1]
            assert sum(bool(re.fullmatch(pattern, name)) for name in SEVERITY) == pattern.count("|") + 1, pattern


def test_nothing_inhibits_a_broken_model():
    for rule in yaml.safe_load(EXAMPLE.read_text())["inhibit_rules"]:
        assert not any(re.fullmatch(matcher.split('"')[1], "MoeModelBroken") for matcher in rule["target_matchers"])


def test_critical_pages_warnings_go_to_slack_and_symptoms_go_nowhere(tmp_path):
    gpu = {"instance": "a:9663", "uuid": "GPU-0"}
    # Causes come first, so that the test does not rest on the length of group_wait.
    paged = [alert("MoeNonfiniteLogits", "nan", model="m"), alert("MoeRouterCollapse", "collapse", model="m")]
    paged += [alert("MoeGpuLost", "lost", **gpu), alert("MoeModelBroken", "broken", model="m")]
    posted = [
        alert("MoeHotExpert", "collapse", model="other"),
        alert("MoeHookDown", "collapse", model="m"),
        alert("MoeModelSuspect", "entropy", model="m"),
        alert("MoeEntropyShift", "entropy", model="m"),
        alert("MoeCacheMisses", "cache", model="m"),
        alert("MoeCrossDeviceShare", "links", model="m"),
        alert("MoeGpuEcc", "ecc", instance="b:9663", uuid="GPU-1"),
        alert("MoeGpuThrottled", "lost", instance="c:9663", uuid="GPU-2"),
    ]
    silent = [
        alert("MoeRouterCollapse", "nan", model="m"),
        alert("MoeDeadExperts", "collapse", model="m"),
        alert("MoeEntropyShift", "broken", model="m"),
        alert("MoeDeviceImbalance", "collapse", model="other"),
        alert("MoeEntropyOutlier", "entropy", model="m"),
        alert("MoePcieStall", "cache", model="m"),
        alert("MoeNvlinkSaturated", "links", model="m"),
        alert("MoeGpuXid", "ecc", instance="b:9663", uuid="GPU-1"),
        alert("MoeGpuXid", "lost", **gpu),
        alert("MoeRoutingDrift", "drift", model="m"),
    ]
    last = alert("MoeAgentDown", "last")
    with alertmanager(tmp_path, wait="1s") as (url, received):
        for batch, total in ((paged + posted, len(posted)), (silent, 0), ([last], len(posted) + 1)):
            httpx.post(f"{url}/api/v2/alerts", json=batch, trust_env=False).raise_for_status()
            eventually(lambda total=total: len(received["slack"]) >= total and len(received["pagerduty"]) >= len(paged))
        held = httpx.get(f"{url}/api/v2/alerts", trust_env=False).json()

    def summaries(alerts):
        return sorted(each["annotations"]["summary"] for each in alerts)

    assert summaries(each for each in held if each["status"]["inhibitedBy"]) == summaries(silent[:-1])
    pages = [body["payload"] for body in received["pagerduty"]]
    assert sorted(page["summary"] for page in pages) == summaries(paged)
    assert all(page["custom_details"]["next_step"] == "run this" for page in pages)
    messages = [body["attachments"][0]["text"] for body in received["slack"]]
    assert sorted(text.partition(" (firing)")[0] for text in messages) == summaries([*posted, last])
    assert all("`run this`" in text and "read that" in text for text in messages)
