"""Every name in vLLM that the plugin wraps or reads, by part, and all that differs between releases."""

from typing import Any

from moescope.hook.seams import Seam, missing

SUPPORTED = "0.30 to 0.36"

MOE = "vllm.model_executor.layers.fused_moe"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_V1 = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"  # up to 0.33
_V2 = "vllm.v1.worker.gpu.model_runner"
_EPLB = "vllm.distributed.eplb.eplb_state"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"


def lacking(*seams: Seam) -> str:
    """Why a part cannot be used, or else nothing. A class whose fields are only read may move, so it is left out."""
    return missing(seam for seam in seams if not seam.fields)


def _reads(place: str, fields: str) -> Seam:
    return Seam(place, fields=fields.split())


INIT_DEVICE = Seam("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device")
LOAD = Seam(f"{_WORKER}.load_model")
WARM_UP = Seam(f"{_WORKER}.compile_or_warm_up_model")
EXECUTE = Seam(f"{_V2}:GPUModelRunner.execute_model", takes=["scheduler_output", "dummy_run"])
ROUTE = Seam(f"{MOE}.router.base_router:BaseRouter._compute_routing", takes=["router_logits"])
CONTEXT = Seam("vllm.forward_context:get_forward_context")
MICROBATCH = Seam("vllm.v1.worker.ubatching:dbo_current_ubatch_id")
CACHE_KEY = Seam("vllm.envs:environment_variables")
COUNTING = (
    *(INIT_DEVICE, LOAD, WARM_UP, EXECUTE, ROUTE, CONTEXT, MICROBATCH, CACHE_KEY),
    _reads("vllm.v1.worker.worker_base:WorkerWrapperBase", "worker"),
    _reads(_WORKER, "device get_model model_runner rank shutdown vllm_config"),
    _reads("vllm.v1.core.sched.output:SchedulerOutput", "total_num_scheduled_tokens"),
    _reads("vllm.config:VllmConfig", "compilation_config kernel_config model_config parallel_config scheduler_config"),
    _reads("vllm.config:CompilationConfig", "cudagraph_mode max_cudagraph_capture_size mode"),
    _reads("vllm.config:SchedulerConfig", "max_num_batched_tokens"),
    _reads("vllm.config:ModelConfig", "get_num_experts hf_text_config is_moe served_model_name"),
    _reads(
        "vllm.config:ParallelConfig",
        "data_parallel_master_ip data_parallel_rank data_parallel_size data_parallel_size_local "
        "distributed_executor_backend master_addr nnodes num_ubatches pipeline_parallel_size "
        "prefill_context_parallel_size tensor_parallel_size use_ubatching",
    ),
    _reads("vllm.forward_context:ForwardContext", "batch_descriptor dp_metadata ubatch_slices"),
    _reads("vllm.forward_context:BatchDescriptor", "num_tokens"),
    _reads("vllm.forward_context:DPMetadata", "num_tokens_across_dp_cpu"),
    _reads(f"{MOE}.runner.moe_runner:MoERunner", "_forward_entry gate is_monolithic moe_config routed_experts router"),
    _reads(f"{MOE}.router.base_router:BaseRouter", "capture_fn set_capture_fn"),
    _reads(f"{MOE}.router.zero_expert_router:ZeroExpertRouter", "zero_expert_type"),
    _reads(f"{MOE}.routed_experts:RoutedExperts", "forward_modular"),
    _reads(f"{MOE}.router.grouped_topk_router:GroupedTopKRouter", "num_expert_group topk_group"),
    _reads(
        f"{MOE}.routed_experts:RoutedExperts",
        "custom_routing_function e_score_correction_bias num_expert_group scoring_func use_grouped_topk",
    ),
    _reads(
        f"{MOE}.config:FusedMoEConfig",
        "experts_per_token hidden_dim_unpadded intermediate_size_per_partition_unpadded is_act_and_mul "
        "moe_parallel_config num_logical_experts tp_size",
    ),
    _reads(f"{MOE}.config:FusedMoEParallelConfig", "ep_rank ep_size sp_size use_ep"),
)

