"""A worker extension that runs inside vLLM. It counts the ids that the MoE kernels get, with no code of the hook's."""

import os

import torch
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tests.support import engine_faults
from tests.support.vllm_gloo import add_collectives


class Spy:
    def spied_counts(self):
        return {str(layer): counts.tolist() for layer, counts in self.spied.items()}

    def scale_routers(self, factor):
        for name, weight in self.get_model().named_parameters():
            if name.endswith(".gate.weight"):
                weight.data.mul_(float(factor))

    def scale_expert(self, layer, expert, factor):
        """In whichever rank holds it."""
        for module in self.get_model().modules():
            if hasattr(module, "routed_experts") and module.layer_id == int(layer):
                experts = module.routed_experts
                local = int(expert) if experts.expert_map is None else int(experts.expert_map[int(expert)])
                if local >= 0:
                    experts.w2_weight.data[local].mul_(float(factor))


def _count(experts):
    counts, kernel = torch.zeros(experts.global_num_experts, dtype=torch.int64), type(experts).forward_modular

    def forward_modular(*, topk_ids, **others):
        ids = topk_ids.flatten().long()
        counts.scatter_add_(0, ids, torch.ones_like(ids))
        return kernel(experts, topk_ids=topk_ids, **others)

    experts.forward_modular = forward_modular
    return counts


def _make_monolithic(layer):
    """No monolithic kernel runs on this build. This one routes by the layer's own router, out of the hook's sight."""
    method, router = layer.routed_experts.quant_method, layer.router
    counts, route = torch.zeros(layer.moe_config.num_experts, dtype=torch.int64), type(router)._compute_routing

    class Monolithic(type(method)):
        is_monolithic = True

        def apply_monolithic(self, layer, x, router_logits, input_ids=None):
            weights, ids = route(router, x, router_logits, None)
            counts.scatter_add_(0, ids.flatten().long(), torch.ones_like(ids.flatten().long()))
            return self.apply(layer, x, weights, ids, None, None)

    method.__class__ = Monolithic
    return counts


def _init_and_spy(wrapper, init_device=WorkerWrapperBase.init_device):
    add_collectives()
    init_device(wrapper)
    if "ENGINE_FAULTS" in os.environ:
        engine_faults.in_vllm(wrapper.worker.model_runner)
    worker, load_model = wrapper.worker, wrapper.worker.model_runner.load_model

    def load_and_spy(*args, **kwargs):
        load_model(*args, **kwargs)
        layers = [module for module in worker.get_model().modules() if hasattr(module, "routed_experts")]
        spy = _make_monolithic if os.environ.get("SPY_MONOLITHIC") else lambda layer: _count(layer.routed_experts)
        worker.spied = {layer.layer_id: spy(layer) for layer in layers}

    worker.model_runner.load_model = load_and_spy


# Before 0.33, vLLM calls no method of an extension at the start.
WorkerWrapperBase.init_device = _init_and_spy
