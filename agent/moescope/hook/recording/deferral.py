"""Copies all layers' ids and logits together, in the last layer, so that the other layers add no kernel to a graph.

Until then a pass only holds the tensors. That keeps their memory, and inside a CUDA graph their addresses, to
themselves. What `trials` have not shown to last that long is saved in its layer, by one kernel for both tensors.
Without any trial, or after one that went wrong, each layer stores its own tensors at once.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from moescope.hook.recording.trials import Trials, copied_together

log = logging.getLogger("moescope")

# Takes a row, ids [T, k], logits [T, E], the first token's place in the batch and whether the logits are sampled.
Take = Callable[[int, Tensor | None, Tensor | None, int, bool], None]
# The same, or a slice of rows and tensors with one more dimension in front.
Store = Callable[[int | slice, Tensor | None, Tensor | None, int, bool], None]
_Write = tuple[int, Tensor | None, Tensor | None]  # a row, its ids and its logits

_HELD_BYTES = 16 << 20  # of all layers' logits. A step with more takes so long that a copy in each layer is lost in it.
_TRIAL_STEPS = 1024  # An engine without graphs has a trial every so many steps, and on the first step of each size.


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Deferral:
    """Chooses the way in which a pass's layers reach `store`. No way waits for the device."""

    def __init__(self, store: Store, layers: int, experts: int, device: torch.device, *, allowed: bool) -> None:
        """Unless it is `allowed`, it neither holds nor allocates anything during a pass."""
        self._store, self._last, self._device = store, layers - 1, device
        self._most_bytes = _HELD_BYTES // layers
        self._most_tokens = self._most_bytes // (4 * experts)
        self._allowed = allowed and os.environ.get("MOESCOPE_PLAIN_COPIES") != "1"
        self._held: dict[tuple[int, bool], list[_Write]] = {}  # by microbatch
        self._trials = Trials(self._last, device)
        self._steps = 0
        self._tried_sizes: set[int] = set()
        self._lasting = [False, False]  # ids and logits

    def begin(self) -> None:
        """Starts a step, which ends the warm-up."""
        self._steps += 1
        self._held.clear()
        if self._trials.is_open:
            self._give_up("a pass ended before its last routed layer")

    def for_eager_step(self, tokens: int) -> tuple[Take, bool]:
        """The way for all layers of this step, in an engine that has no graphs, and whether it is a trial."""
        if not self._allowed or tokens > self._most_tokens:
            return self._store, False
        if tokens.bit_length() not in self._tried_sizes or self._steps % _TRIAL_STEPS == 0:
            self._tried_sizes.add(tokens.bit_length())
            return self._try, True
        return self._by_findings(), False

    def in_any_pass(self, row: int, ids: Tensor | None, logits: Tensor | None, start: int, sampled: bool) -> None:
        """The way for an engine that has graphs or compiled code."""
        take: Take = self._store
        if not torch.compiler.is_compiling() and self._allowed:
            # Between the pieces of a graph, a tensor may not own its memory. So a served step holds none.
            if not is_capturing(self._device):
                take = take if self._steps else self._try
            elif self._is_small(ids) and self._is_small(logits):
                take = self._by_findings()
            else:
                self.flush()
        take(row, ids, logits, start, sampled)

    def flush(self) -> None:
        """Stores what a pass still holds."""
        while self._held:
            (start, sampled), writes = self._held.popitem()
            self._store_together(writes, start, sampled)

    def _is_small(self, values: Tensor | None) -> bool:
        return values is None or values.untyped_storage().nbytes() <= self._most_bytes  # A view holds all of it.

    def _by_findings(self) -> Take:
        if (lasting := self._trials.lasting()) is None:
            return self._store
        self._lasting = lasting
        return self._hold if all(self._lasting) else self._save_and_hold

    def _hold(self, row: int, ids: Tensor | None, logits: Tensor | None, start: int, sampled: bool) -> None:
        self._held.setdefault((start, sampled), []).append((row, ids, logits))
        if row == self._last:
            self._store_together(self._held.pop((start, sampled)), start, sampled)

    def _save_and_hold(self, row: int, ids: Tensor | None, logits: Tensor | None, start: int, sampled: bool) -> None:
        given = [ids, logits]
        if fleeting := {at: values for at, values in enumerate(given) if values is not None and not self._lasting[at]}:
            for at, copy in zip(fleeting, copied_together(list(fleeting.values())), strict=True):
                given[at] = copy
        self._hold(row, given[0], given[1], start, sampled)

    def _store_together(self, writes: list[_Write], start: int, sampled: bool) -> None:
        if self._device.type == "cuda":  # Or the stream that made one could reuse its memory before it is read.
            stream = torch.cuda.current_stream()
            for values in (values for write in writes for values in write[1:] if values is not None):
                values.record_stream(stream)
        for run in _runs(writes):
            rows, ids, logits = zip(*run, strict=True)
            try:
                together = _stacked(ids), _stacked(logits)
            except RuntimeError:  # Layers seldom differ in shape, and catching it is cheaper than checking.
                for write in run:
                    self._store(*write, start, sampled)
            else:
                self._store(slice(rows[0], rows[-1] + 1), *together, start, sampled)

    def _try(self, row: int, ids: Tensor | None, logits: Tensor | None, start: int, sampled: bool) -> None:
        self._store(row, ids, logits, start, sampled)
        try:
            # The largest pass is the one by which an engine sizes its KV cache, so its logits are let go.
            self._trials.watch(row, ids, logits if self._is_small(logits) else None, start)
        except Exception as error:
            self._give_up(str(error))

    def _give_up(self, why: str) -> None:
        log.info("moescope: each layer copies its own routes: %s", why)
        self._allowed = False
        self._trials.abandon()


def _runs(writes: list[_Write]) -> list[list[_Write]]:
    """Consecutive layers that gave the same kinds of tensors."""
    keys = iter([(row - at, ids is None, logits is None) for at, (row, ids, logits) in enumerate(writes)])
    return [list(run) for _, run in groupby(writes, lambda _: next(keys))]


def _stacked(tensors: Sequence[Tensor | None]) -> Tensor | None:
    return None if tensors[0] is None else torch.stack(tensors)  # type: ignore[arg-type]
