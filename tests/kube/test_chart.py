"""The chart, rendered and then against a real API server."""

import json
import os
import shutil
import ssl

import httpx
import pytest
import yaml

import moescope
from alerts.__main__ import files
from helm import schema
from moescope.kube.manifests import rewrite
from moescope.kube.sidecar import STOPPABLE, Options
from moescope.settings.sources import load_settings
from tests.support import prometheus
from tests.support.agent import eventually
from tests.support.kube import CHART, IMAGE, Refused, deployment, program, render, run, scrape_jobs

LABEL = {"moescope.io/inject": "true"}
SCENARIOS = [CHART / "values.yaml", CHART / "values-closed-loop.yaml", *sorted(CHART.glob("ci/*.yaml"))]


def of_kind(objects, kind):
    return [found for found in objects if found["kind"] == kind]


def webhook_options(objects):
    for found in of_kind(objects, "Deployment"):
        for argument in found["spec"]["template"]["spec"]["containers"][0]["args"]:
            if argument.startswith("--options="):
                return Options(**json.loads(argument.removeprefix("--options=")))
    return None


def test_the_schema_and_the_versions_are_current():
    assert schema.PATH.read_text() == schema.rendered(), "run: python -m helm.schema"
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == moescope.__version__


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("image.repository=", "set image.repository"),
        ("settings.conditions.overflow=5", "overflow"),
        ("settings.condition.overflow=0", "condition"),
        ("settings.auto={everything}", "auto"),
        ("variants.big.settings.profile=strict", "profile"),
        ("settings.check.api_key=s3cret", "api_key"),
        ("variants.big.settings.check.api_key=s3cret", "api_key"),
        ("sidecar.memory=64Mi", "memory"),
        ("baseline=baseline.json", "--set-file"),
        ("bias=bias.json", "--set-file"),
        ("prometheus.rules.disabled={Typo}", "no such alert: Typo"),
        ("image.digest=latest", "digest"),
        ("webhook.existingSecret=mine", "caBundle"),
    ],
)
def test_a_bad_value_stops_the_install(setting, cause):
    with pytest.raises(Refused, match=cause):
        render("--set", setting)


def test_each_variant_becomes_settings_that_the_agent_accepts(tmp_path):
    objects = render("-f", CHART / "ci/everything-values.yaml", values={"variants": {"strict": {"bias": "{}"}}})
    copies = [found for found in objects if found["metadata"]["name"] == "moescope-settings"]
    assert [copy["metadata"]["namespace"] for copy in copies] == ["monitoring", "inference"]
    for name, text in copies[1]["data"].items():
        (tmp_path / name).write_text(text)
    default, strict = (load_settings({}, tmp_path / name) for name in ("default.yaml", "strict.yaml"))
    assert (default.profile, strict.profile) == ("adaptive", "fixed")
    assert default.conditions == strict.conditions
    assert strict.conditions.baseline_tokens == 20_000_000
    assert default.controller.bias_file is None
    assert {strict.baseline.name, strict.controller.bias_file.name} < copies[1]["data"].keys()


def test_the_key_from_a_secret_joins_the_charts_check_settings(tmp_path, monkeypatch):
    objects = render("-f", CHART / "ci/everything-values.yaml")
    settings = next(found for found in objects if found["metadata"]["name"] == "moescope-settings")
    (tmp_path / "default.yaml").write_text(settings["data"]["default.yaml"])
    monkeypatch.setenv("MOESCOPE_CHECK__API_KEY", "12345")
    check = load_settings({}, tmp_path / "default.yaml").check
    assert (check.interval_seconds, check.api_key.get_secret_value()) == (600, "12345")


