"""A real Kubernetes control plane on 127.0.0.1, with Helm and kubectl. It has no nodes, so pods stay Pending."""

import base64
import contextlib
import json
import os
import re
import secrets
import subprocess
import sys

import pytest
import yaml

from tests.support.agent import eventually, free_port, process
from tests.support.rigs import RIGS, ROOT

CHART = ROOT / "helm" / "moescope"
IMAGE = "--set=image.repository=registry.example.com/moescope"
# A small live model, as the program of an engine's container.
ENGINE = """
import time, torch, transformers, moescope
config = transformers.GraniteMoeConfig(
    vocab_size=512, hidden_size=32, intermediate_size=16, num_hidden_layers=2, num_attention_heads=4,
    num_local_experts=8, num_experts_per_tok=2, initializer_range=0.2,
)
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_config(config).eval()
moescope.attach(model)
with torch.no_grad():
    while True:
        model(torch.randint(512, (4, 128)))
        time.sleep(0.05)
"""


def program(name):
    path = RIGS / "k8s" / "bin" / name
    return str(path) if path.exists() else pytest.skip(f"missing: {name} (run tests/rigs/k8s {RIGS / 'k8s'})")


class Refused(AssertionError):
    pass


def run(*command, text=None):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True)
    if done.returncode:
        raise Refused(done.stderr)
    return done.stdout


def render(*arguments, values=None):
    """The chart's objects as if the Prometheus operator were installed, without a cluster."""
    command = [program("helm"), "template", "moescope", CHART, "-n", "monitoring", "--kube-version=1.34.0", IMAGE]
    text = run(*command, "-a", "monitoring.coreos.com/v1/PodMonitor", "-f-", *arguments, text=json.dumps(values or {}))
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]


def scrape_jobs(monitor, kubeconfig):
    """What the Prometheus operator makes of a PodMonitor."""
    meta = "__meta_kubernetes_"
    for number, endpoint in enumerate(monitor["spec"]["podMetricsEndpoints"]):
        wanted = {"label_" + re.sub(r"\W", "_", k): v for k, v in monitor["spec"]["selector"]["matchLabels"].items()}
        wanted |= {"container_port_name": endpoint["port"]} if "port" in endpoint else {}
        rules = [{"action": "keep", "source_labels": [f"{meta}pod_{k}"], "regex": v} for k, v in wanted.items()]
        copied = {"namespace": "namespace", "pod": "pod_name", "container": "pod_container_name"}
        rules += [{"source_labels": [meta + source], "target_label": name} for name, source in copied.items()]
        rules += [{re.sub("L", "_l", key): value for key, value in rule.items()} for rule in endpoint["relabelings"]]
        yield {
            "job_name": f"{monitor['metadata']['name']}/{number}",
            "metrics_path": endpoint.get("path", "/metrics"),
            "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": str(kubeconfig)}],
            "relabel_configs": rules,
        }


