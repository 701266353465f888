"""As much of a vLLM server as a real agent needs in order to check it. Its routers' logits are fixed random numbers."""

import contextlib
import json
import os
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

import numpy as np

from moescope.exchange.checks import write_sketches
from moescope.exchange.reports import Api, Checkable
from moescope.exchange.writer import RankWriter
from moescope.routing.check import Sketches
from moescope.routing.check_input import MAX_TOKENS, WORDS
from tests.support.agent import eventually
from tests.support.alertmanager import serving

LOSS, DAMAGED_LOSS = 2.0, 5.0
PATIENT = os.environ | {"MOESCOPE_STALE_SECONDS": "600"}  # for an agent whose ranks publish only once


@dataclass
class StandIn:
    writer: RankWriter
    key: str | None = None
    damaged_row: int | None = None  # the layers after it differ, and the loss rises
    health: int = 200
    elsewhere: dict = field(default_factory=dict)  # the loss of each replica in another pod, by its route

    def complete(self, folder, request, route):
        if route in self.elsewhere:
            return _answer(request, self.elsewhere[route])
        model = self.writer.identity.model
        sketches = Sketches.blank(len(model.layers), MAX_TOKENS, model.top_k)
        sketches.seen[:] = True
        sketches.logits[:] = np.random.default_rng(0).normal(size=sketches.logits.shape)
        if self.damaged_row is not None:
            sketches.logits[self.damaged_row + 1 :] *= -1
        write_sketches(folder, self.writer.instance, request["request_id"], sketches)
        return _answer(request, LOSS if self.damaged_row is None else DAMAGED_LOSS)


def _answer(request, loss):
    logprobs = [{token: {"logprob": -loss}} for token in request["prompt"]]
    return {"choices": [{"token_ids": _tokens(WORDS)[-request["max_tokens"] :], "prompt_logprobs": logprobs}]}


def _tokens(text):
    return list(range(len(text.split())))


@contextlib.contextmanager
def stand_in_vllm(folder, writer, key=None, replica=0, damaged_row=None, **checkable):
    """Serves on a free port, and publishes that through the rank's `writer`."""
    stand_in = StandIn(writer, key, damaged_row)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(stand_in.health if self.path == "/health" else 404, {})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/tokenize":
                self.answer(200, {"tokens": _tokens(request["prompt"])})
            elif stand_in.key and self.headers["Authorization"] != f"Bearer {stand_in.key}":
                self.answer(401, {})
            else:
                self.answer(200, stand_in.complete(folder, request, int(self.headers["X-data-parallel-rank"] or 0)))

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with serving(Handler) as url:
        api = Api("127.0.0.1", int(url.rpartition(":")[2]))
        writer.reports.checkable = Checkable(api, "bfloat16", replica=replica, **checkable)
        writer.publish()
        yield stand_in


def await_verdict(agent, verdict, ask=True, **labels):
    """Waits until the worst replica has that verdict."""
    if ask:
        agent.write("POST", "/api/v1/check", **labels).raise_for_status()
    eventually(lambda: (agent.get("/api/v1/check", **labels).json().get("worst") or {}).get("verdict") == verdict)
