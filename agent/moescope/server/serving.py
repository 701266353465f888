"""Runs an agent and its HTTP server."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from moescope.demo.fault import Fault
from moescope.errors import MoescopeError
from moescope.server.agent import Agent
from moescope.server.app import create_app
from moescope.server.listening import Listener, answering
from moescope.server.memory import share_one_heap
from moescope.settings.live import LiveSettings

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@contextmanager
def serving(settings: LiveSettings, fault: Fault | None = None) -> Iterator[Agent]:
    """An agent that answers at `agent.url` until the block ends. The demo gives it a `fault` to switch."""
    share_one_heap()
    with _listener(settings().listen) as listener:
        host, port = listener.getsockname()[:2]
        host = _LOOPBACK.get(host, host)
        agent = Agent(settings, f"http://{f'[{host}]' if ':' in host else host}:{port}")
        agent.start()
        try:
            with answering(create_app(agent, fault), listener):
                yield agent
                agent.fleet.cancel_commands()  # While it still answers, since it is one of their pods.
        finally:
            agent.stop()


def _listener(listen: str) -> Listener:
    host, _, port = listen.rpartition(":")
    try:
        return Listener(host, int(port))
    except (OSError, ValueError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise MoescopeError(f"cannot listen on {listen}: {reason}; choose another address with --listen") from None
