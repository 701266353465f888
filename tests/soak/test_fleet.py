"""Three real servers are peers, and are checked under traffic, while experts move and agents, engines and pods end."""

import contextlib
import json
import random
import time
from collections import Counter

import numpy as np
import pytest

from moescope.exchange.writer import MAX_BATCHES
from tests.soak.pod import Pod
from tests.soak.watch import DESERVED, Prometheus, Watcher
from tests.soak.workload import Workload
from tests.support.agent import eventually, free_port
from tests.support.busy import repeating
from tests.support.checks import latest, rounds, save, trained_model
from tests.support.control import rebalance
from tests.support.fleet import rebalance_all, rebalancing_all

pytestmark = [pytest.mark.rig, pytest.mark.slow, pytest.mark.timeout(3600)]

ROUNDS = 3
PATIENCE = 180  # seconds, for anything to happen on a busy machine
# Prometheus notes these while an agent or an engine is down, and would alert only after ten minutes or more.
WHILE_DOWN = {"agent_down", "hook_down", "hook_missing"}
ALLOWED_GROWTH = {"MiB": 5, "descriptors": 12, "threads": 8, "files": 2}


def in_force(pod):
    (control,) = pod.agent.get("/api/v1/control").json()["engines"]
    return {change["action"]: change["source"] for change in control["in_force"]}


def slots(pod):
    return pod.agent.get("/api/v1/placement").json()["slots"]


