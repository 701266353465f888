"""Serves an ASGI application, for the agent and the webhook, so that no client can lock others out or fill the log."""

import asyncio
import logging
import resource
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp

MAX_CONNECTIONS = 256


class Listener(socket.socket):
    """Beyond its limit it drops the oldest connection, so that silent clients cannot use up the process's files."""

    def __init__(self, host: str, port: int) -> None:
        host = host.strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__(fileno=socket.create_server((host, port), family=family, dualstack_ipv6=host == "::").detach())
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        self._limit = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._connections: list[socket.socket] = []

    def accept(self) -> tuple[socket.socket, Any]:
        self._connections = [connection for connection in self._connections if connection.fileno() != -1]
        if len(self._connections) > self._limit:
            # The event loop owns the socket. It closes it on seeing the shutdown, and only then comes back here.
            with suppress(OSError):
                self._connections.pop(0).shutdown(socket.SHUT_RDWR)
            raise BlockingIOError
        connection, address = super().accept()
        self._connections.append(connection)
        return connection, address


class _Server(uvicorn.Server):
    """uvicorn's own loop wakes ten times a second to refresh a Date header: a tenth of all that the agent costs."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stop = threading.Event()

    async def main_loop(self) -> None:
        await asyncio.to_thread(self.stop.wait)


@contextmanager
def answering(app: ASGIApp, listener: Listener, tls: ssl.SSLContext | None = None) -> Iterator[None]:
    """Answers requests on another thread until the block ends."""
    # uvloop would not call `Listener.accept`. At the level "warning", every malformed request would get a line.
    config = uvicorn.Config(
        app, loop="asyncio", log_config=None, log_level="error", access_log=False, lifespan="off", ws="none",
        timeout_graceful_shutdown=2, timeout_keep_alive=75, date_header=False,
    )  # fmt: skip
    config.load()
    config.ssl = tls
    logging.getLogger("uvicorn.error").addFilter(_is_news)
    server = _Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.stop.set()
        thread.join(5)


def _is_news(record: logging.LogRecord) -> bool:
    """Stopping cancels every half-sent request, and each would leave a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
