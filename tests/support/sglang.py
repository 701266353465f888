"""A real SGLang server, and a tiny checkpoint for it."""

import contextlib
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from tests.support.agent import eventually
from tests.support.models import tiny_model
from tests.support.rigs import RIGS, ROOT, in_rig, plugin_path, process_group

NAME = "served"
RELEASES = ["0.5.18", "0.5.19", "0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1"]
NEWEST, OLDER = RELEASES[-1], [pytest.param(release, marks=pytest.mark.slow) for release in RELEASES[:-1]]
ON_A_CPU = (
    "--served-model-name", NAME, "--host", "127.0.0.1", "--device", "cpu", "--attention-backend", "torch_native",
    "--dtype", "float32", "--max-total-tokens", 4096, "--max-running-requests", 16, "--chunked-prefill-size", 64,
    "--grammar-backend", "none",
)  # fmt: skip


def in_release(release, *command):
    """As `in_rig`. Only the newest release's rig is ever required."""
    rig = "sglang" if release == NEWEST else f"sglang-{release}"
    if release != NEWEST and not (RIGS / rig / f"ready-{release}").exists():
        pytest.skip(f"no rig of SGLang {release}; build it with tests/rigs/sglang {RIGS / rig} {release}")
    return in_rig(rig, *command)


def tiny_checkpoint(path, family="qwen3_moe", seed=0):
    """Saves a model of 4 layers with 8 experts. SGLang's balancer can move those of the default family."""
    sizes = {"hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 64, "num_hidden_layers": 4}
    model = tiny_model(family, seed, **sizes, norm_topk_prob=True)
    model.save_pretrained(path)
    return model


def free_ports():
    """The first of a run, since SGLang derives others from it. They lie below those that the system hands out."""
    while True:
        first = random.SystemRandom().randrange(10000, 20000)
        with contextlib.suppress(OSError):
            for port in range(first, first + 256):
                socket.create_server(("127.0.0.1", port)).close()
            return first


@dataclass
class Server:
    http: httpx.Client
    log: Path
    pid: int

    def complete(self, prompt, tokens=6, **options):
        """Greedy. The new tokens, their log-probabilities, and how many of the prompt's came from the prefix cache."""
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        answer = self.http.post(
            "/generate", json={"input_ids": prompt, "sampling_params": sampling, "return_logprob": True} | options
        )
        assert answer.is_success, answer.text
        meta = answer.json()["meta_info"]
        return answer.json()["output_ids"], [entry[0] for entry in meta["output_token_logprobs"]], meta["cached_tokens"]

    def complete_all(self, prompts, tokens=4):
        """The new tokens of concurrent requests, each of another length so that the batch keeps changing."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            return [new for new, _, _ in pool.map(self.complete, prompts, range(tokens, tokens + len(prompts)))]


def environment(home, folder=None, **variables):
    """The plugin is always installed; `folder` is what switches it on."""
    kernel = home / "site" / "cpu_experts-0.dist-info"
    kernel.mkdir(parents=True, exist_ok=True)
    (kernel / "METADATA").write_text("Name: cpu-experts\nVersion: 0\n")
    (kernel / "entry_points.txt").write_text(
        "[sglang.srt.plugins]\nexperts = tests.support.sglang_cpu_experts:install\n"
        "faults = tests.support.engine_faults:in_sglang\n"
    )
    own = {
        "PYTHONPATH": f"{plugin_path(home / 'site')}{os.pathsep}{ROOT}",
        "HF_HUB_OFFLINE": 1,
        "TORCH_COMPILE_DISABLE": 1,  # SGLang would spend half a minute on a few small helpers.
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",  # Only checked for its length, without AMX.
        "SGLANG_PLUGINS": "moescope",
    }
    own |= {"MOESCOPE_DIR": folder.root} if folder else {}
    return os.environ | {name: str(value) for name, value in (own | variables).items()}


@contextlib.contextmanager
def launched(home, model, *arguments, folder=None, release=NEWEST, tokenizer=False, **variables):
    """Yields a function that waits for the server, since the nodes of one engine have to start together."""
    port, log = free_ports(), home / "sglang.log"
    launch = ["python", "-m", "sglang.launch_server", "--model-path", model, "--port", port, "--sleep-on-idle"]
    command = in_release(release, *launch, *ON_A_CPU, *["--skip-tokenizer-init"] * (not tokenizer), *arguments)
    if release != NEWEST:  # It wants exactly one entry for each tensor-parallel rank.
        ranks = arguments[arguments.index("--tp-size") + 1] if "--tp-size" in arguments else 1
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * ranks)
        command.append("--disable-overlap-schedule")  # Otherwise each request is routed for one token more.
    if {"--ep-size", "--attn-dp-size"} & set(arguments):
        variables["SGLANG_PLUGINS"] = "moescope,experts"
    with (
        process_group(command, log, environment(home, folder, **variables)) as child,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http,
    ):

        def ready():
            if child.poll() is not None:
                raise RuntimeError(f"SGLang exited:\n{log.read_text()[-6000:]}")
            return "fired up" in log.read_text() and Server(http, log, child.pid)

        yield lambda: eventually(ready, 550)