class Soak:
    """The veteran runs SGLang with `--auto placement` all along. The others, SGLang and vLLM, come and go."""

    def __init__(self, home, stack):
        self.home, self.stack, self.random = home, stack, random.Random(0)
        self.pods, self.all_pods, self.done = [], [], Counter()
        model = trained_model("qwen3_moe")
        self.checkpoint, self.workload = save(model, home / "model"), Workload(model)
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
        self.prometheus, self.watcher = Prometheus(home, stack), Watcher(self.pods)
        stack.enter_context(repeating(self.watcher.look, pause=1))
        self.veteran = self.new_pod("sglang", self.addresses[0], "--auto", "placement")
        eventually(lambda: len(self.card(self.veteran)["offers"]) == 3, PATIENCE)

    def new_pod(self, kind, address, *flags):
        home = self.home / f"{kind}-{len(self.all_pods)}"
        pod = Pod(home, kind, address, self.addresses, self.checkpoint, self.workload, flags)
        self.stack.callback(pod.close)
        pod.steered = any(other.steered for other in self.pods)
        pod.start_agent()
        self.pods.append(pod)
        self.all_pods.append(pod)
        self.prometheus.discover(self.pods)
        pod.start_engine()
        return pod

    def card(self, pod):
        (card,) = eventually(lambda: pod.agent.get("/api/v1/fleet/card").json()["engines"])
        return card

    def other(self, kind):
        return next(pod for pod in self.pods[1:] if pod.kind == kind)

    def do(self, event, *arguments):
        time.sleep(self.random.random())
        print(time.strftime("%X"), event.__name__, *(getattr(each, "name", each) for each in arguments), flush=True)
        event(*arguments)
        self.done[event.__name__] += 1
        assert not self.watcher.complaints

    def settle(self):
        for pod in self.pods:
            assert self.check(pod) == "same"
            pod.settle()
            assert pod.agent.value("moe_hook_up") == 1 and not pod.errors()

    def join(self, kind, address):
        """It takes the reference before its first check, the baseline, and what has been decided for the fleet."""
        pod = self.new_pod(kind, address)
        eventually(lambda: {"reference", "baseline"} <= set(self.card(pod)["inherited"]), PATIENCE)
        eventually(lambda: rounds(pod.agent).get("same"), PATIENCE)
        assert pod.steered or set(rounds(pod.agent)) == {"same"}
        eventually(lambda: ("tau" in in_force(pod)) == pod.steered, PATIENCE)

    def replace_pod(self, pod):
        pod.settle()
        self.pods.remove(pod)
        self.prometheus.discover(self.pods)
        pod.kill_engine()
        pod.close()
        self.join(pod.kind, pod.address)

    def restart_engine(self, pod):
        """Its agent stays, so the totals and the fleet's change have to."""
        pod.kill_engine()
        pod.start_engine()
        eventually(lambda: "tau" in in_force(pod), PATIENCE)

    def restart_agent(self, pod, kill=False):
        inherited = self.card(pod)["inherited"]
        pod.stop_agent(kill=kill)
        pod.start_agent()
        eventually(lambda: self.card(pod)["inherited"] == inherited and ("tau" in in_force(pod)) == pod.steered)

    def check(self, pod):
        eventually(lambda: pod.agent.write("POST", "/api/v1/check").is_success)
        return latest(pod.agent)["worst"]["verdict"]

    def kill_agent_in_check(self, pod):
        """The engine goes on with the request, whose tokens must stay out of the totals."""
        pod.agent.write("POST", "/api/v1/check").raise_for_status()
        time.sleep(self.random.uniform(0.05, 0.4))
        self.restart_agent(pod, kill=True)
        assert self.check(pod) == "same"

    def order_a_shuffle(self, pod):
        table = np.random.default_rng(self.random.randrange(1 << 30)).permuted(slots(pod), axis=1).tolist()
        answer = pod.agent.write("POST", "/api/v1/placement", {"slots": table})
        return table, answer.raise_for_status().json()["id"]

    def shuffle_experts(self, pod):
        _, id = self.order_a_shuffle(pod)

        def ended():
            job = pod.agent.get(f"/api/v1/control/actions/{id}").json()
            return job["state"] in ("done", "failed") and job

        job = eventually(ended, PATIENCE)
        assert job["state"] == "done" and "says `same`" in job["lines"][-1], job

    def kill_agent_in_move(self, pod):
        """The order is in the folder, so the ranks carry it out alone."""
        table, _ = self.order_a_shuffle(pod)
        time.sleep(self.random.uniform(0, 2))
        self.restart_agent(pod, kill=True)
        eventually(lambda: slots(pod) == table and in_force(pod).get("placement") == "manual", PATIENCE)

    def apply_a_plan(self, pod):
        eventually(lambda: pod.agent.get("/api/v1/placement/samples").is_success)
        answer = rebalance("plan", "--apply", "--force", "--json", "--wait", PATIENCE, "--dir", pod.folder.root)
        assert answer.returncode == 0, answer.stdout + answer.stderr
        assert "says `same`" in json.loads(answer.stdout)["job"]["lines"][-1]

    def await_own_policy(self, pod):
        eventually(lambda: "placement" not in in_force(pod), PATIENCE)
        ours = slots(pod)
        eventually(lambda: slots(pod) != ours, PATIENCE)

    def await_automatic_move(self):
        def moves():
            return self.veteran.journal()["placement", "automatic", "applied"]

        for _ in range(10):  # A shuffle that happens to be balanced is rightly left alone.
            before = moves()
            self.shuffle_experts(self.veteran)
            with contextlib.suppress(AssertionError):
                return eventually(lambda before=before: moves() > before, 30)
        raise AssertionError("`--auto placement` has mended no shuffle")

    def steer(self, steered):
        for pod in self.pods:
            pod.steered = steered

    def change_all(self, pod):
        self.steer(True)
        status, text = rebalance_all("--tau", "1.02", "--wait", str(PATIENCE), "--dir", pod.folder.root)
        assert status == 0 and "In force in 3 pods" in text

    def reset_all(self, pod):
        status, text = rebalance_all("--reset", "--wait", str(PATIENCE), "--dir", pod.folder.root)
        assert status == 0 and "Reset in 3 pods" in text
        self.await_plain()

    def kill_agent_in_change(self, pod):
        """It is the one that carries out the command, so the change has to lapse wherever it has got to."""
        self.steer(True)
        with rebalancing_all("--tau", "0.98", "--wait", str(PATIENCE), "--dir", pod.folder.root) as command:
            eventually(lambda: any("tau" in in_force(each) for each in self.pods), PATIENCE)
            pod.stop_agent(kill=True)
            assert command.wait() == 2
        pod.start_agent()
        self.card(pod)
        self.await_plain()

    def await_plain(self):
        eventually(lambda: not any("tau" in in_force(pod) for pod in self.pods), PATIENCE)
        self.steer(False)

    def round(self, number):
        """The veteran's agent is spared from the second round on, to show its memory."""
        mortal = self.pods[1:] if number else self.pods
        events = [(self.kill_agent_in_check, pod) for pod in mortal]
        events += [(self.restart_agent, self.random.choice(mortal)), (self.await_automatic_move,)]
        events += [(self.kill_agent_in_move, pod) for pod in mortal if pod.kind == "sglang"]
        for event in self.random.sample(events, len(events)):
            self.do(*event)
        self.do(self.apply_a_plan, self.other("sglang"))
        self.settle()

        self.do(self.change_all, self.random.choice(self.pods))
        kind = ("sglang", "vllm")[number % 2]
        self.do(self.replace_pod if number < 2 else self.restart_engine, self.other(kind))
        self.do(self.restart_agent, self.random.choice(self.pods[1:]), True)
        self.do(self.reset_all, self.random.choice(self.pods))
        self.do(self.await_own_policy, self.other("sglang"))
        self.do(self.kill_agent_in_change, self.random.choice(self.pods[1:]))
        self.settle()


