"""Fixed buffers for engines whose layers run inside CUDA graphs or compiled code, where no Python runs on replay."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from moescope.exchange.reports import Recomputed
from moescope.hook.recording.checks import CheckRows
from moescope.hook.recording.counting import Counts, Layers
from moescope.hook.recording.deferral import Deferral, Take
from moescope.hook.recording.entropy import FEW_ROWS, Sample, sample_rows
from moescope.hook.recording.recomputation import Recomputation, RoutingRule
from moescope.hook.recording.recorder import Recorder, Step
from moescope.routing.check_input import MAX_TOKENS

# A graph cannot know whether it runs a check, so it keeps every row of the logits that fits here. A step with more
# tokens keeps an even sample of them, and gives a check only those.
_LOGITS_BYTES = 32 << 20
_LEAST_KEPT = 512
_KEPT_SIZES = 16  # of batches, whose views of the buffers are remembered
_FINITE_ROWS = 2 * FEW_ROWS  # at most, in a sample that takes no entropy; an even spacing keeps over half of them


class Staging:
    """A pass copies its layers' ids and logits here; `end` counts all layers at once, outside the graph.

    Make it before the engine warms up. No layer indexes with an id, so no id can fault the device.
    """

    def __init__(
        self,
        recorder: Recorder,
        max_tokens: int,
        device: torch.device,
        *,
        replayed: bool = True,
        defers: bool = True,
        rules: Mapping[int, RoutingRule] | None = None,
    ) -> None:
        """`replayed` may be False only if every pass calls `write`. Then it copies no more than that pass needs.

        `defers` is False where a layer may neither allocate memory nor hold any; see `deferral`.
        `rules` are those of the rows whose kernel routes by itself, and which so call `write_logits` instead.
        """
        model = recorder.identity.model
        self._recorder = recorder
        self._replayed = replayed
        self._top_k, self._experts = model.top_k, model.experts
        self._rows = sample_rows(model.experts)
        self.ids = torch.full((len(model.layers), max_tokens, model.top_k), -1, dtype=torch.int32, device=device)
        room = max(_LEAST_KEPT, _LOGITS_BYTES // (4 * len(model.layers) * model.experts))
        self._kept = max(self._rows, min(max_tokens, room))  # rows of logits in this step, at most
        self._logits = torch.zeros(len(model.layers), self._kept, model.experts, dtype=torch.float32, device=device)
        self._without_logits: set[int] = set()
        self._wants_ids = self._wants_logits = replayed
        # Indexing would cost more than the work on what it gives.
        self._step_ids = lru_cache(_KEPT_SIZES)(lambda tokens: self.ids[:, :tokens])
        self._deferral = Deferral(self._store, len(model.layers), model.experts, device, allowed=defers)
        self._take: Take = self._deferral.in_any_pass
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

        Columns beyond k and E, those of shared experts, are left out. Anything narrower than E is no logits: vLLM's
        transformers backend passes the chosen weights in their place. Of several microbatches, one is `sampled`.
        """
        if not self._wants_ids:
            return
        try:
            if not (self._wants_logits and sampled):
                logits = None
            elif logits is None or logits.shape[-1] < self._experts:
                logits = None
                self._without_logits.add(row)
            self._take(row, ids, logits, start, sampled)
        except Exception as error:
            self._recorder.fail(error)

    def write_logits(self, row: int, logits: torch.Tensor, start: int = 0, *, sampled: bool = True) -> None:
        """As `write`, for a pass in which a row of `rules` has no ids to give. Never raises."""
        if not self._wants_ids or self._recomputation is None:
            return
        try:
            self._take(row, None, logits, start, sampled)
        except Exception as error:
            self._recorder.fail(error)

    def begin(self, tokens: int, prompt_tokens: int = 0, *, timed: bool = True, checking: bool = False) -> Step | None:
        """Clears what earlier passes wrote, so that a layer that writes nothing counts nothing.

        `checking`: some of the tokens are a check's, so the step's time is not that of users' requests.
        """
        step = self._recorder.begin(tokens, prompt_tokens, timed=timed and not checking)
        self._deferral.begin()
        if step is not None:
            self._step_ids(tokens).fill_(-1)
            if self._recomputation:
                self._recomputation.begin(tokens)
        self._wants_ids = self._replayed or step is not None
        if step is not None and not self._replayed:
            self._take, on_trial = self._deferral.for_eager_step(tokens)
            self._wants_logits = checking or on_trial or step.sample is not None
            takes_entropy = step.sample is not None and step.sample.weight
            self._kept = self._logits.shape[1] if checking else self._rows if takes_entropy else _FINITE_ROWS
        return step

    def written_ids(self, tokens: int) -> torch.Tensor:
        """[L, tokens, k] after a pass. What is changed in them before `end` is counted as changed."""
        self._deferral.flush()
        return self._step_ids(tokens)

    def end(
        self,
        step: Step,
        phase: int,
        tokens: int,
        padded: int,
        *,
        start: int = 0,
        checks: Sequence[CheckRows] = (),
        **known: Any,
    ) -> None:
        """Records what was written of the batch's first `tokens` rows. `known` is as in `Recorder.end`.

        The layers' sampled writes had `padded` rows, from `start` on. The rows of `checks` are not counted.
        """
        ids = self.written_ids(tokens)
        kept = range(start, min(tokens, start + padded), max(-(-padded // self._kept), 1))  # rows, by their place
        if checks and not self._set_checks_apart(checks, kept, tokens, known):
            return
        logits: Layers | None = None
        if step.sample is not None and padded:
            most = self._rows if step.sample.weight else _FINITE_ROWS
            every = -(-padded // (kept.step * most))
            logits, rows = self._logits[:, : len(kept) : every], kept[::every]
            if self._without_logits:
                logits = [None if row in self._without_logits else own for row, own in enumerate(logits)]
            weight = step.sample.weight * rows.step / step.sample.rows.step
            step = Step(Sample(slice(kept.start, kept.stop, rows.step), weight), step.timed)
        if self._recomputation:
            gave_no_ids = (ids[:, :, 0] < 0).all(1, keepdim=True)  # A layer may give both; its ids count.
            known["recomputed"] = Counts(self._recomputation.count(tokens, known.get("valid")) * gave_no_ids)
            known["first_ids"] = partial(self._recomputation.with_counted, ids)
            if self._recomputation.is_sampling and (report := self._recorder.reports.recomputed):
                self._recorder.reports.recomputed = Recomputed(report.layers, time.monotonic())
        self._recorder.end(step, phase, ids, logits, **known)

    def _set_checks_apart(self, checks: Sequence[CheckRows], kept: range, tokens: int, known: dict[str, Any]) -> bool:
        """Hands their rows to the recorder, and takes them out of `known`. False if no other token is left."""
        valid = torch.ones(tokens, dtype=torch.bool, device=self.ids.device)
        for check in checks:
            valid[check.rows.start : check.rows.stop].fill_(False)
            if check.position is not None:
                with self._recorder.optional("checks"):
                    self._keep_check(check.id, check.rows[: max(MAX_TOKENS - check.position, 0)], check.position, kept)
        inputs = known.get("inputs")
        known["inputs"] = inputs if inputs is not None and len(inputs) == tokens else None
        known["scheduled"] = known.get("scheduled", tokens) - sum(len(check.rows) for check in checks)
        known["valid"] = valid
        return bool(known["scheduled"] > 0)

    def _keep_check(self, id: str, rows: range, position: int, kept: range) -> None:
        places = slice(bisect_left(kept, rows.start), bisect_left(kept, rows.stop))
        if own := kept[places]:
            logits, ids = self._logits[:, places], self.ids[:, own.start : own.stop : own.step]
            if self._recomputation:
                ids = self._recomputation.fill_in(ids, logits)
            shift = position - rows.start
            positions = range(own.start + shift, own.stop + shift, own.step)
            self._recorder.add_check(id, positions, logits, ids, sorted(self._without_logits))

    def _store(
        self, rows: int | slice, ids: torch.Tensor | None, logits: torch.Tensor | None, start: int, sampled: bool
    ) -> None:
        """ids [T, k] and logits [T, E] of one row, or [R, T, k] and [R, T, E] of a slice of rows."""
        if ids is not None:
            tokens, top_k = ids.shape[-2:]
            self.ids[rows, start : start + tokens].copy_(ids if top_k == self._top_k else ids[..., : self._top_k])
        elif logits is not None and self._recomputation:
            self._recomputation.write(rows, logits, start)
        if logits is not None and sampled and self._wants_logits:
            self._sample(rows, logits)

    def _sample(self, rows: int | slice, logits: torch.Tensor) -> None:
        tokens, experts = logits.shape[-2:]
        stride = (tokens + self._kept - 1) // self._kept
        if torch.compiler.is_compiling():  # A slice with a symbolic stride would fix the batch size.
            picks = torch.arange((tokens + stride - 1) // stride, device=logits.device) * stride
            logits = logits[picks, : self._experts]
        elif stride > 1 or experts != self._experts:
            logits = logits[..., :: max(stride, 1), : self._experts]
        self._logits[rows, : logits.shape[-2]].copy_(logits)
