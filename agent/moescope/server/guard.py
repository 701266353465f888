"""What every request passes before a route sees it."""

from __future__ import annotations

import hmac
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moescope.fleet.proof import ANSWER_HEADER, SCHEME, Proof, answer_subject, new_challenge, request_subject

MAX_BODY_BYTES = 16 << 20
_READS = ("GET", "HEAD", "OPTIONS")
_OPEN_CHALLENGES = 256  # A peer whose challenge has been forgotten only has to ask twice.


@dataclass
class Guard:
    """Bounds the body. With `tokens`, whatever is not a read needs one, so that no new route can forget to ask.

    A peer proves the token instead of sending it, and gets a proof with its answer.
    """

    app: ASGIApp
    tokens: Callable[[], list[str]] | None = None
    max_bytes: int = MAX_BODY_BYTES
    _challenges: deque[str] = field(default_factory=lambda: deque(maxlen=_OPEN_CHALLENGES), init=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        headers, receive = dict(scope["headers"]), self._bounded(receive)
        scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
        if int(headers.get(b"content-length", 0)) > self.max_bytes:
            await JSONResponse({"detail": self._too_large}, 413, {"Connection": "close"})(scope, receive, send)
        elif scheme == SCHEME.encode():
            await self._answer_peer(Proof.parse(credentials.decode("latin-1")), scope, receive, send)
        elif scope["method"] in _READS or self._accepts(scheme, credentials):
            await self.app(scope, receive, send)
        else:
            await _unauthorised()(scope, receive, send)

    @property
    def _too_large(self) -> str:
        return f"a request may have at most {self.max_bytes >> 20} MiB"

    def _accepts(self, scheme: bytes, token: bytes) -> bool:
        if self.tokens is None:
            return True
        return scheme.lower() == b"bearer" and any(hmac.compare_digest(token, own.encode()) for own in self.tokens())

    def _bounded(self, receive: Receive) -> Receive:
        received = 0

        async def bounded() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self.max_bytes:
                raise HTTPException(413, self._too_large)
            return message

        return bounded

    async def _answer_peer(self, proof: Proof, scope: Scope, receive: Receive, send: Send) -> None:
        subject = request_subject(scope["method"], scope["path"], scope["query_string"].decode("latin-1"))
        token = next((own for own in (self.tokens() if self.tokens else ()) if proof.made_with(own, subject)), None)
        try:
            body = await Request(scope, receive).body() if token else b""
        except (ClientDisconnect, HTTPException):
            token = None
        if token is None or not proof.covers(body):
            await _unauthorised()(scope, receive, send)
            return
        app = self.app if scope["method"] in _READS or self._spend(proof.challenge) else _unauthorised()
        unread: list[Message] = [{"type": "http.request", "body": body}]
        messages: list[Message] = []

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def keep(message: Message) -> None:
            messages.append(message)

        await app(scope, receive_again, keep)
        start, content = messages[0], b"".join(message.get("body", b"") for message in messages)
        self._challenges.append(challenge := new_challenge())
        answer = Proof.of(token, answer_subject(proof, start["status"]), challenge, content)
        await send({**start, "headers": [*start["headers"], (ANSWER_HEADER.encode(), str(answer).encode())]})
        await send({"type": "http.response.body", "body": content})

    def _spend(self, challenge: str) -> bool:
        if is_open := challenge in self._challenges:
            self._challenges.remove(challenge)
        return is_open


def _unauthorised() -> JSONResponse:
    return JSONResponse({"detail": "this needs the agent's bearer token"}, 401, {"WWW-Authenticate": "Bearer"})
