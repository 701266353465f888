"""The image and the chart under a real kubelet, from the install to the uninstall. Emulation makes each step slow."""

import json
import os
import time

import pytest

from tests.support import prometheus
from tests.support.agent import eventually
from tests.support.kube import CHART, ENGINE, Refused, deployment, program, render, scrape_jobs
from tests.support.node import PROXY, node

SECONDS = 900  # for any one step
LABEL = {"moescope.io/inject": "true"}
VALUES = {
    "image": {"repository": "localhost/moescope", "tag": "test"},
    "namespaces": ["default"],
    "steering": True,
    # The node's one CPU has to hold the webhook and two sidecars.
    "webhook": {"replicas": 1, "timeoutSeconds": 30},
    "sidecar": {"cpu": "400m"},
}


def workload(program, labels=None):
    manifest = deployment(
        "engine",
        {"team": "search"} | (labels or {}),
        {"moescope.io/pythonpath": "/share/python"},
        image="localhost/engine:test",
        command=["python", "-c", program],
        args=[],
        resources={},
        volumeMounts=[{"name": "share", "mountPath": "/share", "readOnly": True}],
    )
    spec = manifest["spec"]["template"]["spec"]
    spec["volumes"] = [{"name": "share", "hostPath": {"path": "/share"}}]
    spec["terminationGracePeriodSeconds"] = 120
    return manifest


class Operator:
    """What someone does with kubectl."""

    def __init__(self, cluster):
        self.kubectl, self._get = cluster.kubectl, cluster.get

    def until(self, check):
        """Asks rarely, since the guest needs the processor."""
        return eventually(lambda: time.sleep(3) or check(), SECONDS)

    def pods(self, selector):
        return (self._get("default", "pods", "-l", selector) or {"items": []})["items"]

    def roll_out(self, template):
        """The one pod that is left once the Deployment has this change."""
        self.kubectl("patch", "deploy/engine", "-p", json.dumps({"spec": {"template": template}}))
        self.kubectl("rollout", "status", "deploy/engine", f"--timeout={SECONDS}s")
        self.until(lambda: len(self.pods("app=engine")) == 1)
        return self.pods("app=engine")[0]

    def in_sidecar(self, *command):
        return self.kubectl("exec", "deploy/engine", "-c", "moescope", "--", *command)


def sidecar_status(pod):
    return next(status for status in pod["status"]["initContainerStatuses"] if status["name"] == "moescope")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_install_label_scrape_steer_roll_out_run_a_job_and_uninstall(tmp_path, monkeypatch):
    # Debian's build has no Kubernetes discovery.
    monkeypatch.setenv("PATH", os.path.dirname(program("prometheus")), prepend=os.pathsep)
    # A container's first process has no default handler, and the model must leave the processor to the others.
    engine = "import os, signal; signal.signal(15, lambda *_: os._exit(0))" + ENGINE.replace("0.05", "2")
    with node(tmp_path) as cluster:
        operator = Operator(cluster)
        install = "install", "moescope", CHART, "--create-namespace", "--wait", f"--timeout={SECONDS}s", "-f-"
        cluster.helm(*install, text=json.dumps(VALUES))
        operator.kubectl("create", "-f-", objects=[workload(engine)])
        first = operator.roll_out({"metadata": {"labels": LABEL}})

        monitors = [found for found in render() if found["kind"] == "PodMonitor"]
        jobs = [job | {"proxy_url": PROXY} for monitor in monitors for job in scrape_jobs(monitor, cluster.config)]
        with prometheus.prometheus(tmp_path, jobs, "20s") as query:

            def scraped(expression, pod):
                labels = pod["metadata"]["labels"]
                wanted = {"pod": pod["metadata"]["name"], "revision": labels["pod-template-hash"], "team": "search"}
                return operator.until(
                    lambda: [value for own, value in query(expression) if own.items() > wanted.items()]
                )

            assert len(scraped("moe_expert_routes_total", first)) == 2 * 8
            assert scraped("moe_gpu_temperature_celsius", first) == [61, 61]
            (endpoints,) = cluster.get("default", "endpointslices", "-lkubernetes.io/service-name=moescope-peers")[
                "items"
            ]
            assert [endpoint["addresses"] for endpoint in endpoints["endpoints"]] == [[first["status"]["podIP"]]]

            operator.in_sidecar("rebalance", "--tau", "1.2")
            scraped("moe_router_temperature > 1.1", first)
            with pytest.raises(Refused, match="run it on your machine"):
                operator.in_sidecar("python", "-c", "b'x' * 400_000_000")
            assert sidecar_status(operator.pods("app=engine")[0])["restartCount"] == 0

            second = operator.roll_out({"metadata": {"annotations": {"restarted": "once"}}})
            scraped("moe_tokens_total", second)

        template = workload("pass", LABEL | {"app": "batch"})["spec"]["template"]
        template["spec"]["restartPolicy"] = "Never"
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "batch"}, "spec": {"template": template}}
        operator.kubectl("create", "-f-", objects=[job])
        operator.kubectl("wait", "job/batch", "--for=condition=Complete", f"--timeout={SECONDS}s")
        # Its sidecar was stopped just after its start. One that ignored that would be killed, with status 137.
        assert sidecar_status(operator.pods("app=batch")[0])["state"]["terminated"]["exitCode"] == 0

        cluster.helm("uninstall", "moescope", "--wait", f"--timeout={SECONDS}s")
        (survivor,) = operator.pods("app=engine")
        assert (survivor["status"]["containerStatuses"][0]["restartCount"], survivor["status"]["phase"]) == (
            0,
            "Running",
        )
        assert "initContainers" not in operator.roll_out({"metadata": {"annotations": {"restarted": "twice"}}})["spec"]
