"""Cases in which the hook counts the ids that the routers give."""

import importlib.util
import unittest
from types import SimpleNamespace

import numpy as np
import torch
from sglang.srt.batch_overlap.operations import execute_overlapped_operations
from sglang.srt.layers.dp_attention import DpPaddingMode, set_dp_buffer_len
from sglang.srt.layers.moe import topk
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_exec

from moescope.hook.engines.sglang import seams
from moescope.hook.engines.sglang.layers import find_layers
from tests.support.sglang_ranks import (
    CORRECTION,
    EXPERTS,
    REAL,
    TOP_K,
    Rank,
    expect,
    fill,
    new_batch,
    new_router,
    padded,
    ranked,
)


def a_replayed_graph_counts_neither_its_capture_nor_its_padding():
    with ranked():
        rank = Rank()
        graph = rank.graph(padded(REAL[:0], 16))
        for start, stop in ((0, 11), (11, 27), (27, 28)):
            rank.step(stop - start, lambda rows=REAL[start:stop]: graph(padded(rows, 16)), 16)
        totals = expect([rank.state()], REAL[:28])
    entropy = torch.distributions.Categorical(logits=REAL[:11]).entropy().mean()  # The first step is always sampled.
    np.testing.assert_allclose(totals.entropy[0] / totals.entropy_weight[0], entropy, rtol=1e-4)


def compiled_layers_have_no_graph_break():
    with ranked():
        rank = Rank()

        def layers(logits):
            configs = (router.topk_config for router in rank.routers)
            return [topk.select_experts(x, x, c).topk_ids for x, c in zip((logits, -logits), configs, strict=True)]

        rank.layers(REAL[:4])
        compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
        for start, stop in ((0, 11), (11, 40)):
            rank.step(stop - start, lambda rows=REAL[start:stop]: compiled(padded(rows, 32)), 32)
        expect([rank.state()], REAL[:40])


