"""Facts about a model of vLLM or SGLang, whose tensors may be sharded, padded or packed by quantisation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from moescope.hook.facts import router_digest
from moescope.routing.model import Parameters


def gate_digest(gate: nn.Module | None) -> str:
    # Some CPU backends keep only a packed copy of the weights, and leave the parameter empty.
    matrices = [weight for weight in gate.parameters() if weight.ndim == 2 and weight.numel()] if gate else []
    return router_digest(matrices) if matrices else ""


def stated_parameters(
    model: nn.Module, config: Any, experts: Iterable[nn.Module], stage: int, stages: int, routed: int, shared: int = 0
) -> Parameters:
    """Counts one stage of a pipeline by each module's stated sizes. `config` is the engine's ModelConfig.

    The modules `experts` hold `routed` parameters of routed experts and `shared` of fused shared ones.
    """
    first, last = stage == 0, stage == stages - 1
    tied = getattr(config.hf_text_config, "tie_word_embeddings", False)
    dense, lookup = shared, 0
    counted = {id(weight) for module in experts for weight in module.parameters()}
    module: Any
    for module in model.modules():
        weights = [weight for weight in module.parameters(recurse=False) if id(weight) not in counted]
        if hasattr(module, "org_vocab_size") and hasattr(module, "embedding_dim"):
            # Stages may hold copies that they never use. A tied table counts once, as the head.
            size = module.org_vocab_size * module.embedding_dim
            if "LMHead" in type(module).__name__:
                dense += size * (last and not tied)
            elif tied:
                dense += size * first
            else:
                lookup += size * first
        elif weights and hasattr(module, "input_size") and hasattr(module, "output_size"):
            dense += (module.input_size + (getattr(module, "bias", None) is not None)) * module.output_size
        else:
            dense += sum(weight.numel() for weight in weights)
        counted.update(map(id, weights))
    return Parameters(routed + dense + lookup, routed, lookup)
