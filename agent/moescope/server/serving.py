"""Runs an agent and its HTTP server."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from moescope.demo.fault import Fault
from moescope.errors import MoescopeError
from moescope.server.agent import Agent
from moescope.server.app import create_app
from moescope.settings.live import LiveSettings

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class _Server(uvicorn.Server):
    """uvicorn's own loop wakes ten times a second to refresh a Date header: a tenth of all that the agent costs."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stop = threading.Event()

    async def main_loop(self) -> None:
        await asyncio.to_thread(self.stop.wait)


@contextmanager
def serving(settings: LiveSettings, fault: Fault | None = None) -> Iterator[Agent]:
    """An agent that answers at `agent.url` until the block ends. The demo gives it a `fault` to switch."""
    with _listener(settings().listen) as listener:
        host, port = listener.getsockname()[:2]
        host = _LOOPBACK.get(host, host)
        agent = Agent(settings, f"http://{f'[{host}]' if ':' in host else host}:{port}")
        app = create_app(agent, fault)
        config = uvicorn.Config(
            app, log_config=None, log_level="warning", access_log=False, lifespan="off", ws="none",
            timeout_graceful_shutdown=2, timeout_keep_alive=75, date_header=False,
        )  # fmt: skip
        server = _Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        agent.start()
        thread.start()
        try:
            yield agent
        finally:
            server.stop.set()
            thread.join(5)
            agent.stop()


def _listener(listen: str) -> socket.socket:
    host, _, port = listen.rpartition(":")
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, int(port)), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise MoescopeError(f"cannot listen on {listen}: {reason}; choose another address with --listen") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener
