"""Finds a running agent and calls its API."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast
from urllib.parse import urlencode

import typer

from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from moescope.exchange.presence import ADDRESS, TOKEN, read_notice
from moescope.exchange.users import AGENT_UID, check_owner
from moescope.http import bearer, send, split_login

DEFAULT_URL = "http://127.0.0.1:9663"

T = TypeVar("T")

Dir = Annotated[Path | None, typer.Option("--dir", help="The exchange folder. By default MOESCOPE_DIR, else your own.")]
Url = Annotated[str | None, typer.Option("--url", help="The agent's address. A write then needs MOESCOPE_TOKEN.")]
ModelLabel = Annotated[str | None, typer.Option("--model", help="The model, where the agent watches several.")]
EngineLabel = Annotated[str | None, typer.Option("--engine", help="The engine, where the agent watches several.")]


def shared_token() -> str | None:
    """From MOESCOPE_TOKEN, or from the file that MOESCOPE_TOKEN_FILE names if this user can read it."""
    token = os.environ.get("MOESCOPE_TOKEN", "")
    if not token and (path := os.environ.get("MOESCOPE_TOKEN_FILE")):
        with suppress(OSError, UnicodeDecodeError):
            token = Path(os.path.expanduser(path)).read_text("ascii")
    return token.strip() or None


@dataclass
class Client:
    url: str
    token: str | None
    labels: dict[str, str | None]  # `model` and `engine`, for every request
    refusal: str  # what to say if the agent wants a token that it did not get

    @classmethod
    def find(cls, dir: Path | None, url: str | None, model: str | None = None, engine: str | None = None) -> Client:
        """The agent at `url`, else the one that watches the folder, else the one at the default address."""
        folder = Folder.at(dir)
        address, token = read_notice(folder, ADDRESS), shared_token()
        if url is None and address is None and (dir or os.environ.get("MOESCOPE_DIR")):
            raise MoescopeError(f"no agent watches {folder.root}; start one with `moescope agent --dir {folder.root}`")
        refusal = "the agent refused the token; run as its user with --dir, or set MOESCOPE_TOKEN"
        if token and address and not url:
            try:  # Whoever can write the address could point it at a server of their own.
                for path in (folder.agent, folder.agent / ADDRESS):
                    check_owner(path, path.lstat().st_uid, AGENT_UID)
            except OSError as error:
                token, refusal = None, f"MOESCOPE_TOKEN was not sent: {error}"
        url, _ = split_login(url or address or DEFAULT_URL, "the agent's address")
        if dir and address and url != address:
            raise MoescopeError(f"--dir names the agent at {address}, and --url another address; give one of them")
        if url == address:  # A folder's token goes only to that folder's agent.
            token = read_notice(folder, TOKEN) or token
        return cls(url, token, {"model": model, "engine": engine}, refusal)

    def call(self, method: str, route: str, kind: type[T], body: Any = None, *, timeout: float = 30, **query: Any) -> T:
        """The answer of /api/v1/`route`, as a `kind`. Raises MoescopeError with the agent's reason."""
        import msgspec

        asked = urlencode({name: value for name, value in (self.labels | query).items() if value is not None})
        authorization = None if method == "GET" else bearer(self.token)
        content = None if body is None else json.dumps(body).encode()
        try:
            response = send(method, f"{self.url}/api/v1/{route}?{asked}", authorization, timeout, content)
        except ConnectionError as error:
            raise MoescopeError(f"no agent answers at {self.url!r} ({error}); give --dir or --url") from None
        if response.status == 401:
            raise MoescopeError(self.refusal)
        if kind is bytes and response.status == 200:
            return cast(T, response.data)
        try:
            answer = response.json()
        except (ValueError, RecursionError):
            raise MoescopeError(f"{self.url!r} answered {response.status}, and not as a moescope agent") from None
        if response.status >= 400:
            raise MoescopeError(str(answer.get("detail", answer) if isinstance(answer, dict) else answer))
        try:
            return msgspec.convert(answer, kind)
        except msgspec.ValidationError as error:
            raise MoescopeError(f"{self.url!r} is no moescope agent that this version can read: {error}") from None
