"""A real agent process, and ways to read it."""

import contextlib
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from moescope.exchange.presence import ADDRESS, TOKEN, read_notice
from moescope.exchange.rank import Identity
from moescope.routing.model import Model
from moescope.routing.steps import DECODE, Steps

MOESCOPE = [sys.executable, "-m", "moescope"]


def eventually(check, seconds=60):
    """The first true value of `check`. An assertion or a refused connection counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            value = check()
            assert value, f"still {value!r} after {seconds} s"
            return value
        except (AssertionError, httpx.TransportError):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def process(command, **options):
    child = subprocess.Popen([str(part) for part in command], **options)
    try:
        yield child
    finally:
        child.terminate()
        try:
            child.wait(20)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def parse(text):
    """[(name, labels, value)]"""
    return [sample[:3] for family in text_string_to_metric_families(text) for sample in family.samples]


@dataclass
class RunningAgent:
    process: subprocess.Popen
    url: str
    token: str
    http: httpx.Client

    def get(self, path, **query):
        return self.http.get(path, params=query)

    def write(self, method, path, body=None, **query):
        return self.http.request(
            method, path, json=body, params=query, headers={"Authorization": f"Bearer {self.token}"}
        )

    def series(self, name, path="/metrics", **labels):
        """[(labels, value)] of the series with this name and these labels."""
        samples = parse(self.get(path).text)
        return [(own, value) for found, own, value in samples if found == name and labels.items() <= own.items()]

    def value(self, name, **labels):
        """The one such series' value, or None if there is none."""
        found = self.series(name, **labels)
        assert len(found) <= 1, found
        return found[0][1] if found else None

    def counts(self, **labels):
        """moe_expert_routes_total as [L, E]."""
        return matrix(self.series("moe_expert_routes_total", "/metrics/experts", **labels))


def matrix(series):
    cells = sorted((int(labels["layer"]), int(labels["expert"]), int(float(value))) for labels, value in series)
    return np.array([cell[2] for cell in cells]).reshape(len({cell[0] for cell in cells}) or 1, -1 if cells else 0)


@contextlib.contextmanager
def running_agent(folder, *arguments, command="agent", listen="127.0.0.1:0", **options):
    """`moescope agent` (or another command that serves) on a free port. `options` go to Popen."""
    with contextlib.suppress(OSError):
        (folder.agent / ADDRESS).unlink()
    with process([*MOESCOPE, command, "--dir", folder.root, "--listen", listen, *arguments], **options) as child:

        def address():
            if child.poll() is not None:
                raise RuntimeError(f"the agent exited with {child.returncode}")
            return read_notice(folder, ADDRESS)

        url = eventually(address)
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            eventually(lambda: http.get("/healthz").is_success)
            yield RunningAgent(child, url, read_notice(folder, TOKEN), http)


def identity(layers=(0, 1), experts=8, top_k=2, name="test", digest="d", **fields):
    model = Model(name, tuple(layers), experts, top_k, tuple(f"{digest}{layer}" for layer in layers))
    return Identity(model, **{"kind": "vllm", "engine": "vllm"} | fields)


def random_steps(model, steps=4, tokens=16, seed=0):
    """Step records of an even router."""
    shape = (steps, len(model.layers))
    even = np.full(model.experts, 1 / model.experts)
    counts = np.random.default_rng(seed).multinomial(tokens * model.top_k, even, shape)
    each = np.ones(steps, int)
    return Steps(counts, np.full(shape, tokens), each * DECODE, each, seconds=each * 0.02, scheduled=each * tokens)
