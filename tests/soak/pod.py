"""A real server, its agent and its users. The pod keeps the account of what the agent has to show."""

import contextlib
import json
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from moescope.exchange.folder import Folder
from tests.soak.workload import NEW_TOKENS
from tests.support import sglang, vllm
from tests.support.agent import eventually, running_agent
from tests.support.busy import repeating
from tests.support.fleet import TOKEN

BALANCED = "--tp-size", 2, "--ep-size", 2, "--ep-num-redundant-experts", 2, "--enable-eplb"
OWN_INTERVAL = 200  # of SGLang's own balancer, in steps
CONFIG = {"window_seconds": 30, "check": {"interval_seconds": 8}, "controller": {"review_seconds": 10}}
USERS = 2


def _lines(files):
    return [line for file in files for line in file.read_text().splitlines()]


class Pod:
    def __init__(self, home, kind, address, peers, checkpoint, workload, agent_flags=()):
        """`kind` is "sglang", with two ranks and its balancer, or "vllm"."""
        self.home, self.name, self.kind, self.address = home, home.name, kind, address
        self.folder, self.state = Folder(home / "exchange"), home / "state"
        self.agent = self.server = None
        self.asked = 0  # tokens, with those of the requests that are under way
        self.answered = 0
        self.steered = False  # A temperature may be in force, and it changes what later layers choose.
        self._checkpoint, self._workload, self._flags = checkpoint, workload, agent_flags
        self._random = random.Random(self.name)
        self._expected = np.zeros_like(workload.requests[0].counts)
        self._exact = True  # No request has been steered since the last settlement.
        self._serving = threading.RLock()
        self._agent_stack, self._engine_stack = contextlib.ExitStack(), contextlib.ExitStack()
        self._starts = 0
        home.mkdir()
        (home / "config.yaml").write_text(json.dumps(CONFIG | {"state_dir": str(self.state), "peers": peers}))

    def start_agent(self):
        log = self._agent_stack.enter_context((self.home / "agent.log").open("a"))
        options = {"listen": self.address, "env": os.environ | {"MOESCOPE_TOKEN": TOKEN}, "stderr": log}
        flags = "--config", self.home / "config.yaml", *self._flags
        self.agent = self._agent_stack.enter_context(running_agent(self.folder, *flags, **options))

    def stop_agent(self, *, kill):
        agent, self.agent = self.agent, None
        assert agent.process.poll() is None
        if kill:
            agent.process.kill()
        self._agent_stack.close()

    def start_engine(self):
        self._starts += 1
        (home := self.home / f"engine-{self._starts}").mkdir()
        options, enter = {"folder": self.folder, "tokenizer": True}, self._engine_stack.enter_context
        options["MOESCOPE_STEERING"] = 1
        if self.kind == "sglang":
            arguments = *BALANCED, "--eplb-rebalance-num-iterations", OWN_INTERVAL, "--disable-radix-cache"
            self.server = enter(sglang.launched(home, self._checkpoint, *arguments, **options))()
        else:
            arguments = *vllm.EAGER, "--no-enable-prefix-caching"
            self.server = enter(vllm.serving(home, self._checkpoint, *arguments, **options))
        users = enter(ThreadPoolExecutor(USERS))
        enter(repeating(lambda: self._serve(users), pause=0.4))

    def kill_engine(self):
        """At rest, since a killed engine takes its last second of steps with it."""
        with self._serving:
            self.settle()
            server, self.server = self.server, None
            os.killpg(server.pid, signal.SIGKILL)
        self._engine_stack.close()

    def close(self):
        with self._agent_stack, self._engine_stack:
            self.agent = None

    def settle(self):
        """Rests the users until each count is as in transformers. After steering, later layers have only sums."""
        with self._serving:

            def agreed():
                counts = self.agent.counts()
                assert counts.shape == self._expected.shape
                np.testing.assert_array_equal(counts.sum(axis=1), self._expected.sum(axis=1))
                rows = slice(None if self._exact else 1)
                np.testing.assert_array_equal(counts[rows], self._expected[rows])
                return [counts]

            (self._expected,), self._exact = eventually(agreed), True

    def journal(self):
        """How often each (action, source, outcome) is in it, from all the agents that the pod has had."""
        path = self.state / "journal.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return Counter((entry["action"], entry["source"], entry["outcome"]) for entry in map(json.loads, lines))

    def errors(self):
        """Lines of the logs in which the hook complains, or anything has raised."""
        agents, engines = (_lines(self.home.glob(logs)) for logs in ("agent.log", "engine-*/*.log"))
        complaints = [line for line in engines if "moescope:" in line and "moescope: in force:" not in line]
        return complaints + [line for line in agents + engines if "Traceback" in line or " ERROR " in line]

    def footprint(self):
        """What must not grow with time, for SGLang."""
        ranks = [child for child in psutil.Process(self.server.pid).children() if "scheduler" in child.name()]
        files = [path for place in (self.folder.root, self.state) for path in place.rglob("*.*")]
        sizes = {"files": sum(path.suffix != ".steps" for path in files)}
        processes = psutil.Process(self.agent.process.pid), *ranks
        for name, own in zip(("agent", "rank 0", "rank 1"), processes, strict=True):
            sizes |= {f"{name}, MiB": round(own.memory_info().rss / 2**20, 1), f"{name}, descriptors": own.num_fds()}
            sizes[f"{name}, threads"] = own.num_threads()
        return sizes

    def _serve(self, users):
        with self._serving:
            if self.server is None:
                return
            requests, steered = self._random.sample(self._workload.requests, USERS), self.steered
            self.asked += sum(len(request.prompt) + NEW_TOKENS - 1 for request in requests)
            answers = list(users.map(self._complete, requests))
            self._expected = self._expected + sum(map(self._workload.counts, requests, answers))
            self.answered += USERS
            if steered or self.steered:
                self._exact = False
            else:
                assert answers == [request.answer for request in requests]

    def _complete(self, request):
        answer = self.server.complete(request.prompt, NEW_TOKENS)
        return answer[0] if self.kind == "sglang" else answer["token_ids"]
