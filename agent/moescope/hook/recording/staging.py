"""Fixed buffers for engines whose layers run inside CUDA graphs or compiled code, where no Python runs on replay."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

from moescope.exchange.reports import Recomputed
from moescope.hook.recording.counting import Counts, Layers
from moescope.hook.recording.entropy import Sample, sample_rows
from moescope.hook.recording.recomputation import Recomputation, RoutingRule
from moescope.hook.recording.recorder import Recorder, Step


class Staging:
    """Each layer copies its ids and a few rows of logits here; `end` counts all layers at once, outside the graph.

    Make it before any graph is captured. No layer indexes with an id, so no id can fault the device. References
    would not do in place of copies: engines rewrite ids in place, and compiled code reuses the memory of logits.
    """

    def __init__(
        self,
        recorder: Recorder,
        max_tokens: int,
        device: torch.device,
        *,
        replayed: bool = True,
        rules: Mapping[int, RoutingRule] | None = None,
    ) -> None:
        """`replayed` may be False only if every pass calls `write`. Then it copies no more than that pass needs.

        `rules` are those of the rows whose kernel routes by itself, and which so call `write_logits` instead.
        """
        model = recorder.identity.model
        self._recorder = recorder
        self._replayed = replayed
        self._top_k, self._experts = model.top_k, model.experts
        self._rows = sample_rows(model.experts)
        self.ids = torch.full((len(model.layers), max_tokens, model.top_k), -1, dtype=torch.int32, device=device)
        self._logits = torch.zeros(len(model.layers), self._rows, model.experts, dtype=torch.float32, device=device)
        self._without_logits: set[int] = set()
        self._wants_ids = self._wants_logits = replayed
        # Without graphs, indexing would cost more than the copy, in every layer of every step.
        self._kept_place = lru_cache(4 * len(model.layers))(self._place)
        self._kept_logits = lru_cache(4 * len(model.layers))(lambda row, tokens: self._logits[row, :tokens])
        self._recomputation = None
        if rules:
            self._recomputation = Recomputation(
                rules, (len(model.layers), model.experts, model.top_k), max_tokens, device
            )
            recorder.reports.recomputed = Recomputed(tuple(model.layers[row] for row in sorted(rules)))

    def write(
        self, row: int, ids: torch.Tensor, logits: torch.Tensor | None, start: int = 0, *, sampled: bool = True
    ) -> None:
        """In layer `row`: ids [T, k] and logits [T, E] of the batch's tokens from `start` on. Never raises.

        Columns beyond k and E, those of shared experts, are left out. Of several microbatches, one is `sampled`.
        """
        if not self._wants_ids:
            return
        try:
            tokens, top_k = ids.shape
            place = self._place(row, start, tokens) if self._replayed else self._kept_place(row, start, tokens)
            place.copy_(ids if top_k == self._top_k else ids[:, : self._top_k])
            if logits is None:
                self._without_logits.add(row)
            elif self._wants_logits and sampled:
                self._sample(row, logits)
        except Exception as error:
            self._recorder.fail(error)

    def write_logits(self, row: int, logits: torch.Tensor, start: int = 0, *, sampled: bool = True) -> None:
        """As `write`, for a pass in which a row of `rules` has no ids to give. Never raises."""
        if not self._wants_ids or self._recomputation is None:
            return
        try:
            self._recomputation.write(row, logits, start)
            if self._wants_logits and sampled:
                self._sample(row, logits)
        except Exception as error:
            self._recorder.fail(error)

    def begin(self, tokens: int, *, timed: bool = True) -> Step | None:
        """Clears what earlier passes wrote, so that a layer that writes nothing counts nothing."""
        step = self._recorder.begin(tokens, timed=timed)
        if step is not None:
            self.ids[:, :tokens].fill_(-1)
            if self._recomputation:
                self._recomputation.begin(tokens)
        if not self._replayed:
            self._wants_ids = step is not None
            self._wants_logits = step is not None and step.sample is not None
        return step

    def end(self, step: Step, phase: int, tokens: int, padded: int, *, start: int = 0, **known: Any) -> None:
        """Records what was written of the batch's first `tokens` rows. `known` is as in `Recorder.end`.

        The layers' sampled writes had `padded` rows, from `start` on.
        """
        logits: Layers | None = None
        if step.sample is not None and padded:
            stride = -(-padded // self._rows)
            logits = self._logits[:, : -(-min(max(tokens - start, 0), padded) // stride)]
            if self._without_logits:
                logits = [None if row in self._without_logits else rows for row, rows in enumerate(logits)]
            weight = step.sample.weight * stride / step.sample.rows.step
            step = Step(Sample(slice(start, min(tokens, start + padded), stride), weight), step.started)
        if self._recomputation:
            gave_no_ids = (self.ids[:, :tokens, 0] < 0).all(1, keepdim=True)  # A layer may give both; its ids count.
            known["recomputed"] = Counts(self._recomputation.count(tokens) * gave_no_ids)
            if self._recomputation.is_sampling and (report := self._recorder.reports.recomputed):
                self._recorder.reports.recomputed = Recomputed(report.layers, time.monotonic())
        self._recorder.end(step, phase, self.ids[:, :tokens], logits, **known)

    def _place(self, row: int, start: int, tokens: int) -> torch.Tensor:
        return self.ids[row, start : start + tokens]

    def _sample(self, row: int, logits: torch.Tensor) -> None:
        tokens, experts = logits.shape
        if not self._replayed and tokens <= self._rows and experts == self._experts:
            self._kept_logits(row, tokens).copy_(logits)
            return
        stride = (tokens + self._rows - 1) // self._rows
        if torch.compiler.is_compiling():  # A slice with a symbolic stride would fix the batch size.
            picks = (torch.arange(self._rows, device=logits.device) * stride).clamp(max=tokens - 1)
            rows = logits[picks, : self._experts]
        else:
            rows = logits[:: max(stride, 1), : self._experts]
        self._logits[row, : rows.shape[0]].copy_(rows)
