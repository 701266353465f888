"""Finds the routed layers of a transformers model, with no list of families."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from moescope.errors import MoescopeError
from moescope.hook.engines.transformers.weights import LayerWeights, is_correction, router_matrices
from moescope.hook.facts import model_label
from moescope.routing.model import Model, Parameters

_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "softplus": "sqrtsoftplus"}


@dataclass(frozen=True)
class Probe:
    """What one call on made-up input shows of a router."""

    position: int  # of the logits among its outputs
    scoring: str
    probabilities: bool  # that output holds scores, not logits
    corrected: bool
    top_k: int | None
    withholds_ids: bool  # it chooses the top k of the logits that it hands out, and keeps the ids to itself

    def chosen_ids(self, outputs: Any) -> torch.Tensor:
        """The ids [T, k] that such a router withheld. It is the router's own operation, so ties fall the same way."""
        ids: torch.Tensor = outputs[self.position].detach().topk(self.top_k).indices
        return ids


@dataclass(frozen=True)
class Layer:
    number: int
    experts: nn.Module
    router: nn.Module | None
    probe: Probe | None  # None if the logits are out of reach
    takes_ids: bool  # called as experts(hidden_states, ids, weights)
    weights: LayerWeights

    @property
    def visible(self) -> bool:
        """Whether its routes can be counted: from the call of its experts, or else from its router's outputs."""
        return self.takes_ids or bool(self.probe and self.probe.withholds_ids and hasattr(self.experts, "num_experts"))


@dataclass(frozen=True)
class RoutedStack:
    module: nn.Module  # the innermost model around the layers: one call of it is one step
    layers: list[Layer]
    model: Model

    @property
    def logits_scoring(self) -> str:
        """The key of hook.recording.entropy.LOG_SCORES for what the routers hand out."""
        gives_scores = any(layer.probe and layer.probe.probabilities for layer in self.layers)
        return "probabilities" if gives_scores else self.model.scoring


def find_layers(model: nn.Module) -> RoutedStack:
    """Raises MoescopeError for a model that is dense or cannot be watched."""
    kind = type(model).__name__
    stacks: dict[str, list[Layer]] = {}
    probes: dict[tuple[type, tuple[torch.Size, ...]], Probe | None] = {}
    for path, block in model.named_modules():
        experts = block._modules.get("experts") or next(filter(_takes_chosen_ids, block.children()), None)
        if experts is None:
            continue
        router = next((child for name, child in block.named_children() if name in ("router", "gate")), None)
        probe = None
        if router is not None:
            key = (type(router), tuple(weight.shape for weight in router.parameters()))
            if key not in probes:
                routed = getattr(experts, "num_experts", None)
                probes[key] = _probe(router, routed, (3,)) or _probe(router, routed, (1, 3))
            probe = probes[key]
        stack_path = _stack_path(model, path)
        layers = stacks.setdefault(stack_path, [])
        numbers = re.findall(r"(?:^|\.)(\d+)(?=\.|$)", path)
        number = int(numbers[0]) if numbers else len(layers)
        weights = LayerWeights(model.get_submodule(stack_path), block, experts, router)
        layers.append(Layer(number, experts, router, probe, _takes_chosen_ids(experts), weights))
    if not stacks:
        raise MoescopeError(f"{kind} has no Mixture-of-Experts layers that moescope recognises")
    path, layers = max(stacks.items(), key=lambda stack: sum(layer.visible for layer in stack[1]))
    visible = [layer for layer in layers if layer.visible]
    if not visible:
        raise MoescopeError(f"{kind} is not supported: its experts are not called with the ids that its router chose")
    if any(getattr(layer.experts, "_is_expert_parallel", False) for layer in visible):
        raise MoescopeError(f"{kind} is not supported under transformers' expert parallelism, which renumbers experts")
    if len({layer.number for layer in layers}) < len(layers):
        raise MoescopeError(f"{kind} is not supported: it has several sets of experts in one layer")
    stack = model.get_submodule(path)
    layers.sort(key=lambda layer: layer.number)
    return RoutedStack(stack, layers, _describe(model, stack, layers))


def _takes_chosen_ids(module: nn.Module) -> bool:
    # `use_experts_implementation` leaves this attribute; quantised replacements keep at least the signature.
    return hasattr(module, "is_concatenated") or (
        hasattr(module, "num_experts")
        and list(inspect.signature(type(module).forward).parameters)[2:3] == ["top_k_index"]
    )


def _stack_path(model: nn.Module, path: str) -> str:
    while path and not hasattr(model.get_submodule(path), "base_model_prefix"):
        path = path.rpartition(".")[0]
    return path


