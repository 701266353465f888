"""Carries a check's sketches from the engine's device to the publishing thread, and neither waits for the other."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from moescope.exchange.checks import check_id
from moescope.routing.check import Sketches
from moescope.routing.check_input import MAX_TOKENS
from moescope.routing.model import Model
from moescope.routing.placement import Placement

# Why an engine takes no check.
DISAGGREGATED = "the engine serves only prompts or only their answers, so a request by itself would not end"
NO_TOKENIZER = "the engine runs with --skip-tokenizer-init, so it cannot tokenise the check's text"

_WAITING_PIECES = 256  # A check is cut into one piece for each step of its prompt.
_LOSS_COPIES = 4  # of a prompt's logits in float32: the engine's own, their log-softmax, and as much again to spare


class CheckRows(NamedTuple):
    """The tokens of a check's request in one step."""

    id: str
    rows: range
    position: int | None  # of the first of them in the prompt; None for generated tokens

    def within(self, own: range, first: int) -> CheckRows:
        """The part that lies in the rows `own`, with `own` renumbered from `first`."""
        start = min(max(self.rows.start, own.start), own.stop)
        stop, shift = max(start, min(self.rows.stop, own.stop)), first - own.start
        position = None if self.position is None else self.position + start - self.rows.start
        return CheckRows(self.id, range(start + shift, stop + shift), position)


def find_checks(
    requests: Iterable[str], lengths: Iterable[int], positions: Iterable[int | None]
) -> Iterator[CheckRows]:
    """From each request's id, its rows in the batch, and the position of the first of those, in the batch's order."""
    row = 0
    for request, length, position in zip(requests, lengths, positions, strict=False):
        if id := check_id(request):
            yield CheckRows(id, range(row, row + length), position)
        row += length


def has_room_for_loss(device: torch.device, vocabulary: int) -> bool:
    """Whether a check may ask for its prompt's log-probabilities, which engines do not reserve memory for."""
    if device.type != "cuda":
        return True
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached >= _LOSS_COPIES * MAX_TOKENS * vocabulary * 4


class _Piece(NamedTuple):
    id: str
    positions: range
    logits: torch.Tensor
    ids: torch.Tensor
    without_logits: list[int]
    placement: Placement | None  # if the ids are slots
    arrived: torch.Tensor  # becomes 1 after the rest, as a stamp of the ring does


class CheckLog:
    """Keeps the latest check. One thread may add, and one may take."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._pieces: deque[_Piece] = deque(maxlen=_WAITING_PIECES)
        self._latest: tuple[str, Sketches] | None = None

    def add(
        self,
        id: str,
        positions: range,
        logits: torch.Tensor,
        ids: torch.Tensor,
        without_logits: list[int],
        placement: Placement | None,
    ) -> None:
        """The sketched logits [L, n, W] and the ids [L, n, k] of the prompt's tokens at these positions."""
        on_host = [_to_host(values) for values in (logits, ids, ids.new_ones(1))]
        self._pieces.append(_Piece(id, positions, on_host[0], on_host[1], without_logits, placement, on_host[2]))

    def take(self) -> tuple[str, Sketches] | None:
        """All that has arrived of the latest check, if some of it is new."""
        news = None
        while self._pieces and self._pieces[0].arrived.item():
            news = self._merge(self._pieces.popleft())
        return news

    def _merge(self, piece: _Piece) -> tuple[str, Sketches]:
        model = self._model
        if self._latest is None or self._latest[0] != piece.id:
            self._latest = piece.id, Sketches.blank(len(model.layers), MAX_TOKENS, model.top_k)
        sketches, ids = self._latest[1], piece.ids.numpy()
        seen = ids.max(axis=2) >= 0  # A layer that wrote no ids has stale logits.
        seen[piece.without_logits] = False
        known = np.arange(model.experts)[None] if piece.placement is None else piece.placement.slots
        table = np.pad(np.broadcast_to(known, (len(ids), known.shape[1])), ((0, 0), (0, 1)), constant_values=-1)
        logical = table[np.arange(len(ids))[:, None, None], ids.clip(-1, known.shape[1])]
        sketches.seen[:, piece.positions], sketches.ids[:, piece.positions] = seen, logical
        sketches.logits[:, piece.positions] = np.where(seen[..., None], piece.logits.numpy(), 0)
        return self._latest


def _to_host(values: torch.Tensor) -> torch.Tensor:
    queued = values.device.type == "cuda"
    return torch.zeros(values.shape, dtype=values.dtype, device="cpu", pin_memory=queued).copy_(values, queued)