# Only to list the layers of a model in which none is recognised. From 0.30.
UNKNOWN_LAYERS = (_reads("vllm.config:ModelConfig", "get_num_experts_per_tok get_total_num_hidden_layers"),)

# From 0.33. Before that, microbatches are always of one size, apart from the last.
MICROBATCH_START = Seam("vllm.v1.worker.ubatching:dbo_current_ubatch_token_offset")

# The phase, and which rows of the logits are padding, under each of the two model runners.
V1_FORWARD = Seam(f"{_V1}._model_forward")
V1_BATCH = (
    V1_FORWARD,
    Seam(f"{_V1}.execute_model", takes=["scheduler_output"]),
    _reads(_V1, "enable_prompt_embeds eplb_state input_batch input_ids is_token_ids positions query_start_loc"),
    _reads("vllm.v1.utils:CpuGpuBuffer", "gpu"),
    _reads("vllm.v1.worker.gpu_input_batch:InputBatch", "num_computed_tokens_cpu num_prompt_tokens num_reqs req_ids"),
)
V2_BATCH = (
    _reads(f"{_V2}:GPUModelRunner", "eplb_state execute_model_state"),
    _reads(f"{_V2}:ExecuteModelState", "attn_metadata input_batch"),
    _reads(f"{_V2}:InputBatch", "input_ids is_prefilling_np num_tokens num_tokens_after_padding"),
    _reads(f"{_V2}:InputBatch", "positions query_start_loc"),
)

KERNEL = Seam(f"{MOE}.routed_experts:RoutedExperts.forward_monolithic", takes=["router_logits"])
RECOMPUTATION = (
    KERNEL,
    _reads(f"{MOE}.config:FusedMoEConfig", "routing_method"),
    _reads(f"{MOE}.config:RoutingMethodType", "DeepSeekV3 DeepseekV4 Default Llama4 MiniMax2 Renormalize TopK"),
    _reads(f"{MOE}.config:RoutingMethodType", "RenormalizeNaive Sigmoid SigmoidRenorm"),
    _reads(f"{MOE}.routed_experts:RoutedExperts", "topk_group"),
    _reads(f"{MOE}.router.fused_topk_bias_router:FusedTopKBiasRouter", "_hash_indices_table"),
)

# Methods from 0.35, and before that functions that take the state.
COMMITS = tuple(
    Seam(f"{_EPLB}:EplbModelState.{name}", f"{_EPLB}:{name}", takes=["new_physical_to_logical_map", *more])
    for name, *more in (["_commit_eplb_maps"], ["_commit_eplb_maps_for_layer", "layer"])
)
PLACEMENT = (
    *COMMITS,
    _reads(f"{_EPLB}:EplbState", "model_states"),
    _reads(f"{_EPLB}:EplbModelState", "model physical_to_logical_map"),
    _reads("vllm.model_executor.models.interfaces:MixtureOfExperts", "moe_layers"),
    _reads("vllm.config:ParallelConfig", "enable_elastic_ep enable_eplb"),
    _reads(f"{MOE}.runner.moe_runner:MoERunner", "expert_placement_strategy"),
    _reads(f"{MOE}.config:FusedMoEConfig", "num_experts"),
)

# Standing in for the balancer's policy.
BALANCER_STEP = Seam(f"{_EPLB}:EplbState.step", takes=["is_profile"])
REARRANGE = Seam(f"{_EPLB}:EplbState.rearrange")
ASYNC_POLICY = Seam(
    "vllm.distributed.eplb.async_worker:run_rebalance_experts", takes=["model_state", "physical_to_logical_map_cpu"]
)
NODE_COUNT = Seam("vllm.distributed.parallel_state:get_node_count")
BALANCER = (
    *(BALANCER_STEP, REARRANGE, ASYNC_POLICY, NODE_COUNT),
    _reads(f"{_EPLB}:EplbState", "expert_rearrangement_step is_async parallel_config policy"),
    _reads(f"{_EPLB}:EplbModelState", "rebalanced"),
    _reads("vllm.model_executor.models.interfaces:MixtureOfExperts", "num_expert_groups"),
    _reads("vllm.config:ParallelConfig", "enable_fault_tolerance eplb_config"),
)
STATIC_PLACEMENT = _reads("vllm.config.parallel:EPLBConfig", "rebalance")  # from 0.36

