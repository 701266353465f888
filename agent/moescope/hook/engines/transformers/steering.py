"""Steering for transformers, with no list of families.

Every router makes its logits with a matrix product. That product's result is replaced, and the router's own code then
scores, groups and chooses as it always does.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moescope.exchange.tuning import ScheduleReader
from moescope.hook.engines.transformers.checking import CHECKING
from moescope.hook.engines.transformers.hook import TransformersHook
from moescope.hook.engines.transformers.layers import Layer, RoutedStack
from moescope.hook.engines.transformers.weights import router_matrices
from moescope.hook.forks import lock_across_forks
from moescope.hook.override import LeftBehind, Method, override
from moescope.hook.steering.router import Steering
from moescope.hook.steering.tuner import Setter, Tuner
from moescope.routing.actions import ROUTER_ACTIONS
from moescope.routing.tuning import Tuning

_PRODUCTS = (nn.functional.linear, torch.mm, torch.matmul, Tensor.matmul)
_NO_SCHEDULER = "transformers has no scheduler that could switch its tensor-parallel ranks on the same step"
_NO_BIAS = "this model's routers do not hand out their choice, so a bias cannot be kept out of the experts' weights"


class _SubstituteLogits(TorchFunctionMode):
    """Passes the result of the product with an [E, hidden] matrix through `substitute`."""

    def __init__(self, matrix: torch.Size, substitute: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._matrix, self._substitute = matrix, substitute

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _PRODUCTS and result.shape[-1] == self._matrix[0] and args[0].shape[-1] == self._matrix[1]:
            return self._substitute(result)
        return result


class TransformersSteering(Steering):
    """Make it before the TransformersHook, so that the hook sees the logits as this hands them on."""

    def __init__(self, stack: RoutedStack) -> None:
        super().__init__(stack.model, next(_devices(stack.module), torch.device("cpu")), self.select, graphs=False)
        self._stack = stack
        self._originals: dict[int, Method] = {}
        self._undo = ExitStack()
        self._refusals = (
            {"bias": _NO_BIAS} if any(own.probe and own.probe.withholds_ids for own in stack.layers) else {}
        )
        for row, layer in enumerate(stack.layers):
            if layer.router is not None and (matrices := router_matrices(layer.router)):
                override(layer.router, "forward", partial(self._around, row, matrices[-1].shape), self._undo)

    def follow_schedule(self, hook: TransformersHook, setters: Mapping[str, Setter]) -> None:
        """From now on, updates from the agent's schedule are applied before each step."""
        identity = hook.recorder.identity
        refusals = dict.fromkeys(ROUTER_ACTIONS, _NO_SCHEDULER) if identity.ranks > 1 else self._refusals
        tuner = Tuner(hook.recorder, self, select=self.select, setters=setters, refusals=refusals)
        reader = ScheduleReader(hook.recorder.folder, tuner.address)
        lock = lock_across_forks()

        def before_step() -> None:
            with lock:
                if (update := reader.poll()) is not None:
                    tuner.apply(update)

        hook.before_step.insert(0, before_step)
        self._undo.callback(reader.close)

    def remove(self) -> None:
        super().prepare(Tuning())()  # A wrapper that another library has wrapped since stays in place.
        self._undo.close()

    def prepare(self, tuning: Tuning) -> Callable[[], None]:
        tau, bias, cooldown = tuning.dense(self.model)
        if bias.any() and "bias" in self._refusals:
            raise ValueError(self._refusals["bias"])
        for row in ((tau != 1) | cooldown).nonzero()[0].tolist():
            self.select(row, torch.zeros(1, self.model.experts))  # This raises if the router cannot be steered.
        return super().prepare(tuning)

    @torch.no_grad()
    def select(self, row: int, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Calls the router on one made-up token, and gives it `logits` in place of that token's."""
        layer, replaced = self._stack.layers[row], []

        def substitute(own: Tensor) -> Tensor:
            replaced.append(True)
            wide = nn.functional.pad(logits.to(own), (0, own.shape[-1] - logits.shape[-1]))
            return wide.view(*own.shape[:-2], *wide.shape)

        cause = "it does not make them with one plain matrix product"
        if layer.router is not None and row in self._originals:
            first, last = (router_matrices(layer.router)[at] for at in (0, -1))
            device = next(_devices(layer.router), logits.device)
            extras = self._extras(layer.router, len(logits), device)
            for shape in ((1,), (1, 1)):  # Some routers want a batch dimension.
                hidden = torch.ones(*shape, first.shape[1], device=device, dtype=first.dtype)
                try:
                    with _SubstituteLogits(last.shape, substitute):
                        outputs = self._originals[row](layer.router, hidden, **extras)
                    weights, ids = (part.reshape(len(logits), -1) for part in choice(layer, outputs))
                except Exception as error:
                    cause = f"{type(error).__name__}: {error}"
                else:
                    if replaced:
                        return weights.to(logits.device), ids.to(logits.device)
        raise ValueError(f"the logits of layer {layer.number}'s router are out of reach: {cause}")

    def _extras(self, router: nn.Module, tokens: int, device: torch.device) -> dict[str, Any]:
        """The router's other arguments: a correction bias that its block holds, or the token ids of a hash router."""
        if not (names := list(inspect.signature(type(router).forward).parameters)[2:]):
            return {}
        block = next(module for module in self._stack.module.modules() if router in module._modules.values())
        extras = {name: getattr(block, name) for name in names if hasattr(block, name)}
        return extras | {
            name: torch.zeros(tokens, dtype=torch.long, device=device) for name in {"input_ids"} & {*names}
        }

    def _around(self, row: int, matrix: torch.Size, original: Method) -> Method:
        running, steered = self.running, LeftBehind(self._steered, row, matrix)
        self._originals[row] = original

        def forward(router: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if running[row]:
                return steered(original, router, *args, **kwargs)
            return original(router, *args, **kwargs)

        return forward

    def _steered(
        self, row: int, matrix: torch.Size, original: Method, router: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        layer = self._stack.layers[row]
        if router is not layer.router or CHECKING.active:  # A copy of the model is not steered.
            return original(router, *args, **kwargs)
        shaped: list[Tensor] = []

        def substitute(logits: Tensor) -> Tensor:
            shaped.extend(self.shape(row, logits))
            return shaped[-1]

        with _SubstituteLogits(matrix, substitute):
            outputs = original(router, *args, **kwargs)
        if "bias" not in self.running[row] or not shaped:
            return outputs
        outputs = list(outputs)
        tempered, biased = (logits.reshape(-1, matrix[0]) for logits in shaped[-2:])
        at, ids_at = _choice_positions(outputs)
        weights, ids = (outputs[each].reshape(len(biased), -1) for each in (at, ids_at))
        outputs[at] = self.reweigh(row, weights, ids, tempered, biased).view_as(outputs[at])
        if layer.probe is not None:  # The recorded entropy must leave out the bias, which only selects.
            own = outputs[layer.probe.position]
            shown = tempered.softmax(-1) if layer.probe.probabilities else tempered
            outputs[layer.probe.position] = shown[:, : own.shape[-1]].to(own.dtype).reshape(own.shape)
        return tuple(outputs)


def choice(layer: Layer, outputs: Any) -> tuple[Tensor, Tensor]:
    """The weights [..., k] and the ids [..., k] that the outputs of the layer's router stand for."""
    if layer.probe is None or not layer.probe.withholds_ids:
        at, ids_at = _choice_positions(outputs)
        return outputs[at], outputs[ids_at]
    logits, ids = outputs[layer.probe.position], layer.probe.chosen_ids(outputs)
    alike = (output for output in outputs if isinstance(output, Tensor) and output.shape == logits.shape)
    return next(output for output in alike if output is not logits).gather(-1, ids), ids


def _choice_positions(outputs: Any) -> tuple[int, int]:
    """Where the weights and the ids are among a router's outputs. Logits of the same shape come first."""
    tensors = [(at, output) for at, output in enumerate(outputs) if isinstance(output, Tensor)]
    ids_at, ids = next((at, output) for at, output in tensors if not output.is_floating_point())
    alike = [at for at, output in tensors if at != ids_at and output.shape == ids.shape]
    return min(alike, key=lambda at: abs(at - ids_at + 0.5)), ids_at


def _devices(module: nn.Module) -> Iterator[torch.device]:
    return (weight.device for weight in module.parameters() if not weight.is_meta)