def all_to_all_shards_add_up_without_their_fused_shared_expert():
    states = []
    for number in range(4):  # Two attention groups of two ranks; the second group's last shard is all padding.
        with ranked(number, 4, 2, all_to_all=True):
            rank, batch = Rank(4, shared=1), (REAL[:13], REAL[13:18])[number // 2]
            shard = padded(batch, 16).chunk(2)[number % 2]
            graph = rank.graph(shard * 0, torch.tensor(8))
            real = torch.tensor(len(batch) - 8 * (number % 2)).clamp(0, 8)
            rank.step(len(batch), lambda graph=graph, shard=shard, real=real: graph(shard, real), 16)
            states.append(rank.state())
    totals = expect(states, REAL[:18])
    np.testing.assert_array_equal(totals.device_routes, totals.counts.reshape(2, 4, 2).sum(axis=2))
    home = torch.tensor([0] * 8 + [1] * 5 + [2] * 5)[:, None]
    assert totals.remote[0] == (REAL[:18].topk(TOP_K).indices // 2 != home).sum()


def a_grouped_router_with_a_fused_shared_expert_is_held_to_its_groups():
    options = {"use_grouped_topk": True, "correction_bias": CORRECTION, "num_expert_group": 4, "topk_group": 1}
    with ranked(), torch.compiler.set_stance("force_eager"):
        rank = Rank(shared=1, routed_scaling_factor=1.0, **options)
        for chosen_groups, broken in ((1, False), (4, True)):
            rank.routers[1].topk_config.topk_group = chosen_groups
            for _ in range(32):
                rank.step(len(REAL), lambda: rank.layers(REAL))
            totals = rank.state().totals
            assert totals.audited.all() and (totals.invalid > 0).tolist() == [False, broken]


def only_a_prompts_positions_are_audited_and_vectors_are_told_apart():
    with ranked():
        rank, tree = Rank(), torch.tensor([7, 8, 8, 9, 3, 4, 4, 5])
        prompts = {"extend_seq_lens_cpu": [4, 4], "positions": tree, "input_ids": torch.ones(8, dtype=torch.long)}
        rank.step(8, lambda: rank.layers(REAL[:8]), batch=new_batch(8, ForwardMode.TARGET_VERIFY, **prompts))
        assert not rank.state().totals.positions_audited.any()
        batch = new_batch(8, ForwardMode.EXTEND, input_embeds=torch.eye(8), **prompts)
        rank.step(8, lambda: rank.layers(REAL[:8]), batch=batch)
        totals = rank.state().totals
    assert (totals.positions_audited[0], totals.positions_invalid[0], totals.distinct[0]) == (6, 2, 1 + 8)


def gathered_batches_count_once_and_an_idle_group_counts_nothing():
    batches, states = (REAL[:5], REAL[:0], REAL[5:12]), []
    for number in range(6):
        with ranked(number, 6, 3, experts=1):
            rank, own = Rank(), len(batches[number // 2])
            set_dp_buffer_len(24, 8, True, [8] * 3)
            rows = torch.cat([padded(batch, 8) for batch in batches])
            graph = rank.graph(rows * 0)
            rank.step(own, lambda graph=graph, rows=rows: graph(rows), 8)
            set_dp_buffer_len(14, 0, False, [6, 0, 8])
            rows = torch.cat([padded(batch, size) for batch, size in zip(batches, (6, 0, 8), strict=True)])
            rank.step(own, lambda rank=rank, rows=rows: rank.layers(rows))
            states.append(rank.state())
    expect(states, REAL[:12].repeat(2, 1))


def two_microbatches_make_one_step():
    for tensor in (1, 2):
        states = []
        for number in range(tensor):
            with ranked(number, tensor, all_to_all=True):
                rank, size = Rank(tensor), 8 // tensor

                def layers(state, forward_batch, rank=rank, number=number, size=size):
                    start, stop = forward_batch.tbo_parent_token_range
                    real = torch.tensor(stop - start - number * size).clamp(0, size)
                    rank.layers(padded(REAL[start:stop], 8).split(size)[number], real)

                halves = [
                    {"forward_batch": new_batch(8, tbo_parent_token_range=span, dp_padding_mode=DpPaddingMode.MAX_LEN)}
                    for span in ((0, 5), (5, 12))
                ]
                with forward_context(ForwardContext(None)):
                    rank.step(12, lambda halves=halves: execute_overlapped_operations(halves, [[layers]] * 2, [0, 0]))
                states.append(rank.state())
        expect(states, REAL[:12])


def verification_keeps_the_padded_size_that_it_was_given_before_its_pass():
    states = []
    for number in range(8):
        with ranked(number, 8, all_to_all=True):
            rank, shard = Rank(8), padded(REAL[:132], 160).chunk(8)[number]
            graph, batch = rank.graph(shard * 0), new_batch(132, ForwardMode.TARGET_VERIFY)
            fill(new_batch(33), 40)  # a draft model's, as is the last
            fill(batch, 160)
            fill(new_batch(132, ForwardMode.TARGET_VERIFY), 192)
            rank.step(132, lambda graph=graph, shard=shard: graph(shard), batch=batch)
            states.append(rank.state())
    expect(states, REAL[:132])


def a_router_that_has_no_number_belongs_to_the_experts_beside_it():
    blocks = torch.nn.ModuleList()
    for number in range(2):
        experts = object.__new__(seams.EXPERTS.target.value)
        torch.nn.Module.__init__(experts)
        experts.layer_id = number
        with ranked():
            blocks.append(torch.nn.ModuleDict({"experts": experts, "topk": new_router(None)}))
    assert [layer.router for layer in find_layers(blocks)] == [block.topk for block in blocks]


def paged_experts_count_beyond_their_resident_slots():
    with ranked():
        paged = SimpleNamespace(num_experts=EXPERTS, num_resident=3)
        rank = Rank(moe={"quant_method": paged, "_num_global_routed": 3, "_num_local_routed": 3})
        rank.step(40, lambda: rank.layers(REAL[:40]))
        expect([rank.state()], REAL[:40])


def the_misses_of_paged_experts_are_the_routes_to_those_that_sglang_loads():
    if not importlib.util.find_spec("sglang.srt.layers.moe.paged_experts"):
        return  # They came with 0.5.23.
    from sglang.srt.layers.moe.paged_experts.residency import DeviceResidency, LRUPolicy, plan_waves

    for on_device in (None, DeviceResidency(EXPERTS, 3, "cpu")):
        policy, store = LRUPolicy(3), SimpleNamespace(host={"up": torch.zeros(EXPERTS, 4), "down": torch.zeros(1, 1)})
        executor = SimpleNamespace(policy=None if on_device else policy, device_residency=on_device)
        paged = SimpleNamespace(num_experts=EXPERTS, num_resident=3, executor=executor, store=store)
        misses = loads = 0
        with ranked():
            rank = Rank(moe={"quant_method": paged})
            rank.hook.steering.start(0)
            for rows in REAL[:60].split([1] * 20 + [2] * 10 + [20]):
                rank.step(len(rows), lambda rank=rank, rows=rows: rank.layers(rows))
                ids = rows.topk(TOP_K).indices
                loaded = [expert for wave in plan_waves(policy, ids.unique().tolist()) for expert, _ in wave.loads]
                misses, loads = misses + sum(int((ids == expert).sum()) for expert in loaded), loads + len(loaded)
                if on_device:
                    on_device.store_from(policy)
            state = rank.state()
        totals, status = state.totals, state.reports.cache
        assert (totals.cache_lookups[0], totals.cache_misses[0], totals.cache_bytes[0]) == (120, misses, loads * 20)
        assert 0 < loads < misses < 120 and (status.size, status.maximum, status.slot_bytes) == (3, EXPERTS, 40)
        assert status.flag in state.reports.steering.refusals["cache_size"]


def a_batch_larger_than_the_buffers_is_counted_whole():
    with ranked():
        rank = Rank()
        graph = rank.graph(REAL[:8])
        rank.step(8992, lambda: rank.layers(REAL[:8992]))
        rank.step(8, lambda: graph(REAL[8992:]), 8)
        expect([rank.state()], REAL)


def a_draft_router_is_ignored_and_a_precomputed_choice_counts():
    with ranked():
        rank = Rank()
        draft = new_router(3, draft=True)

        def model():
            rank.routers[0].forward_native(REAL[:9], REAL[:9])
            topk.build_precomputed_topk_output(*(-REAL[:9]).topk(TOP_K), rank.routers[1].topk_config, 4)
            draft.forward_native(REAL[9:18], REAL[9:18])
            topk.select_experts(REAL[9:18], REAL[9:18], draft.topk_config, layer_id=None)

        rank.step(9, model)
        assert expect([rank.state()], REAL[:9]).sampled.tolist() == [9, 0]


def without_the_placement_slots_are_never_counted_as_experts():
    with ranked(), get_exec().moe.override(ep_dispatch_algorithm="static"):
        assert Rank().hook.recorder.reports.error is None
        with unittest.TestCase().assertRaisesRegex(LookupError, "needs the placement here, but it has moved"):
            Rank(absent={"placement": "it has moved"})


def an_error_stops_the_recording_and_not_the_engine():
    with ranked():
        rank = Rank()
        rank.hook._staging.ids = None
        weights = rank.step(9, lambda: rank.layers(REAL[:9]))[0]
        assert torch.allclose(weights.sort().values, REAL[:9].topk(TOP_K).values.softmax(-1).sort().values)
        assert rank.state().reports.error