def test_rules_and_dashboards_are_the_repositorys_own_and_pass_promtool(tmp_path):
    objects = render("--set=prometheus.rules.runbookBase=https://example.com/books/")
    (rule,) = of_kind(objects, "PrometheusRule")
    sources = [text for _, text in sorted(files("https://example.com/books").items())]
    assert rule["spec"]["groups"] == [group for text in sources for group in yaml.safe_load(text)["groups"]]
    assert rule["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rule["spec"]))
    assert "SUCCESS" in run(prometheus.program("promtool"), "check", "rules", tmp_path / "rules.yaml")
    maps = [found for found in objects if found["metadata"]["labels"].get("grafana_dashboard") == "1"]
    texts = {text for found in maps for text in found["data"].values()}
    assert texts == {path.read_text() for path in CHART.glob("dashboards/*.json")} != set()


def test_by_default_an_alert_links_to_a_page_of_prometheus_that_has_its_runbook(tmp_path):
    (rule,) = of_kind(render("--set=prometheus.rules.labels.service=chat"), "PrometheusRule")
    alerts = [each for group in rule["spec"]["groups"] for each in group["rules"] if "alert" in each]
    always = [each | {"expr": "vector(1)"} for each in alerts]
    (tmp_path / "all.rules").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": always}]}))
    with prometheus.prometheus(tmp_path, [], rule_files=["all.rules"]) as query:
        raised = eventually(lambda: httpx.get(f"{query.url}/api/v1/alerts", trust_env=False).json()["data"]["alerts"])
        for alert in raised:
            name, annotations = alert["labels"]["alertname"], alert["annotations"]
            assert annotations["runbook"] == (CHART / f"runbooks/{name}.md").read_text()
            assert annotations["runbook_url"] == f"{query.url}/alerts?search={name}"
            assert alert["labels"]["service"] == "chat"


@pytest.mark.parametrize("link", ["rules", "dashboards"])
def test_a_link_that_was_checked_out_as_a_plain_file_stops_the_install(tmp_path, link):
    chart = shutil.copytree(CHART, tmp_path / "chart", ignore=lambda folder, _: [link])
    (chart / link).write_text(os.readlink(CHART / link))
    with pytest.raises(Refused, match=f"`{link}` must be a symbolic link"):
        run(program("helm"), "template", chart, IMAGE, "--kube-version=1.34.0", "--set=prometheus.operator=true")


def test_openshift_and_istio_are_recognised_by_their_apis():
    apis = "-a", "security.openshift.io/v1", "-a", "security.istio.io/v1beta1"
    objects = render(*apis, values={"namespaces": ["inference"]})
    for kind, count in (("PodMonitor", 2), ("PrometheusRule", 1)):
        assert [found["metadata"]["namespace"] for found in of_kind(objects, kind)].count("inference") == count
    assert not any("namespaceSelector" in found["spec"] for found in of_kind(objects, "PodMonitor"))
    assert (webhook_options(objects).user, webhook_options(objects).istio) == (None, True)
    assert "runAsUser" not in json.dumps(of_kind(objects, "Deployment"))
    assert of_kind(objects, "MutatingWebhookConfiguration")[0]["metadata"]["name"] < "istio"


def test_the_charts_own_pods_start_as_the_sidecar_does():
    pods = [found["spec"]["template"] for found in of_kind(render("--set=demo.enabled=true"), "Deployment")]
    assert [pod["spec"]["containers"][0]["command"] for pod in pods] == [STOPPABLE, STOPPABLE]


def test_the_network_policy_closes_the_agents_port_and_no_other():
    (policy,) = of_kind(render("--set=networkPolicy.enabled=true"), "NetworkPolicy")
    (anyone,) = [rule for rule in policy["spec"]["ingress"] if "from" not in rule]
    spans = [range(span["port"], span["endPort"] + 1) for span in anyone["ports"] if span["protocol"] == "TCP"]
    assert set(range(1, 65536)).difference(*spans) == {9663}
    assert {"podSelector": {"matchLabels": LABEL}} in policy["spec"]["ingress"][0]["from"]  # its peers


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda path: path.stem)
def test_every_scenario_and_the_pods_that_it_injects_pass_strict_validation(cluster, crds, scenario):
    objects = render("-f", scenario)
    options = webhook_options(objects) or Options("moescope:1", scrape_annotations=True)
    engine = deployment()
    engine["metadata"]["namespace"] = "inference"
    objects.append(yaml.safe_load(rewrite(json.dumps(engine), options)[0]))
    said = cluster.kubectl(
        "create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f-", objects=objects
    )
    assert said.count("server dry run") == len(objects)


