"""Runs in the vLLM rig: the plugin's parts against the real classes of the features that a CPU cannot serve."""

import itertools
from types import SimpleNamespace as Fields

import torch
import vllm
from vllm.config import ParallelConfig
from vllm.distributed.eplb import eplb_state
from vllm.forward_context import DPMetadata, ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCapturer
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.models.llama4 import Llama4MoE

from moescope.exchange.rank import Identity
from moescope.hook.engines.vllm import seams
from moescope.hook.engines.vllm.layers import VllmLayer
from moescope.hook.engines.vllm.placement import follow_placement
from moescope.hook.engines.vllm.ranks import VllmRank, label
from moescope.hook.engines.vllm.rules import rule_of
from moescope.hook.engines.vllm.steering import route_sample
from moescope.hook.engines.vllm.taps import hook_layer, make_tap
from moescope.hook.recording.recorder import Recorder
from moescope.hook.recording.staging import Staging
from moescope.routing.model import Model
from moescope.routing.steps import DECODE
from tests.support.models import published

CPU, EXPERTS = torch.device("cpu"), 32
OLD = vllm.__version__ == "0.30.0"


def recorder_of(name, top_k=2):
    return Recorder(Identity(Model(name, (0,), EXPERTS, top_k), "vllm", "vllm", ""), CPU)


def placements(runners, balancer):
    placed, recorder = [], recorder_of("placed")
    recorder.place = placed.append
    follow_placement(runners, balancer, recorder)
    return placed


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
        parallel = Fields(data_parallel_size=3)
        with override_forward_context(context), metadata.sp_local_sizes(shards) as sizes:
            gathered = torch.arange(sum(sizes))
            for shard in range(shards):
                position = VllmRank(replica=replica, shard=shard, shards=shards)
                make_tap(staging, 0, position, parallel, print, False)(gathered, None)
            capturer = Fields(dp_rank=replica, tp_size=shards)
            theirs = RoutedExpertsCapturer._restore_local_topk_ids(capturer, gathered, context)
        assert staged == dict(enumerate(theirs.tolist())), (batches, shards, replica)


def placements_are_vllms():
    for experts, devices, strategy in itertools.product((8, 10), (2, 4), ("linear", "round_robin")):
        placed = placements([runner(experts, devices, strategy)], None)
        for device, slots in enumerate(placed[0].slots.reshape(devices, -1)):
            held = determine_expert_map(devices, device, experts, strategy)[1] >= 0
            assert slots[slots >= 0].tolist() == held.nonzero().flatten().tolist()


def the_balancers_moves_are_followed():
    runners, slots = [runner(4), runner(4)], torch.tensor([[0, 1, 2, 3, 0, 1]] * 2)
    state = object.__new__(eplb_state.EplbModelState)
    state.model, state.physical_to_logical_map = Fields(moe_layers=runners), slots.clone()
    state.logical_to_physical_map, state.logical_replica_count = eplb_state.compute_logical_maps(slots, 4)
    placed = placements(runners, Fields(model_states={"": state}))
    owner = type(state) if hasattr(state, "_commit_eplb_maps") else eplb_state
    owner._commit_eplb_maps(state, new_physical_to_logical_map=3 - slots)
    owner._commit_eplb_maps_for_layer(state, slots[1].flip(0), 1)
    assert placed[0].slots.tolist() == slots.tolist() and placed[1].slots.tolist() == (3 - slots).tolist()
    assert placed[2].slots.tolist() == state.physical_to_logical_map.tolist() != placed[1].slots.tolist()


def monolithic(router):
    """A runner whose kernel chooses by this router's own code, and returns its ids."""

    def apply_monolithic(layer, x, router_logits, **_):
        with torch.compiler.set_stance("force_eager"):
            return type(router)._compute_routing(router, x, router_logits, torch.int32)[1]

    experts = RoutedExperts.__new__(RoutedExperts)
    vars(experts).update(quant_method=Fields(is_monolithic=True, apply_monolithic=apply_monolithic))
    for name in ("e_score_correction_bias", "num_expert_group", "topk_group"):
        vars(experts)[name] = getattr(router, name, None)
    config = Fields(num_logical_experts=EXPERTS, routing_method=router.routing_method_type, max_num_tokens=64)
    vars(config).update(hidden_dim=4, in_dtype=torch.float32, router_logits_dtype=torch.float32)
    return Fields(router=router, routed_experts=experts, moe_config=config, is_monolithic=True)


