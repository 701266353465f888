"""Calls to other agents. Nothing is read from one that has not proved the token."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar, cast
from urllib.parse import urlencode

import msgspec

from moescope.errors import MoescopeError
from moescope.fleet.proof import ANSWER_HEADER, SCHEME, Proof, answer_subject, new_challenge, request_subject
from moescope.http import send

# An agent answers from memory, but under a lock that a scrape or a tick may hold, and on a quarter of a CPU.
TIMEOUT_SECONDS = 5.0
_UNPROVED = "it did not prove the token: it has another one, is of an earlier release, or is no agent"

T = TypeVar("T")
K = TypeVar("K")


class NoAnswer(MoescopeError):
    """Nothing came back that an agent with the token has made."""


class Peer:
    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self._token = token
        self._challenge = ""  # from its latest answer

    def call(
        self,
        method: str,
        route: str,
        kind: type[T],
        body: Any = None,
        *,
        timeout: float = TIMEOUT_SECONDS,
        **query: Any,
    ) -> T:
        """The answer of /api/v1/`route`, as a `kind`. Raises MoescopeError with the reason."""
        asked = urlencode({name: value for name, value in query.items() if value is not None})
        request = method, f"/api/v1/{route}", asked, b"" if body is None else msgspec.json.encode(body), timeout
        status, data = self._exchange(*request)
        if status == 401:  # It wants a fresh challenge, which came with that answer.
            status, data = self._exchange(*request)
        try:
            if status != 200:
                raise MoescopeError(str(msgspec.json.decode(data, type=dict).get("detail")))
            return cast(T, data) if kind is bytes else msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError as error:
            raise MoescopeError(f"its answer ({status}) is not one that this release can read: {error}") from None

    def _exchange(self, method: str, path: str, query: str, body: bytes, timeout: float) -> tuple[int, bytes]:
        challenge = new_challenge() if method == "GET" else self._challenge or new_challenge()
        asked = Proof.of(self._token, request_subject(method, path, query), challenge, body)

        def is_proved(status: int, headers: Mapping[str, str]) -> bool:
            return Proof.parse(headers.get(ANSWER_HEADER, "")).made_with(self._token, answer_subject(asked, status))

        try:
            answer = send(method, f"{self.url}{path}?{query}", f"{SCHEME} {asked}", timeout, body, wanted=is_proved)
        except ConnectionError as error:
            raise NoAnswer(f"it does not answer ({error})") from None
        proof = Proof.parse(answer.headers.get(ANSWER_HEADER, ""))
        if not (is_proved(answer.status, answer.headers) and proof.covers(answer.data)):
            raise NoAnswer(_UNPROVED)
        self._challenge = proof.challenge
        return answer.status, answer.data


def in_background(work: Callable[[], T]) -> Future[T]:
    """A pool's threads would keep the process from ending while a peer trickles its answer."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="peer", daemon=True).start()
    return future


def ask_each(
    targets: Iterable[K], ask: Callable[[K], T], seconds: float = TIMEOUT_SECONDS
) -> tuple[dict[K, T], dict[K, str]]:
    """Asks all at once, and returns within `seconds`: the answers, and why the others gave none."""
    futures = {target: in_background(partial(ask, target)) for target in targets}
    done = wait(futures.values(), seconds).done
    answers, failures = {}, {}
    for target, future in futures.items():
        if future not in done:
            failures[target] = f"it does not answer within {seconds:g} s"
        elif error := future.exception():
            failures[target] = str(error) if isinstance(error, MoescopeError) else repr(error)
        else:
            answers[target] = future.result()
    return answers, failures


def ask_twice(targets: Iterable[K], ask: Callable[[K], T]) -> tuple[dict[K, T], dict[K, str]]:
    """As `ask_each`, with a second try for those that fail: among hundreds of pods, one is always briefly busy."""
    targets = list(targets)
    answers, failures = ask_each(targets, ask)
    late, failures = ask_each(failures, ask)
    answers |= late
    return {target: answers[target] for target in targets if target in answers}, failures
