"""Requests whose answers and routes are known beforehand, from transformers."""

import re
import threading
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np
import torch

from tests.support.vllm import reference_counts

NEW_TOKENS = 3
_MARGIN = 1e-3  # between logits, far above the rounding by which engines differ


@dataclass(frozen=True)
class Known:
    prompt: list[int]
    answer: list[int]
    counts: np.ndarray  # [L, E]


class Workload:
    """Pieces of English, a token a letter. None has a near tie, which an engine might break either way."""

    def __init__(self, model, requests=400):
        self.requests, self._model, self._lock = [], model, threading.Lock()
        text, random = _prose(), np.random.default_rng(0)
        while len(self.requests) < requests:
            start = random.integers(len(text) - 200)
            prompt = list(text[start : start + random.integers(40, 160)])
            if answer := _clear_answer(model, prompt):
                self.requests.append(Known(prompt, answer, reference_counts(model, [prompt], [answer])))

    def counts(self, request, answer):
        """[L, E] without steering. Under it the answer may be another, whose tokens are routed too."""
        if answer == request.answer:
            return request.counts
        with self._lock:
            return reference_counts(self._model, [request.prompt], [answer])


def _prose():
    """Without the ruled lines of its tables. Among so few tokens, the agent cannot tell that those repeat."""
    text = re.sub(r"[-=*+|~]{2,}", "", " ".join(text for _, text in sorted(topics.items())))
    return " ".join(text.split()).encode("ascii", "ignore")


@torch.no_grad()
def _clear_answer(model, prompt):
    top_k, answer = model.config.num_experts_per_tok, []
    for _ in range(NEW_TOKENS):
        output = model(torch.tensor([prompt + answer]), output_router_logits=True)
        if min(_gap(output.logits[0, -1], 1), _gap(torch.stack(output.router_logits), top_k)) < _MARGIN:
            return None
        answer.append(int(output.logits[0, -1].argmax()))
    return answer


def _gap(logits, chosen):
    """The least lead of the last choice over the next."""
    best = logits.topk(chosen + 1).values
    return float((best[..., -2] - best[..., -1]).min())
