"""Reduces a step's tensors to the little that the publishing thread needs, and queues its copy to the host."""

from __future__ import annotations

from collections.abc import Callable

import torch

from moescope.hook.recording.counting import Counts, Layers, RouteCounter, is_small
from moescope.hook.recording.entropy import examine
from moescope.hook.recording.excerpts import Excerpter, Positions
from moescope.hook.recording.ring import INPUT_TOKENS, Ring, SlotInfo
from moescope.routing.steps import Array


class Packer:
    """Fills in `info`, which is for the ring's next slot. The other arguments are as in `Recorder.end`."""

    def __init__(self, ring: Ring, top_k: int) -> None:
        self._ring, self._top_k = ring, top_k
        self._counter = RouteCounter(ring.counts)
        self._excerpter = Excerpter(ring.arena, top_k, ring.device)

    def count(
        self, info: SlotInfo, routes: Layers | Counts, recomputed: Counts | None, valid: torch.Tensor | None
    ) -> Layers | Array | None:
        """Returns the ids, in the form from which excerpts are cheapest."""
        if recomputed is not None:
            self._counter.add_counts(recomputed)
        if isinstance(routes, Counts):
            self._counter.add_counts(routes)
            return routes.ids
        ids = self._counter.whole(routes)
        if ids is None:
            info.top_k = self._counter.add_layers(routes, valid)
            return routes
        is_usual = ids.shape[2:] == (self._top_k,)
        if is_usual and recomputed is None and is_small(ids):
            info.ids = self._ring.send_ids(ids if valid is None else ids.where(valid[:, None], -1))
            if info.ids is not None:
                return info.ids
        info.top_k = self._counter.add_whole(ids, valid)
        return ids if is_usual else routes

    def examine(self, info: SlotInfo, logits: Layers, valid: torch.Tensor | None, weight: float, scoring: str) -> None:
        """valid [R] is of the sample's rows. A sample without weight only looks for logits that are not finite."""
        rows = examine(logits, valid, scoring if weight else None, self._ring.device)
        if rows is not None:
            info.examined, info.weight = self._ring.arena.copy(rows, torch.float32, urgent=True), weight

    def inputs(self, inputs: torch.Tensor, valid: torch.Tensor | None, first_row: int) -> tuple[torch.Tensor, range]:
        """The token ids that the slot has room for, and their rows among the ids of experts."""
        if valid is not None:
            inputs = torch.where(valid, inputs.to(valid.device, non_blocking=valid.is_cuda), -1)
        tokens = inputs.shape[0]
        rows = range(first_row, first_row + tokens, -(-tokens // INPUT_TOKENS))
        return inputs if rows.step == 1 else inputs[:: rows.step].contiguous(), rows

    def positions(self, info: SlotInfo, positions: Positions, valid: torch.Tensor | None) -> None:
        info.excerpt.positions = self._excerpter.positions(positions, valid)

    def audit(self, info: SlotInfo, ids: Layers | Array, valid: torch.Tensor | None) -> None:
        info.excerpt.routes = self._excerpter.routes(ids, valid)

    def feed_table(
        self, info: SlotInfo, ids: Layers | Array, rows: range, first_ids: Callable[[], torch.Tensor | None] | None
    ) -> None:
        """`rows` are those that `inputs` returned."""
        if rows and self._excerpter.feeds_table(rows.stop - rows.start, len(rows)):
            first = ids if first_ids is None else first_ids()
            if first is not None:
                info.excerpt.first_routes = self._excerpter.first_routes(first, rows)