def deployment(name="vllm", labels=None, annotations=None, **engine):
    """A Deployment like the one in vLLM's own guide, made to pass Pod Security `restricted`."""
    container = {
        "name": "vllm",
        "image": "vllm/vllm-openai:v0.36.0",
        "args": ["--model", "ibm-granite/granite-3.1-1b-a400m-instruct"],
        "ports": [{"containerPort": 8000}],
        "resources": {"limits": {"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "1"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    security = {"runAsUser": 2000, "runAsNonRoot": True, "fsGroup": 3000, "seccompProfile": {"type": "RuntimeDefault"}}
    template = {
        "metadata": {"labels": {"app": name} | (labels or {})} | ({"annotations": annotations} if annotations else {}),
        "spec": {
            "securityContext": security,
            "containers": [container | engine],
            "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
        },
    }
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


class Cluster:
    def __init__(self, home):
        self.home = home
        self.config = home / "kubeconfig"
        self.api_port, self.agent_port, self._webhook_port = free_port(), free_port(), free_port()

    def kubectl(self, *arguments, objects=()):
        text = "\n".join(map(json.dumps, objects))
        return run(program("kubectl"), "--kubeconfig", self.config, "--cache-dir", self.home, *arguments, text=text)

    def get(self, namespace, *arguments):
        found = self.kubectl("get", "-n", namespace, "-ojson", "--ignore-not-found", *arguments)
        return json.loads(found) if found else None

    def helm(self, *arguments, text=None):
        cache = f"KUBECACHEDIR={self.home}"
        return run(
            "env", cache, program("helm"), "--kubeconfig", self.config, "-n", "monitoring", *arguments, text=text
        )

    def install(self, **values):
        """Installs or upgrades. Everything listens on 127.0.0.1, and the API server is sent nowhere else."""
        webhook = {"url": f"https://127.0.0.1:{self._webhook_port}/inject", "port": self._webhook_port}
        local = {"sidecar": {"host": "127.0.0.1", "port": self.agent_port}, "webhook": webhook | {"timeoutSeconds": 30}}
        return self.helm("upgrade", "--install", "moescope", CHART, IMAGE, "-f-", text=json.dumps(local | values))

    def pod_of(self, namespace, manifest):
        """The Pod that the real controllers create for a Deployment."""
        self.kubectl("apply", "-n", namespace, "-f-", objects=[manifest])
        selector = f"app={manifest['metadata']['name']}"
        return eventually(lambda: (self.get(namespace, "pods", "-l", selector) or {}).get("items"))[0]

    @contextlib.contextmanager
    def webhook(self):
        """Runs the installed webhook Deployment's command, with the installed certificate and service account."""
        for name, content in self.get("monitoring", "secret/moescope-webhook")["data"].items():
            (self.home / name).write_bytes(base64.b64decode(content))
        (container,) = self.get("monitoring", "deploy/moescope-webhook")["spec"]["template"]["spec"]["containers"]
        account = self.home / "account"
        account.mkdir(exist_ok=True)
        (account / "token").write_text(self.kubectl("create", "token", "-n", "monitoring", "moescope-webhook"))
        (account / "ca.crt").write_bytes((self.home / "certs/apiserver.crt").read_bytes())
        command = container["command"] + container["args"]
        mounts = {"/etc/moescope-tls": self.home, "/var/run/secrets/kubernetes.io/serviceaccount": account}
        for mount, folder in mounts.items():
            command = [part.replace(mount, str(folder)) for part in command]
        command[command.index("python")] = sys.executable
        api = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self.api_port)}
        template = deployment(labels={"moescope.io/inject": "true"})["spec"]["template"]
        trial = {"apiVersion": "v1", "kind": "Pod", **template}
        trial["metadata"]["name"] = "trial"
        with process(command, env=os.environ | api):
            create = ("create", "--dry-run=server", "-ojson", "-f-")
            eventually(lambda: "initContainers" in self.kubectl(*create, objects=[trial]))
            yield f"https://127.0.0.1:{self._webhook_port}"


@contextlib.contextmanager
def control_plane(home):
    """Yields a Cluster with the namespaces monitoring, inference and elsewhere, which enforce `restricted`."""
    cluster, token = Cluster(home), secrets.token_hex()
    port = cluster.api_port
    client, peer, server = (
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        f"https://127.0.0.1:{port}",
    )
    etcd = [
        program("etcd"), f"--data-dir={home}/etcd", f"--listen-client-urls={client}", "--unsafe-no-fsync",
        f"--advertise-client-urls={client}", f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]  # fmt: skip
    api = [
        program("kube-apiserver"), f"--etcd-servers={client}", "--bind-address=127.0.0.1", f"--secure-port={port}",
        "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", f"--cert-dir={home}/certs",
        f"--token-auth-file={home}/tokens.csv", "--authorization-mode=RBAC", f"--service-account-issuer={server}",
        f"--service-account-key-file={home}/sa.key", f"--service-account-signing-key-file={home}/sa.key",
        "--service-cluster-ip-range=10.0.0.0/24", "--disable-admission-plugins=ServiceAccount",
    ]  # fmt: skip
    controllers = [
        program("kube-controller-manager"), f"--kubeconfig={cluster.config}", "--secure-port=0", "--leader-elect=false",
        "--controllers=deployment,replicaset,garbagecollector",
    ]  # fmt: skip
    run("openssl", "genrsa", "-out", home / "sa.key", "2048")
    (home / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    config = {
        "clusters": [{"name": "it", "cluster": {"server": server, "certificate-authority": "certs/apiserver.crt"}}],
        "users": [{"name": "it", "user": {"token": token}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }
    cluster.config.touch(0o600)
    cluster.config.write_text(json.dumps(config))
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    namespaces = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        for name in ("monitoring", "inference", "elsewhere")
    ]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((home / "log").open("w"))

        def start(command):
            # A graceful stop would wait for watches to drain.
            stack.callback(stack.enter_context(process(command, stderr=log)).kill)

        start(etcd)
        start(api)
        eventually(lambda: (home / "certs/apiserver.crt").exists() and cluster.kubectl("get", "--raw=/readyz"), 180)
        start(controllers)
        cluster.kubectl("create", "-f-", objects=namespaces)
        yield cluster
