"""The two collectives that vLLM's CPU build lacks for data parallelism. All the rest is then vLLM's own."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def _own_rows(communicator, sizes):
    start = sum(sizes[: communicator.rank_in_group])
    return slice(start, start + sizes[communicator.rank_in_group])


def _all_gatherv(self, input_, dim=0, sizes=None):
    if isinstance(input_, list):
        return [_all_gatherv(self, each, dim, sizes) for each in input_]
    sizes = sizes or [len(input_)] * self.world_size
    whole = input_.new_zeros((sum(sizes), *input_.shape[1:]))
    whole[_own_rows(self, sizes)] = input_
    dist.all_reduce(whole, group=self.cpu_group)
    return whole


def _reduce_scatterv(self, input_, dim=0, sizes=None):
    whole = input_.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(whole, group=self.cpu_group)
    return whole[_own_rows(self, sizes or [len(whole) // self.world_size] * self.world_size)]


def add_collectives():
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
