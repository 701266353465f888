"""Runs in the vLLM rig: the plugin's parts against the real classes of the features that a CPU cannot serve."""

import inspect
import itertools
from types import SimpleNamespace as Fields

import torch
from vllm.config import KernelConfig, ParallelConfig
from vllm.distributed.eplb.eplb_state import EplbModelState, compute_logical_maps
from vllm.forward_context import DPMetadata, ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelMonolithicImpl
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCapturer
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import ExecuteModelState, GPUModelRunner

from moescope.hook.engines.vllm.layers import VllmLayer
from moescope.hook.engines.vllm.ranks import VllmRank, follow_placement, label
from moescope.hook.engines.vllm.taps import hook_layer, make_tap


def runner(experts=8, devices=2, strategy="linear"):
    config = Fields(num_experts=experts, num_logical_experts=experts, moe_parallel_config=Fields(ep_size=devices))
    return Fields(moe_config=config, expert_placement_strategy=strategy, mark=object())


def a_replicas_ranks_stage_the_rows_that_vllms_own_capture_would():
    for batches, shards, replica in itertools.product(
        [(5, 3, 8), (1, 1, 1), (4, 4, 4), (1, 9, 2)], (1, 2, 4), range(3)
    ):
        metadata = DPMetadata(torch.tensor(batches))
        context = ForwardContext({}, {}, {}, dp_metadata=metadata)
        staged = {}
        staging = Fields(write=lambda row, ids, logits, start, sampled, to=staged: to.update(enumerate(ids, start)))
        config = Fields(parallel_config=Fields(data_parallel_size=3))
        with override_forward_context(context), metadata.sp_local_sizes(shards) as sizes:
            gathered = torch.arange(sum(sizes))
            for shard in range(shards):
                make_tap(staging, 0, VllmRank(replica=replica, shard=shard, shards=shards), config, print)(
                    gathered, None
                )
            capturer = Fields(dp_rank=replica, tp_size=shards)
            theirs = RoutedExpertsCapturer._restore_local_topk_ids(capturer, gathered, context)
        assert staged == dict(enumerate(theirs.tolist())), (batches, shards, replica)


def placements_are_vllms():
    for experts, devices, strategy in itertools.product((8, 10), (2, 4), ("linear", "round_robin")):
        placed = []
        follow_placement([runner(experts, devices, strategy)], None, placed.append)
        for device, slots in enumerate(placed[0].slots.reshape(devices, -1)):
            held = determine_expert_map(devices, device, experts, strategy)[1] >= 0
            assert slots[slots >= 0].tolist() == held.nonzero().flatten().tolist()


def the_balancers_moves_are_followed():
    runners, slots, placed = [runner(4), runner(4)], torch.tensor([[0, 1, 2, 3, 0, 1]] * 2), []
    state = EplbModelState.__new__(EplbModelState)
    state.model, state.physical_to_logical_map = Fields(moe_layers=runners), slots.clone()
    state.logical_to_physical_map, state.logical_replica_count = compute_logical_maps(slots, 4)
    follow_placement(runners, Fields(model_states={"": state}), placed.append)
    state._commit_eplb_maps(new_physical_to_logical_map=3 - slots)
    state._commit_eplb_maps_for_layer(slots[1].flip(0), 1)
    assert placed[0].slots.tolist() == slots.tolist() and placed[1].slots.tolist() == (3 - slots).tolist()
    assert placed[2].slots.tolist() == state.physical_to_logical_map.tolist() != placed[1].slots.tolist()


def a_monolithic_kernels_ids_arrive_through_the_sink():
    def route(router_logits, routing_replay_out, **_):
        routing_replay_out.copy_(router_logits.topk(2).indices)

    layer, taps, logits = runner(), [], torch.randn(5, 8)
    vars(layer.moe_config).update(use_ep=False, dp_size=1, max_num_tokens=16, experts_per_token=2, device="cpu")
    kernel = Fields(moe_config=layer.moe_config, supports_routing_replay_capture=lambda: True, apply=route)
    vars(kernel).update(quant_config=None, expects_unquantized_inputs=True)
    prepare = Fields(prepare=lambda x, router_logits, **_: (x, None, router_logits))
    implementation = Fields(fused_experts=kernel, prepare_finalize=prepare, _finalize=lambda output: output)

    def apply_monolithic(layer, x, router_logits, input_ids):
        arguments = x, None, None, router_logits, None, 8, None, False
        return FusedMoEKernelMonolithicImpl.apply(implementation, *arguments, routing_sink=layer.routing_sink)

    experts = RoutedExperts.__new__(RoutedExperts)
    method = Fields(is_monolithic=True, apply_monolithic=apply_monolithic, moe_kernel=implementation)
    vars(experts).update(quant_method=method, routing_sink=None)
    vars(layer).update(router=CPURouter(2, 8), routed_experts=experts, is_monolithic=True)
    config = Fields(kernel_config=KernelConfig())
    assert hook_layer(VllmLayer(0, layer), 0, lambda *given: taps.append(given), None, config)
    experts.forward_monolithic(x=torch.zeros(5, 4), router_logits=logits, input_ids=None, x_scale=None)
    ((ids, seen),) = taps
    assert ids.tolist() == logits.topk(2).indices.tolist() and seen is logits


def the_gpu_runner_has_what_the_cpu_runner_has():
    assert list(inspect.signature(GPUModelRunner.execute_model).parameters)[1] == "scheduler_output"
    assert "dummy_run=True" in inspect.getsource(GPUModelRunner._dummy_run) and hasattr(GPUModelRunner, "eplb_state")
    assert {"input_batch", "attn_metadata"} <= set(ExecuteModelState._fields)
    used = {"num_tokens", "num_tokens_after_padding", "has_prefill", "is_prefilling_np", "input_ids"}
    assert used <= set(InputBatch.__slots__)


def ranks_on_several_machines_share_a_label():
    for rank in range(2):
        parallel = ParallelConfig(
            data_parallel_size=2,
            data_parallel_size_local=1,
            data_parallel_rank=rank,
            data_parallel_master_ip="localhost",
        )
        assert (label(parallel), VllmRank.of(parallel, 0, None).rank) == ("vllm@localhost", rank)


a_replicas_ranks_stage_the_rows_that_vllms_own_capture_would()
placements_are_vllms()
the_balancers_moves_are_followed()
a_monolithic_kernels_ids_arrive_through_the_sink()
the_gpu_runner_has_what_the_cpu_runner_has()
ranks_on_several_machines_share_a_label()
