"""What every request passes before a route sees it."""

from __future__ import annotations

import hmac
from collections.abc import Callable
from dataclasses import dataclass

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 16 << 20
_READS = ("GET", "HEAD", "OPTIONS")


@dataclass
class Guard:
    """Bounds the body. With `tokens`, whatever is not a read needs one, so that no new route can forget to ask."""

    app: ASGIApp
    tokens: Callable[[], list[str]] | None = None
    max_bytes: int = MAX_BODY_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            await refusal(scope, receive, send)
            return
        received = 0

        async def bounded() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self.max_bytes:
                raise HTTPException(413, self._too_large)
            return message

        await self.app(scope, bounded, send)

    @property
    def _too_large(self) -> str:
        return f"a request may have at most {self.max_bytes >> 20} MiB"

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = dict(scope["headers"])
        if int(headers.get(b"content-length", 0)) > self.max_bytes:
            return JSONResponse({"detail": self._too_large}, 413, {"Connection": "close"})
        if self.tokens is None or scope["method"] in _READS:
            return None
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and any(hmac.compare_digest(token, valid.encode()) for valid in self.tokens()):
            return None
        return JSONResponse({"detail": "this needs the agent's bearer token"}, 401, {"WWW-Authenticate": "Bearer"})
