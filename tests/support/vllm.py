"""A real `vllm serve`, a tiny checkpoint for it, and what transformers makes of the same tokens."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

from moescope.hook.engines.transformers.layers import find_layers
from tests.support import control
from tests.support.agent import eventually, free_port
from tests.support.models import chosen_ids, count, tiny_model
from tests.support.rigs import RIGS, ROOT, in_rig, plugin_path, process_group

NAME = "served"
PENDING = 3  # the exit status of `rebalance`
# Rigs by their folder. CI builds only the newest.
NEWEST, OLDEST = "vllm", "vllm-0.30.0"
EACH_RIG = [NEWEST, pytest.param(OLDEST, marks=pytest.mark.slow)]
# Unlike --enforce-eager, this leaves vLLM's warm-up requests in.
EAGER = ("--compilation-config", '{"mode": 0}')


def tiny_checkpoint(path, family="granitemoe", **changes):
    """Saves a model of 4 layers with 8 experts, whose heads are of a size that vLLM's CPU attention has."""
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 4, "tie_word_embeddings": True}
    model = tiny_model(family, **sizes | {"head_dim": 32, "attention_multiplier": 0.1} | changes)
    model.save_pretrained(path)
    return model


def prompts(lengths, seed=0, vocabulary=128):
    random = np.random.default_rng(seed)
    return [random.integers(3, vocabulary, length).tolist() for length in lengths]


def reference_counts(model, prompts, outputs):
    """[L, E] by transformers. A request's last token is never fed back, so it is never routed."""
    sequences = [torch.tensor([prompt + output[:-1]]) for prompt, output in zip(prompts, outputs, strict=True)]
    with chosen_ids(model) as calls, torch.no_grad():
        for sequence in sequences:
            model.model(sequence)
    return count(calls, [torch.ones_like(sequence) for sequence in sequences], find_layers(model).model.experts)


@dataclass
class Server:
    http: httpx.Client
    log: Path
    pid: int | None = None

    def complete(self, prompt, tokens=8, **options):
        """The answer to a greedy request, with its `usage`."""
        request = {"model": NAME, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        answer = self.http.post("/v1/completions", json=request | {"return_token_ids": True} | options)
        assert answer.is_success, answer.text
        return answer.json()["choices"][0] | {"usage": answer.json()["usage"]}

    def complete_all(self, prompts, tokens=8):
        """The new tokens of concurrent requests, each of another length so that the batch keeps changing."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = pool.map(self.complete, prompts, range(tokens, tokens + len(prompts)))
            return [answer["token_ids"] for answer in answers]

    def call(self, method, *arguments, **options):
        """Each worker's answer from a method of its own or of tests.support.vllm_spy."""
        request = {"method": method, "args": list(map(str, arguments)), "kwargs": options}
        answer = self.http.post("/collective_rpc", json=request)
        assert answer.is_success, answer.text
        return answer.json()["results"]

    def spied(self):
        """[L, E] since the start, warm-up included. Ranks that hold the same layer must have routed alike."""
        layers = {}
        for worker in self.call("spied_counts"):
            for layer, counts in worker.items():
                assert layers.setdefault(int(layer), counts) == counts
        return np.array([layers[layer] for layer in sorted(layers)])

    @contextlib.contextmanager
    def busy(self, prompt, tokens=16):
        """Keeps a request running all the time."""
        done = threading.Event()

        def ask():
            while not done.is_set():
                self.complete(prompt, tokens)

        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(ask)
            try:
                yield
            finally:
                done.set()
            asking.result()


def in_vllm(rig, *command):
    if rig != NEWEST and not any((RIGS / rig).glob("ready-*")):
        pytest.skip(f"no {rig} rig; build it with tests/rigs/vllm {RIGS / rig} {rig.removeprefix('vllm-')}")
    return in_rig(rig, *command)


def environment(home, folder=None, rig=NEWEST, **variables):
    """The plugin is always installed; `folder` is what switches it on."""
    if not (known := home / "cache/modelinfos").exists():  # vLLM starts a process to work these out.
        (RIGS / rig / "modelinfos").mkdir(exist_ok=True)
        known.parent.mkdir(exist_ok=True)
        known.symlink_to(RIGS / rig / "modelinfos")
    path = os.pathsep.join([plugin_path(home / "site"), str(ROOT)])
    own = {"PYTHONPATH": path, "VLLM_CACHE_ROOT": home / "cache", "HF_HUB_OFFLINE": 1, "VLLM_SERVER_DEV_MODE": 1}
    own |= {"VLLM_CPU_SIM_MULTI_NUMA": 0}  # Once it is set, data-parallel replicas may share a NUMA node.
    own |= {"MOESCOPE_DIR": folder.root} if folder else {}
    return os.environ | {name: str(value) for name, value in (own | variables).items()}


@contextlib.contextmanager
def serving(home, model, *arguments, folder=None, rig=NEWEST, tokenizer=False, **variables):
    port, log = free_port(), home / "vllm.log"
    command = in_vllm(
        rig, "vllm", "serve", model, "--served-model-name", NAME, "--host", "127.0.0.1", "--port", port,
        "--dtype", "float32", "--max-model-len", 512, "--max-num-seqs", 16, "--max-num-batched-tokens", 128,
        "--kv-cache-memory-bytes", 1 << 29, "--enable-prompt-tokens-details", "--return-tokens-as-token-ids",
        *["--skip-tokenizer-init"] * (not tokenizer), "--worker-extension-cls", "tests.support.vllm_spy.Spy",
        *arguments,
    )  # fmt: skip
    if EAGER[1] in arguments:
        variables["TORCHDYNAMO_DISABLE"] = 1  # vLLM would still compile parts of its sampler, for most of a minute.
        if rig == OLDEST:  # In mode 0 it skips the warm-up, without which its later pipeline stages fail.
            command[command.index(EAGER[1])] = '{"mode": 1}'
    with (
        process_group(command, log, environment(home, folder, rig, **variables)) as child,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http,
    ):

        def ready():
            if child.poll() is not None:
                raise RuntimeError(f"vLLM exited:\n{log.read_text()[-6000:]}")
            return http.get("/health").is_success

        eventually(ready, 900)
        yield Server(http, log, child.pid)


def rebalance(folder, *arguments):
    """The real command. Unless told otherwise, it waits as long as a loaded machine may need."""
    patience = () if "--wait" in arguments else ("--wait", 300)
    answer = control.rebalance("--dir", folder.root, *patience, *arguments)
    print(answer.stdout, answer.stderr)
    return answer
