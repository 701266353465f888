"""Every name of SGLang's that the plugin touches, by the part that needs it, and all that differs by release."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from moescope.hook.seams import Seam

SUPPORTED = "0.5.18 to 1.0.1"
_OLD_SETTINGS = "server_args:ServerArgs"  # until 0.5.19


def _seam(*places: str, takes: str = "", fields: str = "") -> Seam:
    return Seam(*(f"sglang.srt.{place}" for place in places), takes=takes.split(), fields=fields.split())


def _settings(group: str, fields: str) -> Seam:
    return _seam(f"arg_groups.fields.{group}", _OLD_SETTINGS, fields=fields)


class Field:
    """An attribute that releases name differently, or that only some of them have."""

    def __init__(self, place: str, *names: str) -> None:
        self.place, self.names = f"sglang.srt.{place}", names

    def of(self, holder: Any, *default: Any) -> Any:
        return getattr(holder, next((name for name in self.names if hasattr(holder, name)), self.names[0]), *default)


_RUNNER = "model_executor.model_runner:ModelRunner"
_BATCH = "model_executor.forward_batch_info:ForwardBatch"
_MODE = "model_executor.forward_batch_info:ForwardMode"
_EXPERTS = "layers.moe.fused_moe_triton.layer:FusedMoE"
_CONFIG = "layers.moe.topk:TopKConfig"
_HASHED = "layers.moe.hash_topk:HashTopK"
_LOCATIONS = "eplb.expert_location:ExpertLocationMetadata"
_PARALLEL = "arg_groups.fields.parallel:Parallel"
_BALANCER = "eplb.eplb_manager:EPLBManager"
_PAGED = "layers.moe.paged_experts.method:PagedExpertsMoEMethod"
_STAGE = "batch_overlap.operations:_StageExecutor"
_RECEIVER = "managers.scheduler_components.request_receiver:SchedulerRequestReceiver"

# What is wrapped.
INITIALIZE = _seam(f"{_RUNNER}.initialize")
NEW_MODEL = _seam("model_loader.loader:_initialize_model", takes="model_config")
FORWARD = _seam(f"{_RUNNER}.forward", takes="forward_batch")
FILL = _seam(
    "model_executor.cuda_graph_buffer_registry:CudaGraphBufferRegistry.fill_from",
    takes="forward_batch padded_num_tokens",
)
SELECT = _seam(
    "layers.moe.topk:select_experts", takes="hidden_states router_logits topk_config expert_location_dispatch_info"
)
GPU_ROUTE = _seam("layers.moe.topk:TopK.forward_cuda", takes="router_logits")
PRECOMPUTE = _seam("layers.moe.topk:build_precomputed_topk_output", takes="topk_config")
HASH = _seam(f"{_HASHED}.forward")
NEW_STAGES = _seam(f"{_STAGE}.__init__", takes="inputs")
RUN_STAGE = _seam(f"{_STAGE}.next")
MOVE = _seam(f"{_LOCATIONS}.update")
SET_LOCATIONS = _seam("eplb.expert_location:set_global_expert_location_metadata")
RELOAD = _seam("managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager._observe_weight_load")
START = _seam("managers.scheduler:Scheduler.__init__")
BROADCAST = _seam(f"{_RECEIVER}._broadcast_reqs_across_ranks", takes="recv_reqs")
PROCESS = _seam("managers.scheduler:Scheduler.process_input_requests", takes="recv_reqs")
GENERATE = _seam("managers.scheduler:Scheduler.handle_generate_request", takes="recv_req")
BALANCER_STEP = _seam(f"{_BALANCER}.on_forward_pass_end")
BALANCER_POLICY = _seam(f"{_BALANCER}._compute_expert_location_metadata")
BALANCER_THRESHOLD = _seam(f"{_BALANCER}._check_rebalance_needed")

# What is called or read.
REGISTER = _seam("plugins.hook_registry:HookRegistry.register", takes="target hook hook_type")
AROUND = _seam("plugins.hook_registry:HookType.AROUND")
PARALLEL = _seam("runtime_context:get_parallel")
EXECUTION = _seam("runtime_context:get_exec")
SCHEDULE = _seam("runtime_context:get_schedule")
SERVING = _seam("runtime_context:get_serving")
SPECULATION = _seam("runtime_context:get_spec")
DISAGGREGATION = _seam("runtime_context:get_disagg")
ALL_TO_ALL = _seam("layers.moe.utils:get_moe_a2a_backend")
GATHERS_FP4 = _seam("layers.moe.utils:should_use_flashinfer_cutlass_moe_fp4_allgather")
SHARED_PER_RANK = _seam("layers.moe.utils:has_per_rank_fused_shared_slots")
OVERLAPS = _seam("layers.moe.utils:is_tbo_enabled")
BACKEND = _seam("layers.moe.utils:get_moe_runner_backend")
GROUP_SIZES = _seam("layers.dp_attention:get_dp_global_num_tokens")
PADS_GROUPS_ALIKE = _seam("layers.dp_attention:is_dp_max_padding")
PROBE_PREFIX = _seam("constants:HEALTH_CHECK_RID_PREFIX")
LOCATIONS = _seam("eplb.expert_location:get_global_expert_location_metadata")
NEW_LOCATIONS = _seam(f"{_LOCATIONS}.init_by_mapping", takes="model_config physical_to_logical_map")
EXPERT_GROUPS = _seam("eplb.expert_location:ModelConfigForExpertLocation.from_model_config")
OWN_RECORDER = _seam("eplb.expert_distribution:get_global_expert_distribution_recorder")
ROUTER = _seam("layers.moe.topk:TopK", fields="layer_id topk_config is_fp4_experts")
HASH_ROUTER = _seam(_HASHED, fields="layer_id enable_waterfill")
OUTPUT = _seam("layers.moe.topk:StandardTopKOutput", takes="topk_weights topk_ids router_logits")
EXPERTS = _seam(
    _EXPERTS,
    fields="layer_id top_k num_fused_shared_experts _num_global_routed _num_local_routed moe_runner_config "
    "intermediate_size_per_partition moe_tp_size quant_method routing_method_type run_moe_core",
)

# Every supported release has all of these. Without "counting" nothing is patched; any other part is off alone.
PARTS = {
    "counting": (
        *(REGISTER, AROUND, INITIALIZE, FORWARD, FILL, SELECT, ROUTER, EXPERTS, PROBE_PREFIX),
        *(PARALLEL, EXECUTION, SCHEDULE, SERVING, DISAGGREGATION),
        *(ALL_TO_ALL, GATHERS_FP4, SHARED_PER_RANK, OVERLAPS, GROUP_SIZES, PADS_GROUPS_ALIKE),
    ),
    "placement": (LOCATIONS, MOVE, SET_LOCATIONS),
    "live placement": (
        *(BALANCER_STEP, BALANCER_POLICY, BALANCER_THRESHOLD, NEW_LOCATIONS, EXPERT_GROUPS),
        *(_seam(f"{_BALANCER}.{name}") for name in ("rebalance", "reset_generator")),
    ),
    "phase": tuple(_seam(f"{_MODE}.{name}") for name in ("is_mixed", "is_decode", "is_target_verify")),
    "logits": (OUTPUT,),
    "recomputation": (GPU_ROUTE, BACKEND),
    "hashed routes": (HASH_ROUTER, HASH),
    "precomputed routes": (PRECOMPUTE,),
    "microbatches": (NEW_STAGES, RUN_STAGE),
    "warm-up detection": (GENERATE,),
    "reload detection": (RELOAD,),
    "the experts' fingerprint": (NEW_MODEL,),
    "checks": (START, SPECULATION, *(_seam(f"{_MODE}.{name}") for name in ("is_decode", "is_target_verify"))),
    "steering": (START, BROADCAST, PROCESS, GENERATE, GPU_ROUTE, BACKEND, OUTPUT, OWN_RECORDER),
}

# Attributes of what those give, which only the tests can check ahead. At run time a missing one fails its reader.
FIELDS = (
    _seam(_RUNNER, fields="model model_config device is_draft_worker startup_weight_load forward_stream"),
    _seam(_RUNNER, fields="forward_pass_id eplb_manager server_args"),
    _seam("eplb.expert_location:ModelConfigForExpertLocation", fields="num_groups"),
    _seam("configs.model_config:ModelConfig", fields="model_path hf_text_config dtype vocab_size is_generation"),
    _seam("configs.model_config:ModelConfig", fields="hf_config quantization"),
    _seam(_BATCH, fields="forward_mode input_ids rids tbo_parent_token_range"),
    _seam(_BATCH, fields="extend_seq_lens_cpu extend_prefix_lens_cpu seq_lens_sum positions spec_info input_embeds"),
    _seam(_MODE, fields="is_idle"),
    _seam(_CONFIG, fields="top_k use_grouped_topk num_expert_group topk_group scoring_func correction_bias"),
    _seam(_CONFIG, fields="custom_routing_function output_format torch_native allow_routed_experts_capture"),
    _seam(_CONFIG, fields="apply_routed_scaling_factor_on_output"),
    _seam("layers.moe.topk:TopKOutputFormat", fields="STANDARD BYPASSED"),
    _seam("layers.moe.moe_runner.base:MoeRunnerConfig", fields="is_gated"),
    _seam("layers.moe.utils:MoeA2ABackend", fields="is_none"),
    _seam("layers.moe.utils:MoeRunnerBackend", fields="FLASHINFER_TRTLLM FLASHINFER_MXFP4"),
    _seam("layers.moe.utils:RoutingMethodType", fields="Default Renormalize RenormalizeNaive DeepSeekV3 Llama4"),
    _seam("layers.moe.utils:RoutingMethodType", fields="TopK Sigmoid SigmoidRenorm"),
    _seam(_LOCATIONS, fields="num_logical_experts ep_size physical_to_logical_map physical_to_logical_map_cpu"),
    _seam("eplb.expert_distribution:ExpertDistributionRecorder", fields="disable_this_region"),
    _seam("managers.io_struct:TokenizedGenerateReqInput", fields="rid sampling_params extra_key"),
    _seam("sampling.sampling_params:SamplingParams", fields="max_new_tokens top_k"),
    _seam("model_executor.cuda_graph_config:CudaGraphConfig", fields="prefill"),
    _seam("model_executor.cuda_graph_config:PhaseConfig", fields="bs"),
    *(
        _seam("runtime_context:ParallelContext", _PARALLEL, _OLD_SETTINGS, fields=f"{axis}_{what}")
        for axis in ("tp", "pp", "moe_ep", "attn_tp", "attn_cp", "attn_dp")
        for what in ("rank", "size")
    ),
    _settings("parallel:Parallel", "dp_size dwdp_size nnodes node_rank dist_init_addr"),
    _settings("parallel:Parallel", "enable_dp_attention_local_control_broadcast"),
    _settings("exec_:ExecMoe", "ep_dispatch_algorithm ep_num_redundant_experts elastic_ep_backend"),
    _settings("exec_:ExecGraph", "cuda_graph_config enable_torch_compile"),
    _settings("exec_:ExecComm", "enable_symm_mem"),
    _settings("schedule:Schedule", "chunked_prefill_size"),
    _settings("serving:Serving", "served_model_name skip_server_warmup skip_tokenizer_init"),
    _settings("serving:Serving", "host port grpc_mode ssl_certfile"),
    _settings("exec_:ExecFeatures", "enable_memory_saver"),
    _settings("spec:Spec", "speculative_algorithm"),
    _settings("disagg:Disagg", "disaggregation_mode"),
)

# The rest differs by release.
RESCALE = _seam(f"{_LOCATIONS}.adopt_scaled_in_place")  # from 1.0
MODEL_CONTEXT = _seam(f"{_RUNNER}.model_context")  # from 1.0
SCATTERS = _seam("layers.moe.utils:is_moe_input_scattered_across_dp_ranks")  # from 0.5.19
GROUP_SLOT = _seam("layers.dp_attention:dp_slot_in")  # from 0.5.21
REDUCE_PARTIALS = _seam("layers.moe.topk:rocm_router_reduce_partials")  # from 0.5.22, and only on ROCm
MEGA_GATE = _seam("environ:Envs.SGLANG_OPT_DEEPGEMM_MEGA_GATE")  # from 0.5.23
FINDS_SLOTS = _seam("layers.moe.topk:resolve_routing_inputs")  # from 0.5.23; until then each model must see to that
SHARED_LAYOUT = _seam("configs.shared_experts:SharedExpertsConfig")  # from 0.5.23
PAGING = (  # from 0.5.23
    _seam(_PAGED, fields="executor store"),
    _seam("layers.moe.paged_experts.store:HostExpertStore", fields="host"),
    _seam("layers.moe.paged_experts.executor:EagerExecutor", fields="device_residency policy"),
    _seam("layers.moe.paged_experts.residency:LRUPolicy", fields="resident"),
    _seam("layers.moe.paged_experts.residency:DeviceResidency", fields="expert_slot"),
)

TOKENS = Field(_BATCH, "global_num_token_non_padded_cpu", "num_token_non_padded_cpu")
SHARED_SLOTS = Field(_CONFIG, "num_shared_topk_slots", "num_fused_shared_experts")  # also of a HashTopK
HIDDEN_SIZE = Field(_EXPERTS, "hidden_size_unpadded", "hidden_size")
IS_DRAFT = Field(_EXPERTS, "is_draft")
OWN_BACKEND = Field(_CONFIG, "runner_backend")
RANKS = Field(_RUNNER, "ps")
RESIDENT = Field(_PAGED, "num_resident")
MOST_RESIDENT = Field(_PAGED, "max_resident")
PAGED_EXPERTS = Field(_PAGED, "num_experts")
MXFP4_METHOD = Field(
    "layers.quantization.mxfp4_flashinfer_trtllm_moe:Mxfp4FlashinferTrtllmMoEMethod", "_bypassed_routing_method"
)


def call(seam: Seam, *args: Any) -> Any:
    return seam.target.value(*args)


def model_context(runner: Any) -> AbstractContextManager[Any]:
    """In it, SGLang's settings are the target model's rather than a draft model's."""
    return runner.model_context() if MODEL_CONTEXT.exists else nullcontext()


