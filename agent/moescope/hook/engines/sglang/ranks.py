"""Where an SGLang scheduler stands in its engine, and which of the rows that its routers see it owns."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from moescope.hook.engines.sglang import seams
from moescope.hook.facts import engine_label
from moescope.hook.recording.staging import Staging

_REMEMBERED_FILLS = 64  # more than the passes of a draft model between two steps


@dataclass(frozen=True)
class SglangRank:
    """The ranks of one attention group hold the same batch.

    With an all-to-all backend each routes one shard of it. Otherwise each routes all of it, gathered with the other
    groups' batches under data-parallel attention, and the first rank owns it.
    """

    rank: int  # over all data-parallel replicas
    ranks: int
    replica: int
    replicas: int
    group: int  # this rank's attention group
    groups: int  # attention groups in each replica
    shard: int
    shards: int
    gathered: bool
    owns_tokens: bool
    leads: bool  # the one rank of each scheduler that times its steps
    home: int | None

    @classmethod
    def here(cls, runner: Any) -> SglangRank:
        parallel, scattered = seams.call(seams.PARALLEL), seams.is_scattered()
        shard, shards = parallel.attn_tp_rank, parallel.attn_tp_size if scattered else 1
        replica, replicas = seams.replica(runner)
        return cls(
            rank=(replica * parallel.pp_size + parallel.pp_rank) * parallel.tp_size + parallel.tp_rank,
            ranks=replicas * parallel.pp_size * parallel.tp_size,
            replica=replica,
            replicas=replicas,
            group=parallel.attn_dp_rank,
            groups=parallel.attn_dp_size,
            shard=shard,
            shards=shards,
            gathered=parallel.attn_dp_size > 1 and not scattered,
            owns_tokens=shard < shards and parallel.attn_cp_rank == 0,
            leads=shard == parallel.pp_rank == 0,
            home=parallel.moe_ep_rank if scattered and parallel.moe_ep_size > 1 else None,
        )


def label() -> str:
    """`sglang`, with its role if prefill and decode are apart, and the first machine's address if there are several."""
    parallel, role = seams.call(seams.PARALLEL), seams.call(seams.DISAGGREGATION).disaggregation_mode
    name = "sglang" if role == "null" else f"sglang-{role}"
    return engine_label(f"{name}@{parallel.dist_init_addr.rpartition(':')[0]}" if parallel.nnodes > 1 else name)


class OwnRows:
    """Stages a rank's own rows from row 0 on, and works out afterwards which of them were real.

    `stage` may run inside a graph, where whatever it reads at capture must hold on every replay.
    """

    def __init__(self, position: SglangRank, staging: Staging) -> None:
        self.staging = staging
        self.microbatch: tuple[int, int] | None = None  # the tokens in the layers now, under two-batch overlap
        self._position = position
        self._slot = seams.group_slot()
        self._fills: deque[tuple[weakref.ref[Any], int]] = deque(maxlen=_REMEMBERED_FILLS)
        self._padded = 0  # rows of this rank in the pass, where known
        self._first = 0  # those of the first microbatch, under two-batch overlap
        self._splits: dict[int, int] = {}  # the second by the first, for replays

    def stage(self, row: int, ids: torch.Tensor | None, logits: Any) -> None:
        """Without ids, the routes are to be recomputed from the logits."""
        rows = (logits if ids is None else ids).shape[0]
        own = self._own(rows) if self._position.gathered else slice(0, rows)
        start, stop = self.microbatch or (0, None)
        if stop is not None and self._position.shards == 1:  # Microbatches are padded to one length.
            own = slice(own.start, min(own.stop, own.start + stop - start))
        offset = self._first if start else 0
        # Only padding can lie beyond the buffer.
        own = slice(own.start, min(own.stop, own.start + self.staging.ids.shape[1] - offset))
        if ids is None:
            self.staging.write_logits(row, logits[own], offset, sampled=not start)
        else:
            self.staging.write(row, ids[own], None if logits is None else logits[own], offset, sampled=not start)
        if not torch.compiler.is_compiling():
            rows = own.stop - own.start
            self._first = self._first if start else rows
            self._padded = max(self._padded, offset + rows)
            if start:
                self._splits[offset + rows] = offset

    def fill(self, batch: Any, padded: int) -> None:
        """A ForwardBatch has been copied into inputs of `padded` rows.

        That happens in its pass, except that speculative decoding does it beforehand, and for a draft model's too.
        """
        self._fills.append((weakref.ref(batch), padded))
        self._expect(padded)

    def begin(self, batch: Any) -> None:
        self._expect(next((padded for filled, padded in reversed(self._fills) if filled() is batch), 0))
        self._fills.clear()

    def end(self, tokens: int) -> tuple[range, int, int]:
        """For a batch of `tokens`: this rank's share, the staged rows to count, and those of the sampled write."""
        padded = self._padded or -(-tokens // self._position.shards)
        share = range(tokens)[self._position.shard * padded : (self._position.shard + 1) * padded]
        first = self._first or padded
        # Each microbatch is sharded apart, which leaves padding between them. SGLang has set its ids to -1.
        return share, padded if self._position.shards > 1 and first < padded else len(share), first

    def _expect(self, padded: int) -> None:
        self._padded = padded // self._position.shards
        self._first = self._splits.get(self._padded, self._padded)

    def _own(self, rows: int) -> slice:
        groups = self._position.groups
        sizes = seams.call(seams.GROUP_SIZES) or [rows // groups] * groups  # A capture need not set them.
        slot = self._slot(sizes)
        if seams.call(seams.PADS_GROUPS_ALIKE):  # Worked out from the tensor, so that compiled code fits any size.
            return slice(slot * (rows // len(sizes)), (slot + 1) * (rows // len(sizes)))
        return slice(sum(sizes[:slot]), sum(sizes[: slot + 1]))
