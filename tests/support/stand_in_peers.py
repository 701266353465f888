"""Many stand-ins for agents, behind the real guard. Each passes a trial at once, so no time goes on measuring."""

import contextlib
import math
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from moescope.api.fleet import Card, Decisions, EngineCard, TrialRequest, TrialStatus, Values
from moescope.server.guard import Guard
from moescope.server.listening import Listener, answering
from tests.support.fleet import TOKEN

_ENGINE = EngineCard(
    "test", "vllm", "shape", "checkpoint", "routers", running=True, conditions=[], harmed=False,
    tokens_per_second=1, in_force=[], pending=False, unsteerable="", refusals={}, decisions=[],
)  # fmt: skip


@dataclass
class StandInPeer:
    address: str
    fails: bool = False
    changed_until: float = 0
    lease: float = 0

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        answer = self.answer(request.method, request.url.path.split("/")[4], await request.body())
        await Response(msgspec.json.encode(answer))(scope, receive, send)

    def answer(self, method, route, body):
        if route == "card":
            return Card(self.address, "stand-in", False, [_ENGINE])
        if route == "decisions":
            assert msgspec.json.decode(body, type=Decisions).decisions[0].trial
            self.changed_until = math.inf
        elif method == "DELETE":
            self.changed_until = 0
        else:
            if method == "PUT":
                self.lease = msgspec.json.decode(body, type=TrialRequest).lease_seconds
            self.changed_until = time.monotonic() + self.lease
            return TrialStatus(
                "failed" if self.fails else "passed", "its own reason", {}, [Values("tau", "tau 1.1", [0], [1.1])]
            )
        return None


@contextlib.contextmanager
def stand_in_peers(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    peers, stacks = [], [contextlib.ExitStack() for _ in range(count)]
    try:
        for stack in stacks:
            listener = stack.enter_context(Listener("127.0.0.1", 0))
            peers.append(peer := StandInPeer(f"127.0.0.1:{listener.getsockname()[1]}"))
            stack.enter_context(answering(Guard(peer, lambda: [TOKEN]), listener))
        yield peers
    finally:
        with ThreadPoolExecutor(count) as pool:  # A server takes a tenth of a second to stop.
            list(pool.map(contextlib.ExitStack.close, stacks))
