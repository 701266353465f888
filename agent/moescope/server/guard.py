"""What every request passes before a route sees it."""

from __future__ import annotations

import hmac
from collections.abc import Callable

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 16 << 20
_READS = ("GET", "HEAD", "OPTIONS")
_TOO_LARGE = f"a request may have at most {MAX_BODY_BYTES >> 20} MiB"


class Guard:
    """Whatever is not a read needs the token, so that no new route can forget to ask. Bodies are bounded."""

    def __init__(self, app: ASGIApp, tokens: Callable[[], list[str]]) -> None:
        self._app = app
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            await refusal(scope, receive, send)
            return
        received = 0

        async def bounded() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        await self._app(scope, bounded, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = dict(scope["headers"])
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            return JSONResponse({"detail": _TOO_LARGE}, 413, {"Connection": "close"})
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        known = any(hmac.compare_digest(token, valid.encode()) for valid in self._tokens())
        if scope["method"] in _READS or (scheme.lower() == b"bearer" and known):
            return None
        return JSONResponse({"detail": "this needs the agent's bearer token"}, 401, {"WWW-Authenticate": "Bearer"})
