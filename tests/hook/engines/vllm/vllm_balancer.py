"""Runs in the vLLM rig: one of two ranks with vLLM's real EplbState, which moves real tensors between them over gloo.

vLLM's CPU build cannot serve with expert parallelism. So the model here is only its experts' weights, each filled with
its own number, and the streams and events of a GPU are stubs. The rank serves until the file `stop` appears.
"""

import contextlib
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace as Fields

import torch
import torch.distributed as dist
from vllm.config import ParallelConfig
from vllm.config.parallel import EPLBConfig
from vllm.distributed import parallel_state
from vllm.distributed.eplb import eplb_state

from moescope.exchange.rank import Identity
from moescope.hook.engines.vllm.placement import follow_placement
from moescope.hook.recording.recorder import Recorder
from moescope.routing.model import Model
from moescope.routing.steps import DECODE

RANKS, LAYERS, EXPERTS, SLOTS, TOKENS, INTERVAL = 2, 3, 16, 18, 64, 200
CPU = torch.device("cpu")
home, port, rank, mode = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4]


class Stub:
    def __init__(self, *_, **__): ...
    def __getattr__(self, name):
        return lambda *_, **__: 0


def group():
    own = dist.new_group(backend="gloo")
    reduce = lambda tensor: dist.all_reduce(tensor, group=own)  # noqa: E731
    return Fields(device_group=own, cpu_group=own, world_size=RANKS, rank_in_group=rank, cpu_all_reduce_=reduce)


class Experts:
    num_routed_experts = num_logical_experts = EXPERTS
    num_physical_experts, num_redundant_experts, num_expert_groups = SLOTS, SLOTS - EXPERTS, 1
    num_local_physical_experts = SLOTS // RANKS

    def __init__(self, layers):
        config = Fields(num_experts=SLOTS, num_logical_experts=EXPERTS, moe_parallel_config=Fields(ep_size=RANKS))
        self.num_moe_layers = layers
        self.moe_layers = [Fields(moe_config=config, mark=object()) for _ in range(layers)]
        own = (torch.arange(SLOTS) % EXPERTS).view(RANKS, -1, 1)[rank]
        self.expert_weights = [[own.repeat(1, 4).float()] for _ in range(layers)]

    def set_eplb_state(self, load, slots_of, replicas):
        self.load, self.slots_of, self.replicas = load, slots_of, replicas

    def route(self):
        """The physical ids [layers, tokens, 2] of traffic that favours the first experts."""
        logical = torch.linspace(3, 0.2, EXPERTS).expand(self.num_moe_layers * TOKENS, -1).multinomial(2)
        layers, logical = torch.arange(self.num_moe_layers)[:, None], logical.view(self.num_moe_layers, -1)
        ids = self.slots_of[layers, logical, torch.randint(64, logical.shape) % self.replicas[layers, logical]]
        self.load.scatter_add_(1, ids, torch.ones_like(ids, dtype=torch.int32))
        return ids.view(self.num_moe_layers, TOKENS, 2)


class Named:
    def __init__(self, name):
        self.model = name

    def compile_factors(self):
        return {"model": self.model}

    def compute_hash(self):  # in older releases
        return self.model


torch.Event = torch.Stream = torch.cuda.Event = torch.cuda.Stream = torch.cuda.current_stream = Stub
torch.cuda.stream = contextlib.nullcontext
for name in ("set_device_index", "current_accelerator", "current_stream", "set_stream", "synchronize"):
    setattr(torch.accelerator, name, Stub)
dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
parallel_state._EP, parallel_state._EPLB, parallel_state._NODE_COUNT = group(), group(), 1

parallel = ParallelConfig()
parallel.eplb_config = EPLBConfig(
    window_size=INTERVAL // 2, step_interval=INTERVAL, use_async=mode == "async", communicator="torch_gloo"
)
balancer = eplb_state.EplbState(parallel, CPU)
balancer.device_index = balancer.cuda_device_index = 0
models = {"served": Experts(LAYERS), "draft": Experts(1)}
for model, config in zip(models.values(), configs := [*map(Named, models)], strict=True):
    balancer.add_model(model, config)
balancer.start_async_loop()  # before the hook, as in a worker

identity = Identity(Model("served", tuple(range(LAYERS)), EXPERTS, 2), "vllm", "vllm", rank=rank, ranks=RANKS)
recorder = Recorder(identity, CPU, slots=SLOTS)
follow_placement(models["served"].moe_layers, balancer, recorder)
torch.manual_seed(rank)

history, stopping, scheduled = [], 0, 0
while not stopping or any(state.rebalanced for state in balancer.model_states.values()):
    ids, _ = (model.route() for model in models.values())
    recorder.end(recorder.begin(TOKENS), DECODE, ids)
    if not scheduled:  # The test decides from when vLLM's own rearrangements come due.
        balancer.expert_rearrangement_step = 0
    balancer.step()
    tables = [state.physical_to_logical_map for state in balancer.model_states.values()]
    for model, table in zip(models.values(), tables, strict=True):
        held = torch.stack([weights[:, 0] for (weights,) in model.expert_weights])
        assert held.tolist() == table.view(len(table), RANKS, -1)[:, rank].tolist(), "an expert has the wrong weights"
    history.append([recorder.reports.balancer.source, *(table.tolist() for table in tables)])
    dist.all_reduce(files := torch.tensor([float((home / name).exists()) for name in ("stop", "scheduled")]))
    stopping, scheduled = files.tolist()
    time.sleep(0.002)
(home / f"{rank}.json").write_text(json.dumps(history))
if hasattr(balancer, "stop_async_loop"):
    balancer.stop_async_loop()
