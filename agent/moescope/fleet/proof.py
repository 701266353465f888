"""How two sides prove to each other that they have the token, without sending it.

A peer's address may be stale or wrong, so a bearer token would leak. Instead a request is signed with the token, and
its answer is signed together with the request's signature. An answer so fits one request only. A write must also quote
a challenge from an earlier answer, which its agent accepts once, so it cannot be repeated or taken to another agent.
"""

import hashlib
import hmac
import secrets
from dataclasses import astuple, dataclass
from typing import Self

SCHEME = "Moescope"  # of a request's Authorization header
ANSWER_HEADER = "Moescope-Proof"


@dataclass(frozen=True)
class Proof:
    """It carries the body's digest, so that it can be verified before any of the body is read."""

    challenge: str
    digest: str
    signature: str

    @classmethod
    def of(cls, token: str, subject: str, challenge: str, body: bytes) -> Self:
        digest = hashlib.sha256(body).hexdigest()
        return cls(challenge, digest, _signature(token, subject, challenge, digest))

    @classmethod
    def parse(cls, header: str) -> Self:
        """A header that is no proof gives one that no token has made."""
        parts = header.split(".")
        return cls(*parts) if len(parts) == 3 and header.isascii() else cls("", "", "")

    def __str__(self) -> str:
        return ".".join(astuple(self))

    def made_with(self, token: str, subject: str) -> bool:
        return hmac.compare_digest(self.signature, _signature(token, subject, self.challenge, self.digest))

    def covers(self, body: bytes) -> bool:
        return self.digest == hashlib.sha256(body).hexdigest()


def new_challenge() -> str:
    return secrets.token_hex(16)


def request_subject(method: str, path: str, query: str) -> str:
    return f"request {method} {path}?{query}"


def answer_subject(request: Proof, status: int) -> str:
    return f"answer {request.signature} {status}"


def _signature(token: str, *parts: str) -> str:
    return hmac.new(token.encode(), "\n".join(parts).encode(), "sha256").hexdigest()
