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

from moescope.hook.engines import vllm_plugin
from moescope.hook.engines.vllm import seams
from moescope.hook.seams import Seam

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
    kernel: str = "modular"  # or "monolithic", or "both": a monolithic one, and the router is called as well
    method: str = "Renormalize"  # a name in RoutingMethodType
    old: bool = False  # as in vLLM 0.30, with the V1 runner
    busy: tuple = ()  # the replicas that then repeat their first step, while the others idle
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
    e_score_correction_bias = custom_routing_function = num_expert_group = None

    def forward_monolithic(self, x, router_logits=None):
        return router_logits.topk(TOP_K)


class Runner(nn.Module):
    __module__ = "vllm.model_executor.layers.fused_moe.runner.stand_in"
    expert_placement_strategy = "linear"

    def __init__(self, cluster, rank):
        super().__init__()
        devices = cluster.replicas * cluster.tensor if cluster.expert_parallel else 1
        self.router, self.routed_experts, self.is_monolithic = Router(), RoutedExperts(), cluster.kernel != "modular"
        self.do_naive_dispatch_combine = cluster.gathered
        self.moe_config = Fields(
            num_experts=EXPERTS, num_logical_experts=EXPERTS, experts_per_token=TOP_K, tp_size=1, is_act_and_mul=True,
            hidden_dim=4, hidden_dim_unpadded=4, intermediate_size_per_partition_unpadded=4, max_num_tokens=64,
            in_dtype=torch.float32, router_logits_dtype=torch.float32, routing_method=Fields(name=cluster.method),
            moe_parallel_config=Fields(
                use_ep=devices > 1, ep_size=devices, ep_rank=rank % devices, sp_size=cluster.shards
            ),
        )  # fmt: skip


class ModelRunner:
    def __init__(self, cluster, rank, runners):
        self.cluster, self.runners = cluster, runners
        self.replica, self.shard = rank // cluster.tensor, rank % cluster.shards
        self.context, self.microbatch, self.offset, self.eplb_state = None, 0, 0, None
        self.outputs = []  # of each layer in each pass
        if cluster.old:
            lengths = {"num_computed_tokens_cpu": np.array([4, 0]), "num_prompt_tokens": np.array([4, 9])}
            self.input_batch, self.input_ids = Fields(num_reqs=1, **lengths), Fields(gpu=torch.arange(64))
            self.enable_prompt_embeds = False
            self.positions, self.query_start_loc = torch.arange(64), Fields(gpu=torch.tensor([0]))

        class State(Fields):
            def _commit_eplb_maps(self, new_physical_to_logical_map): ...
            def _commit_eplb_maps_for_layer(self, new_physical_to_logical_map, layer): ...

        names = ("_commit_eplb_maps", "_commit_eplb_maps_for_layer")
        functions = {name: getattr(State, name) for name in names}
        self.eplb_module = Fields(**functions) if cluster.old else Fields(EplbModelState=State)
        self.commits = self.eplb_module if cluster.old else State
        if cluster.moves:
            self.state = State(model=Fields(moe_layers=runners), physical_to_logical_map=torch.tensor(cluster.moves[0]))
            self.eplb_state = Fields(model_states={"draft": Fields(model=Fields(moe_layers=[])), "target": self.state})

    def execute_model(self, scheduler_output, intermediate_tensors=None, dummy_run=False):
        cluster, padded = self.cluster, self.cluster.padded(scheduler_output.step)[self.replica]
        self.context = Fields(batch_descriptor=Fields(num_tokens=padded), ubatch_slices=cluster.microbatches or None)
        self._model_forward(scheduler_output.step)
        if not cluster.old:
            batch = Fields(
                num_tokens=scheduler_output.total_num_scheduled_tokens, num_tokens_after_padding=padded,
                is_prefilling_np=np.zeros(1, bool), input_ids=torch.arange(padded),
                positions=torch.arange(padded), query_start_loc=torch.tensor([0]),
            )  # fmt: skip
            self.execute_model_state = Fields(input_batch=batch, attn_metadata=None if cluster.microbatches else {})

    def _model_forward(self, step):
        cluster, sizes = self.cluster, self.cluster.padded(step)
        for layer, runner in zip(LAYERS, self.runners, strict=True):
            batches = [_pad(cluster.logits(step, replica, layer), size) for replica, size in enumerate(sizes)]
            self.microbatch = self.offset = 0
            for parts in zip(*(batch.chunk(1 + cluster.microbatches) for batch in batches), strict=True):
                self.context = Fields(dp_metadata=Fields(num_tokens_across_dp_cpu=torch.tensor(list(map(len, parts)))))
                shards = [_pad(part, len(part) + -len(part) % cluster.shards).chunk(cluster.shards) for part in parts]
                own, gathered = shards[self.replica][self.shard], torch.cat([rows for s in shards for rows in s])
                if cluster.kernel != "monolithic":
                    output = runner.router._compute_routing(None, gathered if cluster.gathered else own, None)
                if runner.is_monolithic:
                    output = runner.routed_experts.forward_monolithic(x=None, router_logits=own)
                self.outputs.append([part.numpy().tobytes() for part in output])
                self.microbatch, self.offset = self.microbatch + 1, self.offset + len(parts[self.replica])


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
            "enable_eplb": bool(cluster.moves), "data_parallel_external_lb": False, "data_parallel_hybrid_lb": False,
        }  # fmt: skip
        self.vllm_config = Fields(
            parallel_config=Fields(**parallel | cluster.parallel),
            model_config=Fields(
                served_model_name="served", hf_text_config=None, get_num_experts=lambda: EXPERTS,
                dtype=torch.float32, get_vocab_size=lambda: 128, skip_tokenizer_init=False,
            ),
            kv_transfer_config=None, speculative_config=None,
            compilation_config=Fields(mode=0, cudagraph_mode=cluster.graphs, max_cudagraph_capture_size=0),
            scheduler_config=Fields(max_num_batched_tokens=64),
            kernel_config=Fields() if cluster.old else Fields(monokernel=False),
        )  # fmt: skip
        self.cluster, self.rank = cluster, rank % cluster.tensor
        self.model_runner = ModelRunner(cluster, rank, [Runner(cluster, rank) for _ in LAYERS])
        self.model = nn.Module()
        blocks = (nn.ModuleDict({"experts": each, "gate": nn.Linear(4, EXPERTS)}) for each in self.model_runner.runners)
        self.model.layers = nn.ModuleList([nn.Identity(), *blocks])

    def get_model(self):
        return self.model

    def load_model(self): ...

    def shutdown(self): ...

    def reload_weights(self):
        for weight in self.model.parameters():
            weight.data.add_(1)

    finish_weight_update = reload_weights

    def compile_or_warm_up_model(self):
        self.model_runner.execute_model(Fields(step=0, total_num_scheduled_tokens=1))

    def serve(self, scheduler):
        runner = self.model_runner
        for step, tokens in enumerate(self.cluster.steps):
            if step and step in self.cluster.moves:
                slots = torch.tensor(self.cluster.moves[step])
                if step % 2:
                    runner.commits._commit_eplb_maps(runner.state, new_physical_to_logical_map=slots)
                else:  # As the asynchronous balancer does it.
                    for layer, row in enumerate(slots):
                        runner.commits._commit_eplb_maps_for_layer(runner.state, row, layer)
            if tokens[runner.replica]:
                runner.execute_model(scheduler.schedule(step, tokens[runner.replica]))
            else:
                runner.execute_model(Fields(step=step, total_num_scheduled_tokens=1), dummy_run=True)


