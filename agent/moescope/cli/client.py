"""Finds a running agent and calls its API."""

from __future__ import annotations

import http.client
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode, urlsplit

import typer

from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from moescope.exchange.presence import ADDRESS, TOKEN, read_notice

DEFAULT_URL = "http://127.0.0.1:9663"

Dir = Annotated[Path | None, typer.Option("--dir", help="The exchange folder. By default MOESCOPE_DIR, else your own.")]
Url = Annotated[str | None, typer.Option("--url", help="The agent's address. A write then needs MOESCOPE_TOKEN.")]
ModelLabel = Annotated[str | None, typer.Option("--model", help="The model, where the agent watches several.")]
EngineLabel = Annotated[str | None, typer.Option("--engine", help="The engine, where the agent watches several.")]


@dataclass(frozen=True)
class Client:
    url: str
    token: str | None

    @classmethod
    def find(cls, dir: Path | None = None, url: str | None = None) -> Client:
        """The agent at `url`, else the one that watches the folder, else the one at the default address."""
        folder = Folder.at(dir)
        address, given = read_notice(folder, ADDRESS), os.environ.get("MOESCOPE_TOKEN")
        if url is None and address is None and (dir or os.environ.get("MOESCOPE_DIR")):
            raise MoescopeError(f"no agent watches {folder.root}; start one with `moescope agent --dir {folder.root}`")
        url = url or address or DEFAULT_URL
        url = (url if "://" in url else f"http://{url}").rstrip("/")
        # A folder's token goes only to that folder's agent.
        return cls(url, (read_notice(folder, TOKEN) if url == address else None) or given)

    def get(self, path: str, **query: Any) -> Any:
        return self.call("GET", path, **query)

    def call(self, method: str, path: str, body: Any = None, *, timeout: float = 30, **query: object) -> Any:
        """The JSON answer. Query values that are None are left out. Raises MoescopeError with the agent's reason."""
        headers = {"Content-Type": "application/json"}
        if self.token and method != "GET":
            headers["Authorization"] = f"Bearer {self.token.strip()}"
        asked = urlencode({name: value for name, value in query.items() if value is not None})
        try:
            parts = urlsplit(self.url)
            connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
            connection = connect(parts.netloc, timeout=timeout)
            connection.request(
                method, f"{parts.path}{path}?{asked}", None if body is None else json.dumps(body), headers
            )
            with connection.getresponse() as response:
                text = response.read()
            connection.close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise MoescopeError(f"no agent answers at {self.url!r} ({error}); give --dir or --url") from None
        if response.status == 401:
            raise MoescopeError("the agent refused the token; run as its user with --dir, or set MOESCOPE_TOKEN")
        try:
            answer = json.loads(text or "null")
        except ValueError:
            raise MoescopeError(f"{self.url!r} answered {response.status}, and not as a moescope agent") from None
        if response.status >= 400:
            raise MoescopeError(str(answer.get("detail", answer) if isinstance(answer, dict) else answer))
        return answer
