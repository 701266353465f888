"""Pods for tests of a fleet: a real agent, in this process or its own, beside a stand-in engine that can be steered."""

import contextlib
import os
import subprocess
import sys
import threading

import httpx
import numpy as np

from moescope.exchange.folder import Folder
from moescope.exchange.reports import TuningReport
from moescope.exchange.tuning import ScheduleReader, address_of
from moescope.exchange.writer import RankWriter
from moescope.routing.steps import PREFILL, Steps
from moescope.routing.tuning import Tuning
from moescope.server.serving import serving
from moescope.settings.live import LiveSettings
from tests.support.agent import RunningAgent, eventually, free_port, identity, process, running_agent
from tests.support.busy import repeating
from tests.support.stand_in_vllm import stand_in_vllm
from tests.support.traffic import Router

TOKEN = "the-fleet's-token"
LAYERS, EXPERTS, TOP_K = 8, 16, 4
STEP_TOKENS = 256


class StandInEngine:
    """One rank that follows its schedule as a hook does: only before a step."""

    def __init__(self, folder, name="test", digest="d", scale=1.0, busy=True, refusals=()):
        self.scale, self.busy, self.refusals = scale, busy, dict(refusals)
        self.tuning, self.tokens = Tuning(), 0
        self.writer = RankWriter(folder, identity(range(LAYERS), EXPERTS, TOP_K, name, digest))
        self._router, self._lock = Router(LAYERS, EXPERTS, TOP_K), threading.RLock()
        self._schedule, self._orders = ScheduleReader(folder, address_of(name, "vllm")), ""
        self._schedule.close()  # It is read before each step instead, so that no test races with its thread.

    @property
    def tau(self):
        return round(float(self.tuning.dense(self.writer.identity.model)[0].mean()), 3)

    def follow(self):
        with self._lock:
            self._schedule.read()
            if update := self._schedule.poll():
                self.tuning, self._orders = update.tuning, update.id

    def step(self, tokens=STEP_TOKENS):
        with self._lock:
            self.follow()
            tally = self._route(tokens, self.scale / self.tau)
            sums = {name: getattr(tally, name)[None] for name in ("counts", "entropy", "entropy_weight")}
            counted = {name: getattr(tally, name)[None].astype(int) for name in ("tokens", "sampled", "nonfinite")}
            self.writer.add(Steps(phase=np.array([PREFILL]), passes=np.ones(1, int), **sums, **counted))
            self.tokens += tokens
            self.publish()

    def _route(self, tokens, scale):
        return self._router.traffic(tokens, scale=scale).tally()

    def publish(self):
        with self._lock:
            tuning, ranges = self.tuning, self.tuning.ranges(self.writer.identity.model)
            report = TuningReport(self._orders, tuning.digest, tuning.actions, None, "", "", self.refusals, ranges)
            self.writer.reports.steering = report
            self.writer.publish()

    def work(self):
        self.step() if self.busy else self.publish()


class Pod(RunningAgent):
    """`server` is the stand-in for vLLM's API, if the engine can be checked."""

    engine = server = folder = stack = stop = None

    @property
    def address(self):
        return self.url.removeprefix("http://")

    @property
    def control(self):
        return self.get("/api/v1/control").json()["engines"][0]

    @property
    def card(self):
        return self.get("/api/v1/fleet/card").json()["engines"][0]

    @property
    def verdict(self):
        return (self.get("/api/v1/check").json()["worst"] or {}).get("verdict")

    def journal(self, outcome):
        return [entry for entry in self.control["journal"] if entry["outcome"] == outcome]


class Fleet:
    """Its pods' addresses are fixed at the start, as in a list of peers."""

    def __init__(self, home, stack, size):
        self.home, self._stack = home, stack
        self.addresses = [f"127.0.0.1:{port}" for port in _free_ports(size)]
        self._started = 0

    def agent(self, slot, own_process=False, **settings):
        """An agent with no engine. One in its own process takes only settings that are text."""
        self._started += 1
        folder = settings.pop("folder", None) or Folder(self.home / f"pod-{self._started}")
        stack = self._stack.enter_context(contextlib.ExitStack())
        settings = {"peers": ",".join(self.addresses), "token": TOKEN} | settings
        if own_process:
            variables = {f"MOESCOPE_{name.upper()}": value for name, value in settings.items()}
            agent = stack.enter_context(running_agent(folder, listen=self.addresses[slot], env=os.environ | variables))
            pod = Pod(**vars(agent))
        else:
            flags = settings | {"dir": folder.root, "listen": self.addresses[slot]}
            agent = stack.enter_context(serving(LiveSettings(flags)))
            http = stack.enter_context(httpx.Client(base_url=agent.url, timeout=60, trust_env=False))
            pod = Pod(None, agent.url, agent.local_token, http)
        pod.folder, pod.stop, pod.stack = folder, stack.close, stack
        return pod

    def pod(self, slot, engine=(), checked=False, damaged_row=None, **settings):
        pod = self.agent(slot, **settings)
        pod.engine = StandInEngine(pod.folder, **dict(engine))
        pod.stack.callback(pod.engine.writer.close)
        if checked:
            pod.server = pod.stack.enter_context(stand_in_vllm(pod.folder, pod.engine.writer, damaged_row=damaged_row))
            _steer_checks(pod.server, pod.engine)
        pod.stack.enter_context(repeating(pod.engine.work, pause=0.1))
        eventually(lambda: pod.get("/api/v1/fleet/card").json()["engines"] and not pod.card["unsteerable"])
        return pod


def _steer_checks(server, engine):
    """A check is a step too, and its loss rises by `server.loss_per_tau` for each unit that tau is above 1."""
    complete, server.loss_per_tau = server.complete, 0

    def steered(*arguments):
        engine.follow()
        engine.publish()
        answer = complete(*arguments)
        for token in answer["choices"][0]["prompt_logprobs"]:
            next(iter(token.values()))["logprob"] -= server.loss_per_tau * (engine.tau - 1)
        return answer

    server.complete = steered


def _free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    return sorted(ports)


@contextlib.contextmanager
def fleet_of(home, size):
    with contextlib.ExitStack() as stack:
        yield Fleet(home, stack, size)


@contextlib.contextmanager
def rebalancing_all(*arguments, **variables):
    """The command, under way in a process of its own."""
    command = [sys.executable, "-m", "moescope.cli.rebalance", "--all", *arguments]
    with process(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        yield run


def rebalance_all(*arguments, **variables):
    """Its exit status, and all that it has printed."""
    with rebalancing_all(*arguments, **variables) as run:
        text = run.communicate()[0]
        print(text)
        return run.returncode, text
