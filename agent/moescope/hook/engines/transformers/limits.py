"""What each router of a transformers model may choose."""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

from moescope.hook.engines.transformers.layers import RoutedStack, cpu_twin, made_up
from moescope.hook.engines.transformers.weights import router_matrices
from moescope.routing.audit import RouteLimits, invalid_routes
from moescope.routing.steps import Array

_TRIED_TOKENS = 64
_LOW_CORRECTION = -2.0  # It puts every corrected score below 0, and keeps their order.
_ALIKE_SHARE = 0.9  # of tokens; rounding may decide a tie otherwise for the rest


def route_limits(stack: RoutedStack) -> list[RouteLimits | None]:
    """By row. None for a router that looks its choice up by the token's id, which no rule binds."""
    experts, known = stack.model.experts, {}
    for router in (layer.router for layer in stack.layers):
        if type(router) not in known:
            known[type(router)] = RouteLimits(null_experts=True) if router is None else _limits(router, experts)
    return [known[type(layer.router)] for layer in stack.layers]


def _limits(router: nn.Module, experts: int) -> RouteLimits | None:
    if any(table.ndim == 2 and not table.is_floating_point() for table in router.buffers()):
        return None
    plain = RouteLimits(null_experts=any(len(matrix) > experts for matrix in router_matrices(router)[-1:]))
    groups, chosen = getattr(router, "num_group", None), getattr(router, "topk_group", None)
    if not isinstance(groups, int) or not isinstance(chosen, int) or not 0 < chosen < groups:
        return plain
    grouped = RouteLimits(groups, chosen, plain.null_experts)
    return grouped if _keeps_to(grouped, router, experts) else plain


def _keeps_to(limits: RouteLimits, router: nn.Module, experts: int) -> bool:
    """Some routers ignore their groups. Some score the other groups 0, which wins where the correction is low."""
    try:
        usual, lowered = (_choice(router, correction) for correction in (0.0, _LOW_CORRECTION))
    except Exception:
        return False
    return not invalid_routes(usual, experts, limits).any() and (usual == lowered).all(axis=1).mean() > _ALIKE_SHARE


def _choice(router: nn.Module, correction: float) -> Array:
    """The ids [T, k], ascending, that a copy of the router chooses for made-up states, if it has this correction."""
    with torch.no_grad(), torch.device("cpu"):
        twin, hidden = cpu_twin(router), router_matrices(router)[0].shape[1]
        for name, values in twin.state_dict().items():
            if "correction" in name:
                values.fill_(correction)
        # Small states keep a softmax from rounding the scores of whole groups to 0.
        outputs = type(router).forward(twin, made_up((1, _TRIED_TOKENS, hidden)) / hidden**0.5)
        return np.sort(next(ids for ids in outputs if not ids.is_floating_point()).flatten(0, -2).numpy())
