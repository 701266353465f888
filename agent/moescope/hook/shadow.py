"""The shadow router: what other settings would have done to a sample of live logits."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moescope.exchange.orders import Trial
from moescope.hook.counting import Layers
from moescope.hook.entropy import token_entropy
from moescope.hook.steering import Select, by_expert, find_weighting, shaped, unbiased
from moescope.routing import measures
from moescope.routing.model import Model
from moescope.routing.tuning import Tuning

MIN_ROWS = 32
_MAX_CELLS = 1 << 23  # of logits kept on the device, over all layers


class Shadow:
    """One trial. It keeps the logits that the recorder samples, which never leave the process."""

    def __init__(self, trial: Trial, model: Model, select: Select, in_force: Tuning, *, scores: bool = False) -> None:
        """`scores`: the samples are probabilities rather than logits."""
        self.trial = trial
        self._model = model
        self._select = select
        self._scores = scores
        self._tau = in_force.dense(model)[0]
        self._wanted = min(trial.rows, max(MIN_ROWS, _MAX_CELLS // (len(model.layers) * model.experts)))
        self._samples: list[tuple[list[Tensor | None], Tensor | None]] = []
        self._rows = 0
        self._deadline = time.monotonic() + trial.seconds

    def take(self, logits: Layers, valid: Tensor | None) -> bool:
        """Keeps one step's sample, [L, R, E] and [R]. Returns whether there is now enough."""
        if isinstance(logits, Tensor):
            layers: list[Tensor | None] = list(logits.detach().clone().unbind())
        else:
            layers = [None if rows is None else rows.detach().clone() for rows in logits]
        self._samples.append((layers, valid))
        rows = max((len(rows) for rows in layers if rows is not None), default=0)
        self._rows += int(valid.sum()) if valid is not None and valid.is_cpu else rows
        return self._rows >= (self._wanted if time.monotonic() < self._deadline else MIN_ROWS)

    def forecast(self) -> dict[str, Any]:
        """JSON: tokens sampled [L]; and ELBI, entropy and the share of weight moved, each [candidates, L]."""
        model, candidates = self._model, self.trial.candidates
        settings = [np.stack(arrays) for arrays in zip(*(each.dense(model) for each in candidates), strict=True)]
        results = np.full((3, len(candidates), len(model.layers)), np.nan)
        tokens = [0] * len(model.layers)
        for row in range(len(model.layers)):
            logits = self._logits(row)
            if logits is not None and len(logits):
                tokens[row] = len(logits)
                own = (torch.from_numpy(array[:, row]).to(logits.device) for array in settings)
                results[:, :, row] = self._route(row, logits, *own)
        listed = [
            [[x if math.isfinite(x) else None for x in row] for row in part] for part in results.round(5).tolist()
        ]
        return dict(zip(("elbi", "entropy", "moved"), listed, strict=True), tokens=tokens, layers=model.layers)

    def _logits(self, row: int) -> Tensor | None:
        """The layer's real, finite rows, as they were before the temperature in force."""
        parts = [
            rows if valid is None else rows[valid.to(rows.device)]
            for layers, valid in self._samples
            if (rows := layers[row]) is not None
        ]
        if not parts:
            return None
        logits = torch.cat(parts).float()
        logits = (logits.clamp_min(1e-30).log() if self._scores else logits) * float(self._tau[row])
        return logits[logits.amax(-1).isfinite()]

    def _route(self, row: int, logits: Tensor, tau: Tensor, bias: Tensor, cooldown: Tensor) -> list[Any]:
        """All K candidates in one call of the router. logits [R, E], tau [K], bias [K, E], cooldown [K] -> [3][K]"""
        model = self._model
        cooling = cooldown[:, None, None] if cooldown.any() else None
        tempered, biased = (part.flatten(0, 1) for part in shaped(logits, tau[:, None, None], bias[:, None], cooling))
        weights, ids = self._select(row, biased.clone())
        if bias.any():
            weighting = find_weighting(self._select, row, model, logits.device) or "constant"
            weights = unbiased(weights, ids, tempered, biased, model.scoring, weighting)
        weights, ids = weights.unflatten(0, (len(tau), -1)), ids.unflatten(0, (len(tau), -1))
        counts = by_expert(torch.ones_like(weights).flatten(1), ids.flatten(1), model.experts)
        shares = torch.nn.functional.normalize(by_expert(weights, ids, model.experts), 1, -1)
        moved = (shares - shares[0]).abs().sum(-1).mean(-1) / 2
        entropy = token_entropy(tempered, model.scoring).view(len(tau), -1).mean(-1)
        return [measures.elbi(counts.cpu().numpy()), entropy.tolist(), moved.tolist()]
