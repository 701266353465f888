"""What a tuning really costs: a transformers model is run on the same text with and without it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moescope.errors import MoescopeError
from moescope.hook.engines.transformers.layers import find_layers
from moescope.hook.engines.transformers.steering import TransformersSteering
from moescope.hook.recording.entropy import token_entropy
from moescope.hook.steering.router import by_expert
from moescope.hook.steering.shadow import ShadowRouter
from moescope.offline.taps import tapped
from moescope.routing.measures import elbi
from moescope.routing.steps import Array
from moescope.routing.tuning import Forecast, Tuning
from moescope_rebalance import bias

SAMPLE_TOKENS = 4096


@dataclass(frozen=True)
class Run:
    """One prompt of T tokens, through L layers of E experts."""

    log_probabilities: Tensor  # [T - 1, vocabulary]
    losses: Tensor  # [T - 1] nats
    logits: Tensor  # [L, T, E] of the routers
    counts: Array  # [L, E]


class Evaluator:
    """Runs one prompt at a time, so that no padding passes through a router. `close` restores the model."""

    def __init__(self, model: nn.Module) -> None:
        self._runner: Any = model
        self._stack = find_layers(model)
        self.model = self._stack.model
        if not all(layer.probe and layer.visible for layer in self._stack.layers):
            raise MoescopeError(f"cannot evaluate {type(model).__name__}: its routers' logits are out of reach")
        self._steering = TransformersSteering(self._stack)

    def close(self) -> None:
        self._steering.remove()

    def run(self, tuning: Tuning, prompt: Sequence[int]) -> Run:
        logits: dict[int, Tensor] = {}
        counts: dict[int, Tensor] = {}

        def keep_counts(row: int, ids: Tensor) -> None:
            ids = ids.flatten().cpu()
            counts[row] = by_expert(torch.ones_like(ids), ids, self.model.experts)

        def keep_logits(row: int, values: Tensor) -> None:
            logits[row] = values.float().cpu()

        try:
            self._steering.prepare(tuning)()
        except ValueError as error:
            raise MoescopeError(str(error)) from None
        inputs = torch.tensor([prompt], device=self._runner.device)
        with torch.no_grad(), tapped(self._stack, keep_counts, keep_logits):
            predicted = self._runner(inputs, use_cache=False).logits[0, :-1].float().log_softmax(-1)
        losses = -predicted.gather(1, inputs[0, 1:, None].to(predicted.device))[:, 0]
        all_logits, all_counts = (torch.stack([kept[row] for row in sorted(kept)]) for kept in (logits, counts))
        return Run(predicted, losses, all_logits, all_counts.numpy())

    def forecast(self, candidates: Sequence[Tuning], logits: Tensor) -> Forecast:
        """The shadow router's forecast on unsteered `logits` [L, T, E]."""
        scores = self._stack.logits_scoring == "probabilities"
        shadow = ShadowRouter(candidates, self.model, self._steering.select, Tuning(), scores=scores)
        shadow.take(logits[:, :: -(-logits.shape[1] // SAMPLE_TOKENS)], None)
        return shadow.forecast()

    def fit_bias(self, prompts: Iterable[Sequence[int]], bound: float, beside: Tuning) -> Array:
        """The bias [L, E] that `rebalance --bias` would fit on these prompts, to go with the tuning `beside`."""
        logits: list[Tensor] = []
        counts = np.zeros((len(self.model.layers), self.model.experts))
        for prompt in prompts:
            run = self.run(Tuning(), prompt)
            counts += run.counts
            logits += [run.logits] * (sum(part.shape[1] for part in logits) < SAMPLE_TOKENS)
        tried = bias.candidates(self.model, beside, counts, bound)
        return bias.evenest(tried, self.forecast(tried, torch.cat(logits, 1)))

    def compare(self, tunings: Sequence[Tuning], prompts: Iterable[Sequence[int]]) -> list[dict[str, float]]:
        """The figures of the neutral tuning, and then of each of `tunings`."""
        every = [Tuning(), *tunings]
        sums = np.zeros((len(every), 6))
        counts = np.zeros((len(every), len(self.model.layers), self.model.experts))
        logits: list[Tensor] = []
        tokens = routed = 0
        for prompt in prompts:
            plain = self.run(every[0], prompt)
            logits += [plain.logits] * (routed < SAMPLE_TOKENS)
            tokens, routed = tokens + len(prompt) - 1, routed + len(prompt)
            for at, tuning in enumerate(every):
                run = self.run(tuning, prompt) if at else plain
                sums[at] += self._sums(run, plain)
                counts[at] += run.counts
        moved = np.nanmean(self.forecast(every, torch.cat(logits, 1)).moved, axis=1)
        figures = []
        for at, (loss, extra, squares, divergence, changed, entropy) in enumerate((sums / tokens).tolist()):
            own = {"elbi": float(elbi(counts[at]).mean()), "entropy": entropy * tokens / routed}
            against = {
                "moved": float(moved[at]),
                "cost": math.expm1(extra),
                "error": math.sqrt(max(squares - extra**2, 0) / tokens),
                "divergence": max(divergence, 0),
                "changed": changed,
            }
            figures.append(own | {"perplexity": math.exp(loss), "tokens": tokens} | (against if at else {}))
        return figures

    def _sums(self, run: Run, plain: Run) -> list[float]:
        ours, theirs, extra = run.log_probabilities, plain.log_probabilities, run.losses - plain.losses
        divergence = (theirs.exp() * (theirs - ours)).nansum()  # Kullback-Leibler, from the unsteered outputs
        entropy = token_entropy(run.logits, self._stack.logits_scoring).mean(0)
        parts = run.losses, extra, extra**2, divergence, ours.argmax(-1) != theirs.argmax(-1), entropy
        return [float(part.sum()) for part in parts]
