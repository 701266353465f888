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
# A container's first process has no default handler. The model idles without the hook, and is gentle with it.
MODEL = """
import importlib.util, os, signal
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
importlib.util.find_spec("moescope") or signal.pause()
""" + ENGINE.replace("sleep(0.05)", "sleep(2)")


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
    manifest["spec"]["progressDeadlineSeconds"] = 2 * SECONDS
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

    def patch(self, **spec):
        self.kubectl("patch", "deploy/engine", "-p", json.dumps({"spec": spec}))

    def roll_out(self, **spec):
        """The one pod that is left once the Deployment has this change."""
        self.patch(**spec)
        self.kubectl("rollout", "status", "deploy/engine", f"--timeout={SECONDS}s")
        self.until(lambda: len(self.pods("app=engine")) == 1)
        return self.pods("app=engine")[0]

    def in_sidecar(self, *command):
        return self.kubectl("exec", "deploy/engine", "-c", "moescope", "--", *command)


def revision(pod):
    return pod["metadata"]["labels"]["pod-template-hash"]


def sidecar_status(pod):
    return next(status for status in pod["status"]["initContainerStatuses"] if status["name"] == "moescope")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_install_label_scrape_steer_roll_out_run_a_job_and_uninstall(tmp_path, monkeypatch):
    # Debian's build has no Kubernetes discovery.
    monkeypatch.setenv("PATH", os.path.dirname(program("prometheus")), prepend=os.pathsep)
    with node(tmp_path) as cluster:
        operator = Operator(cluster)
        install = "install", "moescope", CHART, "--create-namespace", "--wait", f"--timeout={SECONDS}s", "-f-"
        cluster.helm(*install, text=json.dumps(VALUES))
        operator.kubectl("create", "-f-", objects=[workload(MODEL)])
        first = operator.roll_out(template={"metadata": {"labels": LABEL}})

        monitors = [found for found in render() if found["kind"] == "PodMonitor"]
        jobs = [job | {"proxy_url": PROXY} for monitor in monitors for job in scrape_jobs(monitor, cluster.config)]
        with prometheus.prometheus(tmp_path, jobs, "20s") as query:

            def scraped(expression, pod):
                wanted = {"pod": pod["metadata"]["name"], "revision": revision(pod), "team": "search"}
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

            # The guest has no DNS, so an alias stands in for the Service's name. The old pod stays until it is asked.
            operator.in_sidecar("rebalance", "--freeze")
            alias = {"ip": first["status"]["podIP"], "hostnames": ["moescope-peers.default.svc"]}
            operator.patch(minReadySeconds=SECONDS, template={"spec": {"hostAliases": [alias]}})
            (second,) = operator.until(lambda: operator.pods(f"app=engine,pod-template-hash!={revision(first)}"))
            scraped("moe_controller_frozen == 1", second)
            assert revision(operator.roll_out(minReadySeconds=0)) == revision(second)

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
        assert "initContainers" not in operator.roll_out(template={"spec": {"hostAliases": None}})["spec"]
