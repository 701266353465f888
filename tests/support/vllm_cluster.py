"""Stands in for vLLM where its CPU build cannot go: data, expert and sequence parallelism, EPLB, monolithic kernels.

The plugin is the real one, in one process for each rank. What each rank's routers see follows vLLM 0.36's
`MoERunner._maybe_dispatch`, `sequence_parallel_chunk` and `dispatch_cg_and_sync_dp`. vllm_parts.py checks
the same assumptions against the real classes.
"""

import multiprocessing
import os
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace as Fields

import numpy as np
import torch
from torch import nn

LAYERS, EXPERTS, TOP_K = (1, 2), 8, 2


@dataclass(frozen=True)
class Cluster:
    steps: tuple = (
        (5, 3),
        (1, 0),
        (0, 9),
        (16, 16),
        (2, 1),
    )  # the tokens of each replica; with 0 it runs a dummy batch
    tensor: int = 1
    expert_parallel: bool = True
    gathered: bool = False  # all replicas' tokens are gathered before the router
    graphs: bool = False  # every replica pads to the same multiple of 4
    microbatches: bool = False
    kernel: str = "modular"  # or a monolithic one: "sink", which can tell its ids, or "closed"
    moves: dict = field(default_factory=dict)  # EPLB: {step: slots [L, S] in force from then on}
    parallel: dict = field(default_factory=dict)  # more of the ParallelConfig

    @property
    def replicas(self):
        return len(self.steps[0])

    @property
    def shards(self):
        return self.tensor if self.expert_parallel and self.replicas > 1 else 1

    def logits(self, step, replica, layer):
        """Of the real tokens. Each replica has its own favourite experts."""
        shape = (self.steps[step][replica], EXPERTS)
        values = np.random.default_rng([step, replica, layer]).normal(size=shape) + (np.arange(EXPERTS) % 3 == replica)
        return torch.tensor(values, dtype=torch.float32)

    def padded(self, step):
        sizes = [max(tokens, 1) for tokens in self.steps[step]]
        return [-(-max(sizes) // 4) * 4] * self.replicas if self.graphs else sizes

    def expected(self, steps=None, replicas=None, rows=lambda step, replica: slice(None)):
        """[L, E]"""
        counts = np.zeros((len(LAYERS), EXPERTS), int)
        for step in steps or range(len(self.steps)):
            for replica in replicas or range(self.replicas):
                for row, layer in enumerate(LAYERS):
                    logits = self.logits(step, replica, layer).numpy()[rows(step, replica)]
                    np.add.at(counts[row], np.argsort(-logits)[:, :TOP_K], 1)
        return counts


class Router:
    __module__ = "vllm.model_executor.layers.fused_moe.router.stand_in"
    capture_fn = None

    def set_capture_fn(self, capture_fn):
        self.capture_fn = capture_fn

    def _compute_routing(self, hidden_states, router_logits, indices_type, *, input_ids=None):
        scores, ids = router_logits.topk(TOP_K)
        return scores.softmax(-1), ids.int()


class RoutedExperts(nn.Module):
    scoring_func, use_grouped_topk = "softmax", False
    e_score_correction_bias = custom_routing_function = routing_sink = None

    def forward_monolithic(self, x, router_logits=None):
        # Such a kernel gathers the replicas' tokens inside, so its ids have more rows than its logits.
        if self.routing_sink is not None:
            self.routing_sink.capture_fn(self.gathered.topk(TOP_K).indices.short())


class Runner(nn.Module):
    expert_placement_strategy, expert_map = "linear", None

    def __init__(self, cluster, rank):
        super().__init__()
        devices = cluster.replicas * cluster.tensor if cluster.expert_parallel else 1
        self.router, self.routed_experts, self.is_monolithic = Router(), RoutedExperts(), cluster.kernel != "modular"
        self.moe_config = Fields(
            num_experts=EXPERTS, num_logical_experts=EXPERTS, experts_per_token=TOP_K, tp_size=1, is_act_and_mul=True,
            hidden_dim=4, hidden_dim_unpadded=4, intermediate_size_per_partition_unpadded=4, max_num_tokens=64,
            in_dtype=torch.float32, router_logits_dtype=torch.float32,
            moe_parallel_config=Fields(
                use_ep=devices > 1, ep_size=devices, ep_rank=rank % devices, sp_size=cluster.shards
            ),
        )  # fmt: skip
        kernel = Kernel(self.moe_config, cluster.kernel == "sink")
        self.routed_experts.quant_method = Fields(moe_kernel=Fields(fused_experts=kernel))


@dataclass
class Kernel:
    moe_config: Fields
    tells: bool

    def supports_routing_replay_capture(self):
        return self.tells


class ModelRunner:
    def __init__(self, cluster, rank, runners):
        self.cluster, self.runners = cluster, runners
        self.replica, self.shard = rank // cluster.tensor, rank % cluster.shards
        self.context, self.offset, self.eplb_state, self.execute_model_state = None, 0, None, None
        if cluster.moves:

            class State(Fields):
                def _commit_eplb_maps(self, new_physical_to_logical_map): ...
                def _commit_eplb_maps_for_layer(self, new_physical_to_logical_map, layer): ...

            self.state = State(model=Fields(moe_layers=runners), physical_to_logical_map=torch.tensor(cluster.moves[0]))
            self.eplb_state = Fields(model_states={"draft": Fields(model=Fields(moe_layers=[])), "target": self.state})

    def execute_model(self, scheduler_output, intermediate_tensors=None, dummy_run=False):
        cluster, step = self.cluster, scheduler_output.step
        sizes = cluster.padded(step)
        for layer, runner in zip(LAYERS, self.runners, strict=True):
            batches = [_pad(cluster.logits(step, replica, layer), size) for replica, size in enumerate(sizes)]
            self.offset = 0
            for parts in zip(*(batch.chunk(1 + cluster.microbatches) for batch in batches), strict=True):
                self.context = Fields(dp_metadata=Fields(num_tokens_across_dp_cpu=torch.tensor(list(map(len, parts)))))
                shards = [_pad(part, len(part) + -len(part) % cluster.shards).chunk(cluster.shards) for part in parts]
                own, gathered = shards[self.replica][self.shard], torch.cat([rows for s in shards for rows in s])
                if runner.is_monolithic:
                    runner.routed_experts.gathered = gathered
                    runner.routed_experts.forward_monolithic(x=None, router_logits=own)
                else:
                    runner.router._compute_routing(None, gathered if cluster.gathered else own, None, input_ids=None)
                self.offset += len(parts[self.replica])
        batch = Fields(
            num_tokens=scheduler_output.total_num_scheduled_tokens, num_tokens_after_padding=sizes[self.replica],
            has_prefill=False, input_ids=torch.arange(sizes[self.replica]),
        )  # fmt: skip
        self.execute_model_state = Fields(input_batch=batch, attn_metadata=None if cluster.microbatches else {})


def _pad(logits, rows):
    """Padding gets logits that show up in both the counts and the non-finite check."""
    return torch.cat([logits, torch.full((rows - len(logits), EXPERTS), torch.nan)])


class Worker:
    device = torch.device("cpu")

    def __init__(self, cluster, rank):
        parallel = {
            "tensor_parallel_size": cluster.tensor, "pipeline_parallel_size": 1, "prefill_context_parallel_size": 1,
            "data_parallel_size": cluster.replicas, "data_parallel_size_local": cluster.replicas, "nnodes": 1,
            "data_parallel_rank": rank // cluster.tensor, "distributed_executor_backend": "mp",
            "use_ubatching": cluster.microbatches, "num_ubatches": 2, "enable_elastic_ep": False,
        }  # fmt: skip
        self.vllm_config = Fields(
            parallel_config=Fields(**parallel | cluster.parallel),
            model_config=Fields(served_model_name="served", hf_text_config=None, get_num_experts=lambda: EXPERTS),
            compilation_config=Fields(mode=0, cudagraph_mode=cluster.graphs, max_cudagraph_capture_size=0),
            scheduler_config=Fields(max_num_batched_tokens=64),
            kernel_config=Fields(monokernel=False),
        )
        self.cluster, self.rank = cluster, rank % cluster.tensor
        self.model_runner = ModelRunner(cluster, rank, [Runner(cluster, rank) for _ in LAYERS])
        self.model = nn.Module()
        blocks = (nn.ModuleDict({"experts": runner}) for runner in self.model_runner.runners)
        self.model.layers = nn.ModuleList([nn.Identity(), *blocks])

    def get_model(self):
        return self.model

    def load_model(self): ...

    def compile_or_warm_up_model(self):
        self.model_runner.execute_model(Fields(step=0, total_num_scheduled_tokens=1))

    def serve(self, scheduler):
        runner = self.model_runner
        for step, tokens in enumerate(self.cluster.steps):
            if step and step in self.cluster.moves:
                slots = torch.tensor(self.cluster.moves[step])
                if step % 2:
                    runner.state._commit_eplb_maps(new_physical_to_logical_map=slots)
                else:  # As the asynchronous balancer does it.
                    for layer, row in enumerate(slots):
                        runner.state._commit_eplb_maps_for_layer(row, layer)
            if tokens[runner.replica]:
                runner.execute_model(scheduler.schedule(step, tokens[runner.replica]))
            else:
                runner.execute_model(Fields(step=step, total_num_scheduled_tokens=1), dummy_run=True)


def start_worker(worker):
    """Loads the plugin as vLLM does, and returns the worker's scheduler."""
    from moescope.hook.engines import vllm_plugin

    class Wrapper(Fields):
        def init_device(self): ...

    class Scheduler:
        def __init__(self, vllm_config):
            self.vllm_config = vllm_config

        def schedule(self, step, tokens):
            return Fields(step=step, total_num_scheduled_tokens=tokens)

    runner = worker.model_runner
    sys.modules.update({
        "vllm": Fields(__version__="0.36.0", envs=Fields(environment_variables={})),
        "vllm.forward_context": Fields(get_forward_context=lambda: runner.context),
        "vllm.v1.worker.ubatching": Fields(dbo_current_ubatch_token_offset=lambda: runner.offset),
        "vllm.v1.worker.worker_base": Fields(WorkerWrapperBase=Wrapper),
        "vllm.v1.core.sched.scheduler": Fields(Scheduler=Scheduler),
        "vllm.model_executor.layers.fused_moe.routed_experts_capturer": Fields(
            RoutedExpertsSink=lambda config, capture_fn: Fields(capture_fn=capture_fn)
        ),
    })  # fmt: skip
    vllm_plugin()
    Wrapper(worker=worker).init_device()
    worker.load_model()
    worker.compile_or_warm_up_model()
    return Scheduler(worker.vllm_config)


def _run_rank(cluster, rank, variables, ready, stop):
    os.environ.update(variables)
    torch.set_num_threads(1)
    worker = Worker(cluster, rank)
    scheduler = start_worker(worker)
    ready.wait(120)
    worker.serve(scheduler)
    stop.wait(600)


class Ranks:
    """A context in which each rank's process has served the cluster's steps, or soon will, and then idles."""

    def __init__(self, cluster, folders, **variables):
        """The ranks are split evenly over the `folders`, as over pods."""
        context, size = multiprocessing.get_context("fork"), cluster.replicas * cluster.tensor
        self._stop, ready = context.Event(), context.Barrier(size)
        self._processes = []
        for rank in range(size):
            own = variables | {"MOESCOPE_DIR": str(folders[rank * len(folders) // size].root)}
            self._processes.append(context.Process(target=_run_rank, args=(cluster, rank, own, ready, self._stop)))

    def __enter__(self):
        for process in self._processes:
            process.start()

    def __exit__(self, *_):
        self._stop.set()
        for process in self._processes:
            process.join(60)
        assert [process.exitcode for process in self._processes] == [0] * len(self._processes)