def test_install_inject_upgrade_and_uninstall(cluster, crds):
    def secrets():
        found = cluster.get("monitoring", "secrets,mutatingwebhookconfigurations", "-lapp.kubernetes.io/name=moescope")
        return [item.get("data") or item["webhooks"][0]["clientConfig"]["caBundle"] for item in found["items"]]

    assert "moescope.io/inject" in cluster.install()
    with cluster.webhook() as url:
        trust = ssl.create_default_context(cafile=cluster.home / "ca.crt")
        assert httpx.post(url, content=b"[]", verify=trust, trust_env=False).status_code == 400
        injected = cluster.pod_of("elsewhere", deployment("labelled", LABEL))
        untouched = [cluster.pod_of("elsewhere", deployment("unlabelled"))]
        # The namespace is not listed, so the webhook gives it the Service and a token of its own.
        own_token = eventually(lambda: cluster.get("elsewhere", "secret/moescope-token"))["data"]
        assert own_token["token"] and own_token not in secrets()
        peers = cluster.get("elsewhere", "service/moescope-peers")["spec"]
        assert peers["publishNotReadyAddresses"] and peers["selector"].items() < injected["metadata"]["labels"].items()
        assert cluster.get("default", "service/moescope-peers") is None  # It had only a dry run.
        with pytest.raises(Refused, match="orbidden"):
            cluster.kubectl("get", "secret/moescope-webhook", "--as=system:serviceaccount:monitoring:moescope-webhook")
    untouched.append(cluster.pod_of("elsewhere", deployment("webhook-down", LABEL)))

    # The namespace enforces `restricted`, so the pod exists only because what was added passes it.
    assert [container["name"] for container in injected["spec"]["initContainers"]] == ["moescope-hook", "moescope"]
    assert injected["status"]["qosClass"] == "Guaranteed"
    assert "prometheus.io/scrape" not in injected["metadata"]["annotations"]
    assert not peers["selector"].items() & untouched[1]["metadata"]["labels"].items()
    assert untouched[0]["spec"] == untouched[1]["spec"]
    assert "moescope" not in json.dumps(untouched[0]["spec"])

    before = secrets()
    cluster.install(namespaces=["inference"], settings={"profile": "fixed"})
    assert cluster.get("inference", "service/moescope-peers")["spec"]["clusterIP"] == "None"
    assert secrets() == before
    assert cluster.get("inference", "secret/moescope-token")["data"] in before
    assert "fixed" in cluster.get("inference", "configmap/moescope-settings")["data"]["default.yaml"]

    cluster.helm("uninstall", "moescope")
    kinds = "configmaps,secrets,services,deployments,podmonitors,prometheusrules,mutatingwebhookconfigurations"
    kinds += ",serviceaccounts,clusterroles,clusterrolebindings,poddisruptionbudgets"
    eventually(lambda: cluster.kubectl("get", kinds, "-A", "-oname", "-lapp.kubernetes.io/name=moescope") == "")


def test_monitors_take_the_labels_that_the_clusters_prometheus_selects(cluster, crds):
    # Only the selectors matter here, so this CRD stands in for the operator's.
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "prometheuses.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": "Prometheus", "plural": "prometheuses"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": anything}],
        },
    }
    spec = {"podMonitorSelector": {"matchLabels": {"release": "kps"}}, "ruleSelector": {}}
    server = {"apiVersion": "monitoring.coreos.com/v1", "kind": "Prometheus", "metadata": {"name": "p"}, "spec": spec}
    cluster.kubectl("create", "-f-", objects=[definition])
    eventually(lambda: cluster.kubectl("create", "-n", "elsewhere", "-f-", objects=[server]))
    cluster.install()
    assert len(cluster.get("monitoring", "podmonitors,prometheusrules", "-lrelease=kps")["items"]) == 3


def test_prometheus_labels_both_endpoints_of_running_pods_and_one_target_for_an_uninjected_one(
    cluster, tmp_path, monkeypatch
):
    # Debian's build has no Kubernetes discovery.
    monkeypatch.setenv("PATH", os.path.dirname(program("prometheus")), prepend=os.pathsep)
    port = cluster.agent_port
    options = Options("moescope:1", port=port)

    def injected(labels):
        return yaml.safe_load(rewrite(json.dumps(deployment(labels=labels)), options)[0])

    group = {"leaderworkerset.sigs.k8s.io/template-revision-hash": "group", "controller-revision-hash": "own"}
    manifests = {
        "plain": injected({"pod-template-hash": "abc", "team": "search"}),
        "chosen": injected({"moescope.io/experts": "true"} | group),
        "downloading": injected({}),
        "missed": deployment(labels=LABEL | {"team": "ads"}, ports=[{"containerPort": 8000}, {"containerPort": 8001}]),
    }
    for name, manifest in manifests.items():
        pod = {"apiVersion": "v1", "kind": "Pod", **manifest["spec"]["template"]}
        pod["metadata"]["name"] = name
        cluster.kubectl("create", "-f-", objects=[pod])
        status = json.dumps(
            {"status": {"phase": "Pending" if name == "downloading" else "Running", "podIP": "127.0.0.1"}}
        )
        cluster.kubectl("patch", "pod", name, "--subresource=status", "-p", status)
    monitors = of_kind(render(f"--set=sidecar.port={port},prometheus.experts.pods=labelled"), "PodMonitor")
    jobs = [job for monitor in monitors for job in scrape_jobs(monitor, cluster.config)]
    expected = [
        ("moescope", "chosen", "group", None, f"http://127.0.0.1:{port}/metrics"),
        ("moescope", "plain", "abc", "search", f"http://127.0.0.1:{port}/metrics"),
        ("moescope-experts", "chosen", "group", None, f"http://127.0.0.1:{port}/metrics/experts"),
        ("moescope-uninjected", "missed", None, "ads", f"http://127.0.0.1:{port}/metrics"),
    ]
    with prometheus.prometheus(tmp_path, jobs) as query:

        def all_found():
            targets = httpx.get(f"{query.url}/api/v1/targets", trust_env=False).json()["data"]["activeTargets"]
            names = ("job", "pod", "revision", "team")
            assert sorted((*map(t["labels"].get, names), t["scrapeUrl"]) for t in targets) == expected
            return True

        eventually(all_found)