def assert_no_false_page(soak):
    ever = soak.prometheus.ever
    assert not soak.watcher.complaints
    assert not ever('ALERTS{severity!="info"}', "alertname") and not ever("instance:moe_rollout:failing", "pod")
    assert ever("instance:moe_condition:active", "condition") - WHILE_DOWN <= {DESERVED, "drift"}
    assert "hook_missing" in ever("instance:moe_condition:active", "condition")  # So the rules did run.
    assert len(ever("moe_tokens_total", "pod")) == len(soak.all_pods)
    assert not soak.prometheus.query("resets(moe_tokens_total[1d]) > 0")


def assert_every_feature_ran(soak):
    checks, journal = soak.watcher.checks, sum((pod.journal() for pod in soak.all_pods), Counter())
    requests, tokens = sum(pod.answered for pod in soak.all_pods), sum(pod.asked for pod in soak.all_pods)
    print(f"{requests} requests, {tokens} tokens, {soak.watcher.scrapes} scrapes", soak.done, checks, journal, sep="\n")
    assert checks["same"] >= 20 * ROUNDS and set(checks) <= {"same", "unknown"}  # The latter is for steering.
    assert journal["reference", "peer", "noted"] == journal["baseline", "peer", "noted"] == len(soak.all_pods) - 1
    assert journal["placement", "automatic", "applied"] >= ROUNDS
    assert journal["placement", "manual", "applied"] >= 2 * ROUNDS
    assert journal["tau", "manual", "applied"] > len(soak.pods) * ROUNDS


def test_checks_peers_and_moves_cause_no_engine_error_no_wrong_total_and_no_false_page(tmp_path):
    with contextlib.ExitStack() as stack:
        soak, footprints = Soak(tmp_path, stack), []
        for kind, address in zip(("sglang", "vllm"), soak.addresses[1:], strict=True):
            soak.do(soak.join, kind, address)
        for number in range(ROUNDS):
            soak.round(number)
            footprints.append(soak.veteran.footprint())
            print(footprints[-1])

        assert_every_feature_ran(soak)
        assert_no_false_page(soak)
        assert not [line for pod in soak.all_pods for line in pod.errors()]
        first, last = footprints[0], footprints[-1]
        assert not {name for name in last if last[name] - first[name] > ALLOWED_GROWTH[name.split(", ")[-1]]}
        assert len(list(soak.veteran.folder.ranks.glob("*.steps"))) <= 2 * (MAX_BATCHES + 1)
