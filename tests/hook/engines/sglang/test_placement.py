"""`rebalance plan --apply` and `--auto placement` on a real SGLang with expert parallelism."""

import contextlib
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from moescope.exchange.folder import Folder
from moescope.routing.placement import Placement
from moescope_rebalance.placement.verdict import balance, copies
from tests.support.agent import eventually, running_agent
from tests.support.checks import latest, save, trained_model, users
from tests.support.control import rebalance
from tests.support.models import published, tiny_model
from tests.support.sglang import RELEASES, free_ports, launched, tiny_checkpoint
from tests.support.vllm import reference_counts

pytestmark = [pytest.mark.rig, pytest.mark.slow, pytest.mark.timeout(900)]

EXPERTS, PROMPT_TOKENS = 32, 256  # A prompt takes four steps.
OWN_INTERVAL = 320  # in steps
ARGUMENTS = "--tp-size", 2, "--ep-size", 2, "--ep-num-redundant-experts", 2, "--enable-eplb", "--disable-radix-cache"
CONFIG = {"window_seconds": 15, "controller": {"review_seconds": 2}}


class Traffic:
    """Prompts from a few tokens, which favour some experts. It remembers what the engine should have counted."""

    def __init__(self, server, model):
        self.server, self.model, self.random = server, model, np.random.default_rng(0)
        self.tokens, self.prompts = [11, 12, 13], []

    def send(self, requests=1):
        for _ in range(requests):
            self.prompts.append(self.random.choice(self.tokens, PROMPT_TOKENS).tolist())
            self.server.complete(self.prompts[-1], 1)

    def until(self, check, seconds=120):
        return eventually(lambda: self.send(4) or check(), seconds)

    def counts(self, prompts):
        return reference_counts(self.model, prompts, [[0]] * len(prompts))

    def command(self, folder, *arguments):
        command = [Path(sys.executable).with_name("rebalance"), *arguments, "--dir", folder.root, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
            while run.poll() is None:
                self.send()
                time.sleep(0.5)
            assert run.returncode == 0
            return json.load(run.stdout)


def placement(folder):
    return min(published(folder), key=lambda state: state.identity.rank).placement


def reports(folder):
    return [state.reports.balancer for state in published(folder)]


@contextlib.contextmanager
def serving(tmp_path, folder, *arguments):
    sizes = {"hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 64, "num_hidden_layers": 4}
    model = tiny_model("qwen3_moe", 0, **sizes, num_local_experts=EXPERTS, norm_topk_prob=True)
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "config.yaml").write_text(json.dumps(CONFIG))
    with launched(tmp_path, tmp_path / "model", *ARGUMENTS, *arguments, folder=folder) as wait:
        yield Traffic(wait(), model), ("--config", tmp_path / "config.yaml")


def test_a_plan_evens_out_the_gpus_in_few_copies_and_then_steady_traffic_is_left_alone(tmp_path, folder):
    with serving(tmp_path, folder, "--eplb-rebalance-num-iterations", OWN_INTERVAL) as (traffic, config):
        server, start = traffic.server, Placement.at_start(4, EXPERTS, 2, EXPERTS + 2)
        probe = list(range(20, 60))
        output, logprobs, _ = server.complete(probe)
        with running_agent(folder, *config) as agent:
            traffic.send(16)
            eventually(lambda: agent.counts().sum() >= 16 * PROMPT_TOKENS * 2 * 4)
            assert np.array_equal(placement(folder).slots, start.slots)
            answer = traffic.command(folder, "plan", "--apply")
            print(*answer["job"]["lines"], sep="\n")
            assert answer["worthwhile"] and answer["unseen_samples"] and answer["job"]["state"] == "done"
            first, second = reports(folder)
            assert first == second and first.source == "manual"
            assert agent.value("moe_action_in_force", action="placement", source="manual") == 1

            ours, load = placement(folder), traffic.counts(traffic.prompts[-8:])
            assert copies(start, ours).sum() == answer["moves"]
            assert server.complete(probe)[:2] == (output, pytest.approx(logprobs, abs=1e-4))
            expected = traffic.counts(traffic.prompts) + 2 * reference_counts(traffic.model, [probe], [output])
            eventually(lambda: np.array_equal(agent.counts(), expected))
            traffic.send(OWN_INTERVAL // 4 + 1)  # SGLang's own policy would have moved them by now.
            assert np.array_equal(placement(folder).slots, ours.slots)
            eventually(lambda: agent.value("moe_balancedness") > balance(start, load) + 0.05)
            print("balancedness", balance(start, load), "->", agent.value("moe_balancedness"))

        with running_agent(folder, *config, "--auto", "placement") as agent:

            def journal():
                return agent.get("/api/v1/control").json()["engines"][0]["journal"]

            traffic.until(lambda: any(entry["outcome"] == "stopped" for entry in journal()))
            traffic.send(OWN_INTERVAL // 4 + 1)
            assert np.array_equal(placement(folder).slots, ours.slots)

            traffic.tokens = min(
                ([token, token + 1] for token in range(20, 60)),
                key=lambda tokens: balance(ours, traffic.counts([list(itertools.islice(itertools.cycle(tokens), 64))])),
            )
            traffic.until(
                lambda: ("automatic", "verified") in [(each["source"], each["outcome"]) for each in journal()]
            )
            print(*(entry["text"] for entry in reversed(journal())), sep="\n")

        # The agent has stopped, so SGLang's own policy is back. It is given the starting order and the first traffic.
        traffic.tokens = [11, 12, 13]
        traffic.until(lambda: not any(report.source for report in reports(folder)))
        last = placement(folder)
        traffic.until(lambda: not np.array_equal(placement(folder).slots, last.slots))
        theirs = placement(folder)
        print("copies", copies(start, ours).sum(), "against", copies(start, theirs).sum(), "at", balance(theirs, load))
        assert copies(start, ours).sum() <= 0.4 * copies(start, theirs).sum()
        assert server.complete(probe)[:2] == (output, pytest.approx(logprobs, abs=1e-4))


def test_a_plan_goes_in_a_layer_a_step_whatever_sglangs_threshold_and_is_then_checked(tmp_path, folder):
    save(model := trained_model("qwen3_moe"), tmp_path / "model")
    arguments = "--eplb-rebalance-layers-per-chunk", 1, "--eplb-min-rebalancing-utilization-threshold", 0.01
    arguments += "--attn-dp-size", 2
    options = {"folder": folder, "tokenizer": True}
    with (
        running_agent(folder) as agent,
        launched(tmp_path, tmp_path / "model", *ARGUMENTS, *arguments, **options) as wait,
    ):
        traffic = Traffic(wait(), model)
        output, logprobs, _ = traffic.server.complete([5, 6, 7])
        latest(agent)
        traffic.send(8)
        start = placement(folder)
        answer = traffic.command(folder, "plan", "--apply", "--fresh", "--force")
        print(*answer["job"]["lines"], sep="\n")
        assert copies(start, placement(folder)).sum() == answer["moves"] > 0
        assert "says `same`" in answer["job"]["lines"][-1]
        assert traffic.server.complete([5, 6, 7])[:2] == (output, pytest.approx(logprobs, abs=1e-4))
        # Both attention groups own tokens, and the fit adds up their steps by number.
        with users(lambda number: traffic.server.complete([5, number % 100], 20, routed_dp_rank=number % 2)):
            eventually(lambda: agent.value("moe_imbalance_fit_explained_ratio") is not None)
        traffic.command(folder, "--reset")
        traffic.until(lambda: not any(report.source for report in reports(folder)))


def test_a_plan_reaches_a_rank_on_another_node_with_another_folder(tmp_path):
    model, folders = tiny_checkpoint(tmp_path / "model"), [Folder(tmp_path / node / "exchange") for node in "01"]
    arguments = *ARGUMENTS, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_ports()}", "--node-rank"
    with contextlib.ExitStack() as stack:
        # Every node checks that the first one's ports are free, so on one machine that one has to start last.
        for node in (1, 0):
            (home := tmp_path / str(node)).mkdir()
            wait = stack.enter_context(launched(home, tmp_path / "model", *arguments, node, folder=folders[node]))
            stack.enter_context(running_agent(folders[node]))
            eventually(lambda log=home / "sglang.log": "server_args=" in log.read_text(), 500)
        traffic = Traffic(wait(), model)
        output, logprobs, _ = traffic.server.complete([5, 6, 7])
        traffic.send(8)
        assert "rank 0 of this engine is not here" in rebalance("plan", "--apply", "--dir", folders[1].root).stderr
        start = placement(folders[1])
        answer = traffic.command(folders[0], "plan", "--apply", "--fresh", "--force")
        eventually(lambda: reports(folders[0]) == reports(folders[1]))
        assert np.array_equal(placement(folders[0]).slots, placement(folders[1]).slots)
        assert copies(start, placement(folders[1])).sum() == answer["moves"] > 0
        assert traffic.server.complete([5, 6, 7])[:2] == (output, pytest.approx(logprobs, abs=1e-4))


def test_an_older_release_whose_router_would_not_follow_the_experts_is_refused(tmp_path, folder):
    tiny_checkpoint(tmp_path / "model")
    options = {"folder": folder, "release": RELEASES[0]}
    with running_agent(folder), launched(tmp_path, tmp_path / "model", *ARGUMENTS, **options) as wait:
        wait()
        eventually(lambda: "--moe-a2a-backend" in rebalance("plan", "--apply", "--dir", folder.root).stderr)
