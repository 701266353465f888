"""Where an SGLang scheduler stands in its engine, and which of the rows that its routers see it owns."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from sglang.srt.layers import dp_attention
from sglang.srt.layers.moe.utils import is_moe_input_scattered_across_dp_ranks
from sglang.srt.model_executor import forward_context
from sglang.srt.runtime_context import get_disagg, get_parallel

from moescope.hook.facts import engine_label
from moescope.hook.recording.staging import Staging


@dataclass(frozen=True)
class SglangRank:
    """The ranks of one attention group hold the same batch.

    With an all-to-all backend each routes one shard of it. Otherwise each routes all of it, gathered with the other
    groups' batches under data-parallel attention, and the first rank owns it.
    """

    rank: int  # over all data-parallel replicas
    ranks: int
    shard: int
    shards: int
    gathered: bool
    owns_tokens: bool
    leads: bool  # the one rank of each scheduler that times its steps
    home: int | None

    @classmethod
    def here(cls) -> SglangRank:
        parallel = get_parallel()
        scattered = is_moe_input_scattered_across_dp_ranks()
        shard, shards = parallel.attn_tp_rank, parallel.attn_tp_size if scattered else 1
        replica = parallel.dp_rank if parallel.dp_size > 1 else 0
        return cls(
            rank=(replica * parallel.pp_size + parallel.pp_rank) * parallel.tp_size + parallel.tp_rank,
            ranks=parallel.dp_size * parallel.pp_size * parallel.tp_size,
            shard=shard,
            shards=shards,
            gathered=parallel.attn_dp_size > 1 and not scattered,
            owns_tokens=shard < shards and parallel.attn_cp_rank == 0,
            leads=shard == parallel.pp_rank == 0,
            home=parallel.moe_ep_rank if scattered and parallel.moe_ep_size > 1 else None,
        )


def label() -> str:
    """`sglang`, with its role if prefill and decode are apart, and the first machine's address if there are several."""
    parallel, role = get_parallel(), get_disagg().disaggregation_mode
    name = "sglang" if role == "null" else f"sglang-{role}"
    return engine_label(f"{name}@{parallel.dist_init_addr.rpartition(':')[0]}" if parallel.nnodes > 1 else name)


class OwnRows:
    """Stages a rank's own rows from row 0 on, and works out afterwards which of them were real.

    `stage` may run inside a graph, where whatever it reads at capture must hold on every replay. It allocates nothing,
    since SGLang routes inside a memory pool that must stay the same on all ranks.
    """

    def __init__(self, position: SglangRank, staging: Staging) -> None:
        self.staging = staging
        self._position = position
        self._padded = 0  # rows of this rank in the pass, where known
        self._first = 0  # those of the first microbatch, under two-batch overlap
        self._splits: dict[int, int] = {}  # the second by the first, for replays

    def stage(self, row: int, ids: torch.Tensor, logits: torch.Tensor | None) -> None:
        own = self._own(ids.shape[0]) if self._position.gathered else slice(0, ids.shape[0])
        context = forward_context.get_forward_context() if forward_context.has_forward_context() else None
        start, stop = (context and context.tbo_parent_token_range) or (0, None)
        if stop is not None and self._position.shards == 1:  # Microbatches are padded to one length.
            own = slice(own.start, min(own.stop, own.start + stop - start))
        offset = self._first if start else 0
        # Only padding can lie beyond the buffer.
        own = slice(own.start, min(own.stop, own.start + self.staging.ids.shape[1] - offset))
        self.staging.write(row, ids[own], None if logits is None else logits[own], offset, sampled=not start)
        if not torch.compiler.is_compiling():
            rows = own.stop - own.start
            self._first = self._first if start else rows
            self._padded = max(self._padded, offset + rows)
            if start:
                self._splits[offset + rows] = offset

    def begin(self) -> None:
        self._padded = self._first = 0

    def replay(self, padded: int) -> None:
        """A graph for a batch of `padded` rows is about to run."""
        self._padded = padded // self._position.shards
        self._first = self._splits.get(self._padded, self._padded)

    def end(self, tokens: int) -> tuple[range, int, int]:
        """For a batch of `tokens`: this rank's share, the staged rows to count, and those of the sampled write."""
        padded = self._padded or -(-tokens // self._position.shards)
        share = range(tokens)[self._position.shard * padded : (self._position.shard + 1) * padded]
        first = self._first or padded
        # Each microbatch is sharded apart, which leaves padding between them. SGLang has set its ids to -1.
        return share, padded if self._position.shards > 1 and first < padded else len(share), first

    def _own(self, rows: int) -> slice:
        sizes = dp_attention.get_dp_global_num_tokens()
        slot = dp_attention.dp_slot_in(sizes)
        if dp_attention.is_dp_max_padding():  # Worked out from the tensor, so that compiled code fits any size.
            return slice(slot * (rows // len(sizes)), (slot + 1) * (rows // len(sizes)))
        return slice(sum(sizes[:slot]), sum(sizes[: slot + 1]))
