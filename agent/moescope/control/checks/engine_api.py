"""The requests of a check, in each engine's own API."""

from __future__ import annotations

import ipaddress
import json
import math
import socket
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec

from moescope.control.checks.problems import Mendable, NotReady, Unresponsive, mendable
from moescope.errors import MoescopeError, printable
from moescope.exchange.reports import Api, Checkable
from moescope.http import bearer, send
from moescope.routing.check_input import CheckInput

T = TypeVar("T")

KEY_REMEDY = (
    "Give the agent the key in MOESCOPE_CHECK__API_KEY, or in the file that `check.api_key_file` names. "
    "In Kubernetes, name its Secret in the annotation moescope.io/api-key-secret."
)
_REFUSED_REMEDY = "The engine's log may say more. To do without checks, set `check.enabled` to false."


class Answer(NamedTuple):
    loss: list[float] | None  # of each token of the prompt after the first
    generated: list[int]


@dataclass
class _Tokens:
    tokens: list[int]


@dataclass
class _Logprob:
    logprob: float | None


@dataclass
class _Choice:
    token_ids: list[int]
    prompt_logprobs: list[dict[int, _Logprob] | None] | None = None


@dataclass
class _Completion:
    choices: list[_Choice]


@dataclass
class _Meta:
    input_token_logprobs: list[tuple[float | None, int, Any]] | None = None


@dataclass
class _Generation:
    output_ids: list[int]
    meta_info: _Meta


class EngineApi:
    """Every method raises MoescopeError with the reason."""

    def __init__(self, kind: str, api: Api, key: str | None, timeout: float) -> None:
        self._kind = kind
        self._url = f"{'https' if api.tls else 'http'}://{_own_address(api)}:{api.port}"
        with mendable(KEY_REMEDY):
            self._authorization = bearer(key)
        self._timeout = timeout

    def require_awake(self) -> None:
        if (status := self._send("GET", "/health").status) != 200:
            raise Unresponsive(f"the engine's /health answers {status}, as it does while it starts or drains")
        # Where vLLM lacks one of these routes, it also lacks the one that would cause the state.
        for state in ("sleeping", "paused") if self._kind == "vllm" else ():
            response = self._send("GET", f"/is_{state}")
            if response.status == 200 and self._read(response, dict[str, Any]).get(f"is_{state}"):
                raise NotReady(f"the engine is {state}")

    def encode(self, text: str, first: bool) -> list[int]:
        response = self._send("POST", "/tokenize", {"prompt": text, "add_special_tokens": first})
        return self._read(response, _Tokens, "tokenise the check's text").tokens

    def complete(self, id: str, given: CheckInput, replica: Checkable) -> Answer:
        """Greedy, whatever the model's own defaults. No prefix cache has seen the id, which is also its salt."""
        sampling = {"temperature": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
        sampling |= {"ignore_eos": True}
        complete = self._complete_vllm if self._kind == "vllm" else self._complete_sglang
        logprobs, generated = complete(id, given, replica, sampling)
        if len(logprobs) != len(given.prompt) - 1:
            return Answer(None, generated)
        return Answer([math.nan if value is None else -value for value in logprobs], generated)  # JSON has no NaN.

    def _complete_vllm(
        self, id: str, given: CheckInput, replica: Checkable, sampling: dict[str, Any]
    ) -> tuple[list[float | None], list[int]]:
        body = {"prompt": given.prompt, "max_tokens": len(given.answer), "request_id": id, "cache_salt": id}
        body |= sampling | {"return_token_ids": True, "prompt_logprobs": 0 if replica.room_for_loss else None}
        headers = {} if replica.route is None else {"X-data-parallel-rank": str(replica.route)}
        response = self._send("POST", "/v1/completions", body, headers)
        if replica.room_for_loss and response.status >= 400 and b"not JSON compliant" in response.data:
            return [None] * (len(given.prompt) - 1), []  # vLLM cannot write a log-probability that is not finite.
        choices = self._read(response, _Completion).choices
        if not choices:
            raise MoescopeError("the engine's answer to the check is empty")
        pairs = zip((choices[0].prompt_logprobs or [])[1:], given.prompt[1:], strict=False)
        return [entry[token].logprob for entry, token in pairs if entry and token in entry], choices[0].token_ids

    def _complete_sglang(
        self, id: str, given: CheckInput, replica: Checkable, sampling: dict[str, Any]
    ) -> tuple[list[float | None], list[int]]:
        body: dict[str, Any] = {"input_ids": given.prompt, "rid": id, "extra_key": id, "routed_dp_rank": replica.route}
        body |= {"sampling_params": sampling | {"max_new_tokens": len(given.answer)}, "log_metrics": False}
        if replica.room_for_loss:
            body |= {"return_logprob": True, "logprob_start_len": 0}
        answer = self._read(self._send("POST", "/generate", body), _Generation)
        entries = answer.meta_info.input_token_logprobs or []
        return [entry[0] for entry in entries[1:]], answer.output_ids[-len(given.answer) :]

    def _send(self, method: str, route: str, body: Any = None, headers: dict[str, str] | None = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        try:
            # The engine's certificate names its service, and not the address on this machine.
            url = self._url + route
            response = send(method, url, self._authorization, self._timeout, content, headers=headers, verify=False)
        except ConnectionError as error:
            kind = Unresponsive if method == "GET" else MoescopeError
            raise kind(f"the engine does not answer at {self._url} ({error})") from None
        if response.status in (401, 403):
            wrong = "refuses the agent's" if self._authorization else "wants an"
            raise Mendable(f"the engine {wrong} API key", KEY_REMEDY)
        return response

    @staticmethod
    def _read(response: Any, kind: type[T], task: str = "run the check") -> T:
        if response.status != 200:
            said = printable(response.data[:300].decode(errors="replace"))
            raise Mendable(f"the engine would not {task}: {response.status} {said}", _REFUSED_REMEDY)
        try:
            return msgspec.json.decode(response.data, type=kind)
        except msgspec.DecodeError as error:
            raise MoescopeError(f"the engine would not {task}: its answer is not as expected ({error})") from None


def _own_address(api: Api) -> str:
    """The address comes from the exchange folder. The key must not leave this machine on the word of a file."""
    try:
        family, _, _, _, (host, *_) = socket.getaddrinfo(api.host or "0.0.0.0", api.port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind((host, 0))
    except (OSError, ValueError, OverflowError):
        raise MoescopeError(
            f"the engine listens on {printable(api.host)}, which is no address of this machine"
        ) from None
    address = ipaddress.ip_address(host)
    if address.version == 6:
        return "[::1]" if address.is_unspecified else f"[{address}]"
    return "127.0.0.1" if address.is_unspecified else str(address)
