"""Where a vLLM worker stands in its engine, and which tokens it owns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moescope.hook.facts import engine_label


@dataclass(frozen=True)
class VllmRank:
    """Tensor-parallel ranks route the same tokens, so the first owns them, unless each routes one shard of them."""

    rank: int = 0  # over all data-parallel replicas
    ranks: int = 1
    replica: int = 0
    stage: int = 0
    stages: int = 1
    shard: int = 0  # the tensor-parallel rank
    shards: int = 1  # of a replica's tokens: 1 without sequence parallelism
    home: int | None = None

    @classmethod
    def of(cls, parallel: Any, rank: int, moe: Any) -> VllmRank:
        """From vLLM's ParallelConfig, the worker's rank in its replica, and a layer's FusedMoEParallelConfig."""
        tensor, stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        stage_size = tensor * parallel.prefill_context_parallel_size
        size = stage_size * stages
        rank %= size
        shards = moe.sp_size if moe else 1
        return cls(
            rank=parallel.data_parallel_rank * size + rank,
            ranks=parallel.data_parallel_size * size,
            replica=parallel.data_parallel_rank,
            stage=rank // stage_size,
            stages=stages,
            shard=rank % stage_size,
            shards=shards,
            # Tokens that several GPUs hold have no one home.
            home=moe.ep_rank if moe and moe.use_ep and shards == stage_size else None,
        )

    @property
    def owns_tokens(self) -> bool:
        return self.shard < self.shards

    @property
    def leads(self) -> bool:
        """The one rank of each scheduler that times its steps."""
        return self.shard == self.stage == 0

    def share(self, batch: int) -> range:
        """This rank's rows of its replica's batch. vLLM pads the last shards to the size of the first."""
        size = -(-batch // self.shards)
        return range(batch)[self.shard * size : (self.shard + 1) * size]

    def own_rows(self, rows: int, batches: Sequence[int]) -> slice:
        """Which of the rows that its router sees are this rank's, when the replicas run padded batches of these sizes.

        Depending on the kernel, a router sees this rank's shard, its replica's batch, or all shards of all replicas.
        """
        sizes = [-(-batch // self.shards) for batch in batches]
        own, start = self.share(batches[self.replica]), 0
        if rows == sum(sizes) * self.shards:
            start = sum(sizes[: self.replica]) * self.shards + own.start
        elif rows > sizes[self.replica]:
            start = own.start
        return slice(start, start + len(own))


def label(parallel: Any) -> str:
    """`vllm`, or `vllm@` and the first machine's address where ranks run on several, which all of them know."""
    if parallel.nnodes > 1:
        return engine_label(f"vllm@{parallel.master_addr}")
    if parallel.data_parallel_size > max(parallel.data_parallel_size_local, 1):
        return engine_label(f"vllm@{parallel.data_parallel_master_ip}")
    return engine_label("vllm")