RELOADS = (Seam(f"{_WORKER}.reload_weights"), Seam(f"{_WORKER}.finish_weight_update"))

# The fingerprint of the experts, which is taken as the loader hands them to the model.
NEW_MODEL = Seam("vllm.model_executor.model_loader.base_loader:initialize_model", takes=["vllm_config", "model_config"])
FINGERPRINT = (NEW_MODEL, _reads("vllm.config:ModelConfig", "dtype hf_config quantization"))

# Checks. The first runs in the API server's process, before that starts the engine's own.
LAUNCHER = "vllm.entrypoints.launchers.launcher"
SERVER_ARGUMENTS = Seam(f"{LAUNCHER}:validate_api_server_args", takes=["args"])
SUPERVISOR = "vllm.entrypoints.launchers.dp_supervisor"  # starts a server for each replica, on ports in a row
SUPERVISED_ARGUMENTS = Seam(f"{SUPERVISOR}:_build_vllm_dp_server_args", takes=["args", "local_rank"])
CHECKS = (
    Seam(
        "vllm.entrypoints.common.cli_args:FrontendArgs",
        "vllm.entrypoints.launchers.cli_args:FrontendArgs",
        fields=["host", "port", "ssl_certfile", "ssl_keyfile", "uds"],
    ),
    _reads("vllm.v1.core.sched.output:SchedulerOutput", "num_scheduled_tokens scheduled_spec_decode_tokens"),
    _reads("vllm.config:VllmConfig", "kv_transfer_config speculative_config"),
    _reads("vllm.config:KVTransferConfig", "kv_role"),
    _reads("vllm.config:ModelConfig", "dtype get_vocab_size skip_tokenizer_init"),
    _reads("vllm.config:ParallelConfig", "data_parallel_external_lb data_parallel_hybrid_lb data_parallel_rank_local"),
    _reads(f"{_V2}:InputBatch", "num_computed_prefill_tokens_np query_start_loc_np req_ids"),
)

# What every change travels through, a pause too.
SCHEDULER = Seam(f"{_SCHEDULER}.__init__")
SCHEDULE = Seam(f"{_SCHEDULER}.schedule")
UPDATES = (SCHEDULER, SCHEDULE, _reads(_SCHEDULER, "vllm_config"))

ROUTE_SAMPLE = Seam(*ROUTE.places, takes=["hidden_states", "router_logits", "indices_type", "input_ids"])
STEERING = (
    ROUTE_SAMPLE,
    Seam("vllm.v1.core.kv_cache_manager:KVCacheManager.evict_blocks", takes=["block_ids"]),
    Seam("vllm.v1.request:Request.update_block_hashes"),
    _reads(_SCHEDULER, "cache_config connector kv_cache_manager running"),
    _reads("vllm.config:CacheConfig", "enable_prefix_caching"),
    _reads("vllm.v1.core.kv_cache_manager:KVCacheManager", "block_pool"),
    _reads("vllm.v1.core.block_pool:BlockPool", "num_gpu_blocks"),
    _reads("vllm.v1.request:Request", "block_hashes cache_salt"),
    _reads(f"{MOE}.runner.moe_runner:MoERunner", "do_naive_dispatch_combine"),
    _reads(f"{MOE}.config:FusedMoEConfig", "hidden_dim in_dtype max_num_tokens router_logits_dtype"),
)

MONOKERNEL = _reads("vllm.config:KernelConfig", "monokernel")  # from 0.33


def uses_monokernel(config: Any) -> bool:
    return bool(getattr(config.kernel_config, "monokernel", False))


def rebalances(parallel: Any) -> bool:
    return bool(getattr(parallel.eplb_config, "rebalance", True))


def is_v1(runner: Any) -> bool:
    """The V2 runner makes a batch for each step, and V1 keeps one."""
    return hasattr(runner, "input_batch")