def declared_seams():
    parts = (part if isinstance(part, tuple) else (part,) for part in vars(seams).values())
    return list(dict.fromkeys(seam for part in parts for seam in part if isinstance(seam, Seam)))


def start_worker(worker, change=lambda: None):
    """Loads the plugin as vLLM does, and returns the worker's scheduler. `change` may alter vLLM's modules first."""

    class Wrapper(Fields):
        def init_device(self): ...

    class Scheduler:
        connector, cache_config = None, Fields(enable_prefix_caching=False)

        def __init__(self, vllm_config):
            self.vllm_config = vllm_config

        def schedule(self, step, tokens):
            return Fields(step=step, total_num_scheduled_tokens=tokens)

    runner = worker.model_runner
    offset = {} if worker.cluster.old else {"dbo_current_ubatch_token_offset": lambda: runner.offset}
    sys.modules.update({
        "vllm": Fields(__version__="0.30.0" if worker.cluster.old else "0.36.0"),
        "vllm.envs": Fields(environment_variables={}),
        "vllm.forward_context": Fields(get_forward_context=lambda: runner.context),
        "vllm.distributed.eplb.eplb_state": runner.eplb_module,
        "vllm.model_executor.layers.fused_moe.routed_experts": Fields(RoutedExperts=RoutedExperts),
        "vllm.model_executor.layers.fused_moe.router.base_router": Fields(BaseRouter=Router),
        "vllm.v1.core.kv_cache_manager": Fields(KVCacheManager=Fields(evict_blocks=lambda self, block_ids: None)),
        "vllm.v1.core.sched.scheduler": Fields(Scheduler=Scheduler),
        "vllm.v1.request": Fields(Request=Fields(update_block_hashes=lambda self: None)),
        "vllm.v1.worker.gpu.model_runner": Fields(GPUModelRunner=ModelRunner),
        "vllm.v1.worker.gpu_model_runner": Fields(GPUModelRunner=ModelRunner),
        "vllm.v1.worker.gpu_worker": Fields(Worker=Worker),
        "vllm.v1.worker.ubatching": Fields(dbo_current_ubatch_id=lambda: runner.microbatch, **offset),
        "vllm.v1.worker.worker_base": Fields(WorkerWrapperBase=Wrapper),
    })  # fmt: skip
    change()
    for seam in declared_seams():  # Each remembers what it found in the last vLLM.
        vars(seam).pop("target", None)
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
    while not stop.wait(0.05):
        if worker.model_runner.replica in cluster.busy:
            worker.model_runner.execute_model(scheduler.schedule(0, cluster.steps[0][worker.model_runner.replica]))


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
