"""Every token's experts, router entropy and loss, from a transformers model that is run for the purpose."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from moescope.errors import MoescopeError
from moescope.formats import Routes
from moescope.formats.trace import NO_LOSS
from moescope.hook.engines.transformers.layers import find_layers
from moescope.hook.recording.entropy import token_entropy
from moescope.offline.loss import has_head, next_token_loss
from moescope.offline.taps import tapped
from moescope.routing.variety import Variety


class Tracer:
    """Runs one prompt at a time, so that no padding passes through a router."""

    def __init__(self, model: nn.Module, *, with_loss: bool = True) -> None:
        self._runner: Any = model
        self._stack = find_layers(model)
        self.model = self._stack.model
        self.has_loss = with_loss and has_head(model, self._stack.module)
        self._has_logits = all(layer.probe for layer in self._stack.layers if layer.visible)
        self._variety = Variety()

    def routes(self, token_ids: Sequence[int], new_tokens: int = 0) -> Routes:
        """The routing of a prompt, and of up to `new_tokens` tokens that the model then writes greedily.

        Only the prompt has a loss: the answer is the model's own choice, and another model would write another.
        """
        inputs = prompt = torch.tensor([token_ids], device=self._runner.device)
        chosen: defaultdict[int, list[torch.Tensor]] = defaultdict(list)  # each layer's ids [T, k], pass by pass
        entropies: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        prefill: list[Any] = []  # the decoder's output on the prompt

        def keep_ids(row: int, ids: torch.Tensor) -> None:
            chosen[row].append(ids)

        def keep_entropy(row: int, logits: torch.Tensor) -> None:
            entropies[row].append(token_entropy(logits, self._stack.logits_scoring))

        def keep_prefill(_: nn.Module, args: Any, output: Any) -> None:
            if not prefill:
                prefill.append(output)

        taps = tapped(self._stack, keep_ids, keep_entropy)
        with torch.no_grad(), taps, self._stack.module.register_forward_hook(keep_prefill):
            try:
                if new_tokens:
                    # The last token written never passes through the model.
                    options = {"max_new_tokens": new_tokens + 1, "do_sample": False, "num_beams": 1}
                    inputs = self._runner.generate(inputs, attention_mask=torch.ones_like(inputs), **options)[:, :-1]
                else:
                    self._stack.module(input_ids=inputs, use_cache=False)
                loss = None
                if self.has_loss:
                    loss = np.full(inputs.shape[1], NO_LOSS, np.float32)
                    loss[: len(token_ids) - 1] = next_token_loss(self._runner, self._stack.module, prefill[0], prompt)
            except torch.OutOfMemoryError:
                raise MoescopeError("the GPU ran out of memory; lower --max-tokens, or give --device auto") from None
        tokens, layers = inputs.shape[1], len(self.model.layers)
        ids = np.full((tokens, layers, self.model.top_k), -1, np.int32)
        entropy = np.zeros((tokens, layers), np.float32)
        for row, passes in chosen.items():
            own = torch.cat(passes).cpu().numpy()
            if len(own) != tokens:
                raise MoescopeError(f"layer {self.model.layers[row]} routed {len(own)} rows for {tokens} tokens")
            # Some families number experts that compute nothing after the real ones.
            ids[:, row, : own.shape[1]] = np.where((own >= 0) & (own < self.model.experts), own, -1)
            if self._has_logits:
                entropy[:, row] = torch.cat(entropies[row]).cpu().numpy()
        first = self._variety.firsts(inputs[0].cpu().numpy())
        digest = hashlib.sha256(np.array(token_ids, "<i8").tobytes()).digest()
        return Routes(ids, entropy if self._has_logits else None, first, loss, digest)
