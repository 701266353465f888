"""The containers of a Pod that the real webhook injected, run as local processes under the Pod's users."""

import base64
import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.agent import RunningAgent, eventually, free_port
from tests.support.kube import ENGINE, deployment, render
from tests.support.kubelet import Image, Kubelet, image_without_moescope
from tests.support.nvml import FakeNvml
from tests.support.rigs import RIGS, in_rig


@contextlib.contextmanager
def running(cluster, home, name, image, command):
    with cluster.webhook():
        manifest = deployment(name, {"moescope.io/inject": "true"}, command=list(map(str, command)), args=[])
        pod = cluster.pod_of("inference", manifest)
    url = f"http://127.0.0.1:{cluster.agent_port}"
    with Kubelet(cluster, pod, home, image) as kubelet, httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        kubelet.start()
        token = base64.b64decode(cluster.get("monitoring", "secret/moescope-token")["data"]["token"]).decode()
        yield kubelet, RunningAgent(kubelet.processes["moescope"], url, token, http), pod["metadata"]["name"]


def tau(agent):
    return agent.value("moe_router_temperature", stat="max")


def token_works(agent):
    return agent.write("PUT", "/api/v1/control/freeze", {"frozen": False}).status_code != 401


def in_sidecar(kubelet, *command):
    done = kubelet.exec("moescope", *command)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_injected_pod_from_its_start_to_the_uninstall(cluster, tmp_path):
    # The pod's namespace is not listed yet, so it starts with no ConfigMap, and not with the release's token.
    cluster.install(steering=True, settings={"conditions": {"overflow": 0.25}, "controller": {"tau": 3}})
    engine = [sys.executable, "-c", ENGINE]
    nvml, image = FakeNvml(tmp_path / "driver", gpus=2), image_without_moescope()
    image = Image([*image.paths, tmp_path / "driver"], image.env | nvml.env, image.hidden)
    with running(cluster, tmp_path / "pod", "engine", image, engine) as (kubelet, agent, name):
        assert "No module named 'moescope'" in kubelet.exec("vllm", "python", "-I", "-c", "import moescope").stderr
        eventually(lambda: agent.value("moe_tokens_total", layer="1", engine=name), 180)
        assert agent.counts().shape == (2, 8)
        assert ({"name": "overflow"}, 0.25) in agent.series("moe_threshold")
        assert tau(agent) == 1
        assert not token_works(agent)

        # Only the engine's container has NVML. From here on it hangs, and all that follows needs the engine's steps.
        eventually(lambda: len(agent.series("moe_gpu_temperature_celsius")) == 2)
        nvml.set(hang=1)

        eventually(lambda: agent.value("moe_baseline_ready"))
        in_sidecar(kubelet, "moescope", "baseline", "export", "/var/lib/moescope/exported.json")
        in_sidecar(kubelet, "rebalance", "--tau", "1.2")
        eventually(lambda: tau(agent) == pytest.approx(1.2))

        # The agent dies; its container, the person's change and the journal do not.
        processes = psutil.Process(agent.process.pid).children(recursive=True)
        assert [process.uids().real for process in processes] == [65532] * 3  # the shell, the supervisor and the agent
        processes[-1].kill()
        eventually(lambda: tau(agent) == pytest.approx(1.2))
        assert agent.process.poll() is None
        assert agent.value("moe_baseline_ready")
        assert "1.2" in json.dumps(agent.get("/api/v1/control").json()["engines"][0]["journal"])
        in_sidecar(kubelet, "rebalance", "--reset")

        baseline = (kubelet.volume("moescope-state") / "exported.json").read_text()
        settings = {"auto": ["tau"], "controller": {"tau": 1.5}}
        cluster.install(steering=True, namespaces=["inference"], settings=settings, baseline=baseline)
        kubelet.sync()
        eventually(lambda: tau(agent) == 1.5 and agent.value("moe_baseline_pinned"))
        assert agent.value("moe_controller_frozen") == 0
        eventually(lambda: token_works(agent))

        (kubelet.volume("moescope-settings") / "default.yaml").write_text("profile: misspelt")
        eventually(lambda: agent.value("moe_agent_settings_valid") == 0)
        assert tau(agent) == 1.5

        cluster.helm("uninstall", "moescope")
        kubelet.sync()
        eventually(lambda: tau(agent) == 1 and agent.value("moe_controller_frozen"))
        assert not token_works(agent)

        eventually(lambda: "has not returned" in str(agent.get("/api/v1/status").json()["gpu_problem"]))
        assert not agent.series("moe_gpu_temperature_celsius")
        tokens = agent.value("moe_tokens_total", layer="1")
        eventually(lambda: agent.value("moe_tokens_total", layer="1") > tokens)


def test_the_demo_pod_serves_metrics_without_a_gpu_and_without_a_warning(tmp_path, capfd):
    port = free_port()
    objects = render(values={"demo": {"enabled": True}, "sidecar": {"host": "127.0.0.1", "port": port}})
    (pod,) = [found["spec"]["template"] for found in objects if found["metadata"]["name"] == "moescope-demo"]
    with Kubelet(None, pod, tmp_path, None) as kubelet:
        kubelet.start()
        eventually(lambda: "moe_elbi{" in httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text)
    assert "WARNING" not in capfd.readouterr().err


@pytest.mark.rig
@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_vllm_server_that_lacks_moescope_is_watched_and_steered(cluster, tmp_path):
    from tests.support.vllm import NAME, Server, prompts, reference_counts, tiny_checkpoint

    model, port = tiny_checkpoint(tmp_path / "model"), free_port()
    for path in (tmp_path / "model").iterdir():
        path.chmod(0o644)
    command = in_rig(
        "vllm", "vllm", "serve", tmp_path / "model", "--served-model-name", NAME, "--host", "127.0.0.1", "--port", port,
        "--dtype", "float32", "--max-model-len", 512, "--kv-cache-memory-bytes", 1 << 29, "--enforce-eager",
        "--enable-prompt-tokens-details", "--return-tokens-as-token-ids", "--skip-tokenizer-init",
    )  # fmt: skip
    python = (RIGS / "vllm/venv/bin/python").resolve().parents[1]
    env = {"PATH": "/usr/bin:/bin", "HOME": "/dev/shm", "USER": "vllm", "HF_HUB_OFFLINE": "1"}
    cluster.install(steering=True)
    image = Image([RIGS / "vllm", python, tmp_path / "model"], env)
    with (
        running(cluster, tmp_path / "pod", "server", image, command) as (kubelet, agent, _),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http,
    ):
        eventually(lambda: kubelet.processes["vllm"].poll() is not None or http.get("/health").is_success, 900)
        server, asked = Server(http, None), prompts([40, 9])
        expected = reference_counts(model, asked, server.complete_all(asked))
        eventually(lambda: agent.counts().tolist() == expected.tolist())
        assert (kubelet.volume("moescope-exchange") / "ranks/gpus.readings").exists()
        with ThreadPoolExecutor() as pool:
            change = pool.submit(in_sidecar, kubelet, "rebalance", "--tau", "1.2")
            while not change.done():  # an idle engine would answer "pending"
                server.complete(asked[0])
            change.result()
        eventually(lambda: tau(agent) == pytest.approx(1.2))
