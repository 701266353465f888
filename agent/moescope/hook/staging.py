"""Fixed buffers for engines whose layers run inside CUDA graphs or compiled code, where no Python runs on replay."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from moescope.hook.entropy import Sample, sample_rows
from moescope.hook.recorder import Recorder, Step


class Staging:
    """Each layer copies its ids and a few rows of logits here; `end` counts all layers at once, outside the graph.

    Make it before any graph is captured. No layer indexes with an id, so no id can fault the device.
    """

    def __init__(self, recorder: Recorder, max_tokens: int, device: torch.device) -> None:
        model = recorder.identity.model
        self._recorder = recorder
        self._rows = sample_rows(model.experts)
        self._ids = torch.full((len(model.layers), max_tokens, model.top_k), -1, dtype=torch.int32, device=device)
        self._logits = torch.zeros(len(model.layers), self._rows, model.experts, dtype=torch.float32, device=device)

    def write(self, row: int, ids: torch.Tensor, logits: torch.Tensor | None) -> None:
        """In layer `row`: ids [T, k] with T at most `max_tokens`, and logits [T, E]."""
        tokens = ids.shape[0]
        self._ids[row, :tokens].copy_(ids)
        if logits is None:
            return
        stride = (tokens + self._rows - 1) // self._rows
        if torch.compiler.is_compiling():  # A slice with a symbolic stride would fix the batch size.
            rows = logits[(torch.arange(self._rows, device=logits.device) * stride).clamp(max=tokens - 1)]
        else:
            rows = logits[:: max(stride, 1)]
        self._logits[row, : rows.shape[0]].copy_(rows)

    def begin(self, tokens: int, *, timed: bool = True) -> Step | None:
        """Clears what earlier passes wrote, so that a layer that writes nothing counts nothing."""
        step = self._recorder.begin(tokens, timed=timed)
        if step is not None:
            self._ids[:, :tokens].fill_(-1)
        return step

    def end(self, step: Step, phase: int, tokens: int, padded: int, **known: Any) -> None:
        """Records the first `tokens` of the `padded` rows that the layers saw. `known` is as in `Recorder.end`."""
        logits = None
        if step.sample is not None:
            stride = -(-padded // self._rows)
            logits = self._logits[:, : -(-tokens // stride)]
            weight = step.sample.weight * stride / step.sample.rows.step
            step = replace(step, sample=Sample(slice(0, None, stride), weight))
        self._recorder.end(step, phase, self._ids[:, :tokens], logits, **known)
