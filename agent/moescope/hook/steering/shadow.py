"""The shadow router: what other tunings would have done to a sample of live logits."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moescope.hook.recording.counting import Layers
from moescope.hook.recording.entropy import token_entropy
from moescope.hook.steering.router import Select, by_expert, find_weighting, shaped, unbiased
from moescope.routing import measures
from moescope.routing.model import Model
from moescope.routing.tuning import Forecast, Tuning

MIN_ROWS = 32
_MAX_CELLS = 1 << 23  # of logits kept on the device, over all layers
_SLICE_SECONDS = 0.01
_SLICE_SHARE = 0.25  # of the time between steps, where that is longer


class ShadowRouter:
    """One dry run. It keeps the logits that it is given, which never leave the process."""

    def __init__(
        self, candidates: Sequence[Tuning], model: Model, select: Select, in_force: Tuning, *, scores: bool = False
    ) -> None:
        """`scores`: the samples are probabilities rather than logits."""
        self._model = model
        self._select = select
        self._scores = scores
        self._tau = in_force.dense(model)[0]
        self._samples: list[tuple[list[Tensor | None], Tensor | None]] = []
        self._rows = 0
        self._candidates = [np.stack(part) for part in zip(*(each.dense(model) for each in candidates), strict=True)]
        self._results = np.full((3, len(candidates), len(model.layers)), np.nan)
        self._tokens: list[int] = []  # of the layers that are done

    def sample_live(self, rows: int, seconds: float) -> None:
        """Prepares `step` to gather `rows` tokens, or after `seconds` at least MIN_ROWS."""
        self._wanted = min(rows, max(MIN_ROWS, _MAX_CELLS // (len(self._model.layers) * self._model.experts)))
        self._started, self._patience, self._steps = time.monotonic(), seconds, 0

    def step(self, logits: Layers, valid: Tensor | None) -> Forecast | None:
        """Takes each step's sample, [L, R, E] and [R], until it gives the forecast."""
        self._steps += 1
        waited = time.monotonic() - self._started
        if not self._tokens:
            self.take(logits, valid)
        if self._rows < (self._wanted if waited < self._patience else MIN_ROWS):
            return None
        # The layers are spread over several steps, so that no request sees one long stall.
        return self.forecast() if self._advance(max(_SLICE_SECONDS, _SLICE_SHARE * waited / self._steps)) else None

    def take(self, logits: Layers, valid: Tensor | None) -> None:
        if isinstance(logits, Tensor):
            layers: list[Tensor | None] = list(logits.detach().clone().unbind())
        else:
            layers = [None if rows is None else rows.detach().clone() for rows in logits]
        self._samples.append((layers, valid))
        rows = max((len(rows) for rows in layers if rows is not None), default=0)
        self._rows += int(valid.sum()) if valid is not None and valid.is_cpu else rows

    def forecast(self) -> Forecast:
        self._advance(math.inf)
        elbi, entropy, moved = self._results
        return Forecast(elbi, entropy, moved, np.array(self._tokens))

    def _advance(self, seconds: float) -> bool:
        """Routes the sample, layer by layer, for at most `seconds`. True once every layer is done."""
        deadline, layers = time.monotonic() + seconds, self._model.layers
        while (row := len(self._tokens)) < len(layers):
            if time.monotonic() > deadline:
                return False
            logits = self._logits(row)
            if len(logits):
                own = (torch.from_numpy(array[:, row]).to(logits.device) for array in self._candidates)
                self._results[:, :, row] = self._route(row, logits, *own)
            self._tokens.append(len(logits))
        return True

    def _logits(self, row: int) -> Tensor:
        """The layer's real, finite rows, as they were before the temperature in force."""
        parts = [
            rows if valid is None else rows[valid.to(rows.device)]
            for layers, valid in self._samples
            if (rows := layers[row]) is not None
        ]
        if not parts:
            return torch.zeros(0)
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