def corrected():
    return {"scoring_func": "sigmoid", "e_score_correction_bias": torch.randn(EXPERTS) / 4}


def recomputed_counts_are_the_routers_own():
    torch.manual_seed(0)
    one_group = {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
    routers = [
        ("RenormalizeNaive", CPURouter(4, EXPERTS)),  # Qwen3-MoE and gpt-oss
        ("Default", CPURouter(4, EXPERTS, renormalize=False)),
        ("DeepSeekV3", CPURouter(4, EXPERTS, **one_group, **corrected())),
        ("DeepSeekV3", GroupedTopKRouter(4, EXPERTS, num_expert_group=8, topk_group=3, **corrected())),
        ("Llama4", CustomRoutingRouter(1, EXPERTS, Llama4MoE.custom_routing_function)),
    ]
    if not OLD:  # There, the router for CPUs takes no sigmoid without groups.
        routers += [("MiniMax2", CPURouter(4, EXPERTS, **corrected()))]
        routers += [("SigmoidRenorm", CPURouter(4, EXPERTS, scoring_func="sigmoid"))]
    for number, (method, router) in enumerate(routers):
        layer, recorder = monolithic(router), recorder_of(str(number), router.top_k)
        assert layer.moe_config.routing_method.name == method
        staging = Staging(recorder, 512, CPU, rules={0: rule_of(layer)})
        tap = make_tap(staging, 0, VllmRank(), ParallelConfig(), recorder.fail, True)
        hook_layer(VllmLayer(0, layer), 0, tap, None, True)
        chosen = []
        for tokens, padded in (1, 1), (5, 8), (500, 512):
            step = staging.begin(tokens)
            logits = torch.randn(padded, EXPERTS)
            chosen.append(layer.routed_experts.forward_monolithic(x=logits, router_logits=logits)[:tokens])
            staging.end(step, DECODE, tokens, padded)
        recorder.flush()
        (state,) = (state for state in published(recorder.folder) if state.identity.model.name == str(number))
        theirs = torch.cat(chosen).flatten().bincount(minlength=EXPERTS)
        assert state.totals.counts.tolist() == [theirs.tolist()], method


def a_rule_that_is_in_doubt_is_not_guessed():
    by_token = {"scoring_func": "sqrtsoftplus", "hash_indices_table": torch.zeros(9, 4)}
    for router in (
        CustomRoutingRouter(4, EXPERTS, lambda **_: None),
        GroupedTopKRouter(4, EXPERTS, num_expert_group=8, topk_group=3),
        FusedTopKBiasRouter(4, EXPERTS, **by_token),
    ):
        assert rule_of(monolithic(router)) is None, router


def a_dry_run_compiles_nothing():
    router = GroupedTopKRouter(4, EXPERTS, num_expert_group=8, topk_group=3, **corrected())
    logits = torch.randn(100, EXPERTS)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert route_sample([VllmLayer(0, monolithic(router))], 0, logits)[1].shape == (100, 4)
        try:
            router._compute_routing(logits, logits, torch.int32)
        except RuntimeError as error:
            assert "fail_on_recompile" in str(error)
        else:
            raise AssertionError("this router compiles nothing anyway")


def every_seam_is_found_at_run_time():
    parts = seams.COUNTING, seams.RECOMPUTATION, seams.PLACEMENT, seams.RELOADS, seams.UPDATES, seams.STEERING
    assert not seams.lacking(*itertools.chain(*parts))
    assert isinstance(torch.ops.vllm.moe_forward, torch._ops.OpOverloadPacket)


def ranks_on_several_machines_share_a_label():
    for rank in range(2):
        parallel = ParallelConfig(
            data_parallel_size=2,
            data_parallel_size_local=1,
            data_parallel_rank=rank,
            data_parallel_master_ip="localhost",
        )
        assert (label(parallel), VllmRank.of(parallel, 0, None).rank) == ("vllm@localhost", rank)


if not OLD:  # There, no method of the capturer gives the rows to compare with.
    a_replicas_ranks_stage_the_rows_that_vllms_own_capture_would()
placements_are_vllms()
the_balancers_moves_are_followed()
recomputed_counts_are_the_routers_own()
a_rule_that_is_in_doubt_is_not_guessed()
a_dry_run_compiles_nothing()
every_seam_is_found_at_run_time()
ranks_on_several_machines_share_a_label()