def _describe(model: nn.Module, stack: nn.Module, layers: list[Layer]) -> Model:
    config: Any = getattr(stack, "config", None)
    visible = [layer for layer in layers if layer.visible]
    probes = [layer.probe for layer in visible if layer.probe]
    top_k = max((probe.top_k or 0 for probe in probes), default=0) or next(
        (k for name in ("num_experts_per_tok", "moe_topk", "top_k_experts") if (k := getattr(config, name, None))), 0
    )
    if not isinstance(top_k, int) or top_k < 1:
        raise MoescopeError(f"{type(model).__name__} is not supported: it does not say how many experts a token uses")
    name = getattr(model, "name_or_path", "") or getattr(config, "model_type", "") or type(model).__name__
    multiplied = {id(module.weight) for module in model.modules() if isinstance(module, nn.Linear)}
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    experts = max(int(layer.experts.num_experts) for layer in visible)  # type: ignore[arg-type]
    return Model(
        name=model_label(name),
        layers=tuple(layer.number for layer in layers),
        experts=experts,
        top_k=top_k,
        digests=tuple(layer.weights.router for layer in layers),
        weights=tuple(layer.weights.digest(experts) for layer in layers),
        scoring=probes[0].scoring if probes else "softmax",
        corrected=any(probe.corrected for probe in probes),
        parameters=Parameters(
            total=sum(weight.numel() for weight in model.parameters()),
            routed=sum(weight.numel() for layer in layers for weight in layer.experts.parameters()),
            lookup=sum(table.numel() for table in tables if id(table) not in multiplied),
        ),
    )


class _CallLog(TorchFunctionMode):
    """Notes the names of the torch functions that are called, and what each top-k was given and chose."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.choices: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(getattr(func, "__name__", ""))
        result = func(*args, **(kwargs or {}))
        if self.names[-1] == "topk" and args:
            self.choices.append((args[0], result.indices))
        return result


def _probe(router: nn.Module, routed: int | None, tokens: tuple[int, ...]) -> Probe | None:
    """Runs a copy of the router on the CPU, since families differ in their outputs' order and in their scoring."""
    try:
        with torch.no_grad(), torch.device("cpu"):
            matrices = router_matrices(router)
            experts, hidden = matrices[-1].shape[0], matrices[0].shape[1]
            extras = list(inspect.signature(type(router).forward).parameters)[2:]
            biases = {name: torch.zeros(experts) for name in extras if "bias" in name}
            token_ids = {"input_ids": torch.zeros(1, 3, dtype=torch.long)} if "input_ids" in extras else {}
            twin, states = cpu_twin(router), made_up((*tokens, hidden))
            with _CallLog() as calls:
                outputs = type(router).forward(twin, states, **biases, **token_ids)
        tensors = [(at, output) for at, output in enumerate(outputs) if isinstance(output, torch.Tensor)]
        widths = (experts, routed)  # A router may score shared experts too, and keep their logits to itself.
        position, logits = next((at, t) for at, t in tensors if t.is_floating_point() and t.shape[-1] in widths)
        top_k = next((t.shape[-1] for _, t in tensors if not t.is_floating_point()), None)
        if withheld := _withheld_choice(tensors, calls):
            position, logits, top_k = withheld
        scoring = next((_SCORINGS[name] for name in calls.names if name in _SCORINGS), "softmax")
        grouped = calls.names.count("topk") > 1
        biased = bool(biases) or any(map(is_correction, router.state_dict()))
        return Probe(position, scoring, bool((logits >= 0).all()), grouped or biased, top_k, withheld is not None)
    except Exception:  # Counting needs no logits.
        return None


def _withheld_choice(outputs: list[tuple[int, torch.Tensor]], calls: _CallLog) -> tuple[int, torch.Tensor, int] | None:
    """The position of the logits, the logits and k, if the router took their top k and did not hand out the ids."""
    if len(calls.choices) != 1:
        return None
    ((logits, ids),) = calls.choices
    handed_out = any(not output.is_floating_point() and output.ndim > 1 for _, output in outputs)
    if handed_out or not torch.equal(logits.topk(ids.shape[-1]).indices, ids):
        return None
    return next(((at, logits, ids.shape[-1]) for at, output in outputs if output is logits), None)


def made_up(shape: tuple[int, ...]) -> torch.Tensor:
    # Its own generator leaves the user's random numbers alone.
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float32)


def cpu_twin(module: nn.Module) -> nn.Module:
    """A copy with made-up weights and no hooks, whatever device the real one is on."""
    twin = copy.copy(module)
    vars(twin).pop("forward", None)

    def like(tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is None:
            return None
        return made_up(tensor.shape) if tensor.is_floating_point() else torch.zeros(tensor.shape, dtype=tensor.dtype)

    vars(twin).update(
        training=False,
        _parameters={name: like(tensor) for name, tensor in module._parameters.items()},
        _buffers={name: like(tensor) for name, tensor in module._buffers.items()},
        _modules={name: child and cpu_twin(child) for name, child in module._modules.items()},
        _forward_hooks={},
        _forward_pre_hooks={},
    )
    return twin
