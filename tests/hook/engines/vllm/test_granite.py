"""Real Granite under a real `vllm serve`. With `-s`, the tests print what they measured."""

import itertools
import json
import math
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from moescope.exchange.folder import Folder
from moescope.formats.prompts import read_prompts
from moescope.offline.pretrained import encode
from tests.support.agent import eventually, running_agent
from tests.support.models import GRANITE, published
from tests.support.rigs import ROOT
from tests.support.vllm import EAGER, rebalance, serving

pytestmark = [pytest.mark.rig, pytest.mark.granite, pytest.mark.slow, pytest.mark.timeout(3600)]

ONE_WORKER = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0}  # in the scheduler's process, as on one GPU


@pytest.fixture(scope="module")
def texts():
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])  # The server is offline.
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    return [encode(tokenizer, text, 128) for text in read_prompts(ROOT / "agent/moescope/demo/prompts.jsonl")]


@pytest.fixture(scope="module")
def questions(texts):
    return [text[: 8 + 6 * at] for at, text in enumerate(texts[:6])]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("granite")


@pytest.fixture(scope="module")
def unwatched(home, questions):
    with serving(home, GRANITE, *EAGER, **ONE_WORKER) as server:
        return server.complete_all(questions)


@pytest.fixture(scope="module")
def run(home, questions, unwatched):
    folder, config = Folder(home / "exchange"), home / "agent.yaml"
    # One test ends with a reset, after which the controller would rest through the next.
    config.write_text(json.dumps({"state_dir": str(home / "state"), "controller": {"review_seconds": 10}}))
    with (
        running_agent(folder, "--config", config, "--auto", "tau,bias") as agent,
        serving(home, GRANITE, *EAGER, folder=folder, MOESCOPE_STEERING=1, **ONE_WORKER) as server,
    ):
        warm_up = server.spied()
        outputs = server.complete_all(questions)
        yield SimpleNamespace(folder=folder, agent=agent, server=server, warm_up=warm_up, outputs=outputs)


def test_greedy_outputs_equal_those_without_the_plugin(run, unwatched):
    assert run.outputs == unwatched


def test_the_scraped_counts_are_exact_and_leave_out_warm_up(run, questions):
    spied = run.server.spied() - run.warm_up
    eventually(lambda: run.agent.counts().sum() >= spied.sum())
    tokens = sum(len(question) + len(output) - 1 for question, output in zip(questions, run.outputs, strict=True))

    assert spied.shape == (24, 32) and run.agent.counts().tolist() == spied.tolist()
    assert set(spied.sum(axis=1)) == {tokens * 8} and run.warm_up.any()
    print(f"\n{tokens} tokens in 768 exact cells; {run.warm_up[0].sum() // 8} tokens of warm-up left out")


def test_tau_takes_effect_under_traffic_and_reset_restores_every_bit(run, questions):
    def answer():
        return run.server.complete(questions[3], 4, logprobs=0, cache_salt=secrets.token_hex())["logprobs"]

    before = answer()
    with run.server.busy([589], tokens=24), ThreadPoolExecutor(1) as pool:
        started, command = time.monotonic(), pool.submit(rebalance, run.folder, "--tau", 0.95)
        eventually(lambda: published(run.folder)[0].reports.steering.actions == ("tau",), 300)
        print(f"\nFrom the command's start to the rank's acknowledgement: {time.monotonic() - started:.2f} s")
        assert command.result().returncode == 0
    assert answer() != before
    with run.server.busy([589], tokens=4):
        assert rebalance(run.folder, "--reset").returncode == 0
    assert answer() == before


def test_the_loop_mends_doubled_router_weights(run, texts):
    traffic = itertools.cycle(texts[4:])

    def serve(until):
        tokens, started = 0, time.monotonic()
        while not until():
            assert tokens < 20_000
            tokens += len(text := next(traffic))
            run.server.complete(text, 1, cache_salt=secrets.token_hex())
        return f"{tokens} tokens, {time.monotonic() - started:.0f} s"

    def journal(outcome):
        (engine,) = run.agent.get("/api/v1/control").json()["engines"]
        return [e["text"] for e in engine["journal"] if (e["source"], e["outcome"]) == ("automatic", outcome)]

    def perplexity():
        scored = (run.server.complete(text, 1, prompt_logprobs=0)["prompt_logprobs"][1:] for text in texts[:4])
        return math.exp(-np.mean([one["logprob"] for text in scored for token in text for one in token.values()]))

    healthy = perplexity()
    serve(lambda: run.agent.value("moe_baseline_ready"))
    run.server.call("scale_routers", 2)
    started, faulty = time.monotonic(), perplexity()
    took = serve(lambda: journal("applied"))
    print(f"\nAfter {time.monotonic() - started:.0f} s (the perplexity run, then {took}): {journal('applied')}")
    mended = perplexity()
    serve(lambda: journal("verified") or journal("rolled_back"))
    print(f"Perplexity {healthy:.2f}, doubled {faulty:.2f}, mended {mended:.2f}. {journal('verified')}")

    assert faulty > 1.2 * healthy and faulty - mended >= 0.9 * (faulty - healthy)
    assert not journal("rolled_back")