def replica(runner: Any) -> tuple[int, int]:
    """This scheduler's data-parallel replica, and how many there are."""
    parallel = call(PARALLEL)
    # Until 0.5.21, `dp_size` also counts attention groups. No release has both kinds at once.
    if parallel.dp_size == 1 or parallel.attn_dp_size > 1:
        return 0, 1
    return RANKS.of(runner, parallel).dp_rank, parallel.dp_size


def locations_of(runner: Any, table: Any) -> Any:
    """The ExpertLocationMetadata for a table of experts [layers, slots]. Older releases want the server's settings."""
    settings = {"server_args": runner.server_args} if "server_args" in NEW_LOCATIONS.target.positions else {}
    return NEW_LOCATIONS.target.value(model_config=runner.model_config, physical_to_logical_map=table, **settings)


def is_scattered() -> bool:
    """Each rank routes only its own shard of the tokens."""
    if SCATTERS.exists:
        return bool(call(SCATTERS))
    return not call(ALL_TO_ALL).is_none() or call(GATHERS_FP4) or call(PARALLEL).dwdp_size > 1


def group_slot() -> Callable[[Sequence[int]], int]:
    """A function that finds this rank's attention group among the sizes of the gathered batches."""
    group = call(PARALLEL).attn_dp_rank
    return GROUP_SLOT.target.value if GROUP_SLOT.exists else lambda sizes: group if len(sizes) > 1 else 0


def backend(config: Any) -> str:
    """The `--moe-runner-backend` of a TopKConfig's layer."""
    return str((OWN_BACKEND.of(config, None) or call(BACKEND)).value)


def output_format(router: Any) -> str:
    """The name of the TopKOutputFormat that a TopK gives on a GPU. Until 0.5.22 it decides that in each call."""
    if (stated := router.topk_config.output_format) is not None:
        return str(stated.name)
    name = backend(router.topk_config)
    if name.endswith("_trtllm") or (name == "flashinfer_mxfp4" and not router.is_fp4_experts):
        return "BYPASSED"
    return "TRITON_KERNEL" if name == "triton_kernel" else "STANDARD"


def finish_logits(logits: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """On ROCm `select_experts` may be left to sum the logits. This does that, and returns its keywords without them."""
    if (partials := kwargs.get("router_logits_partials")) is None:
        return kwargs
    call(REDUCE_PARTIALS, partials, logits)
    return kwargs | {"router_logits_partials": None}


def without_shared_experts(config: Any) -> Any:
    """A copy of a TopKConfig."""
    if SHARED_LAYOUT.exists:
        return replace(config, shared_experts=call(SHARED_LAYOUT))
    return replace(config, num_fused_shared_experts=0)
