"""The adapter for DeepSpeed-MoE, the one engine that really drops routes. It imports nothing of DeepSpeed's."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from functools import partial
from statistics import mode
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from moescope.exchange.folder import Folder
from moescope.exchange.tuning import ScheduleReader
from moescope.hook.engines.deepspeed.gates import GateStack, gate_shape
from moescope.hook.facts import identify
from moescope.hook.override import Method, intercept, override
from moescope.hook.recording.counting import Counts
from moescope.hook.recording.recorder import Recorder, Step
from moescope.hook.recording.signatures import signatures
from moescope.hook.steering.tuner import Tuner
from moescope.hook.transforms import in_transform
from moescope.routing.actions import ROUTER_ACTIONS
from moescope.routing.placement import Placement
from moescope.routing.steps import DECODE, PREFILL

OTHER_SHAPE = "They have another number of experts than most layers. To watch one, attach to its module instead."
NO_STEERING = "DeepSpeed's gates are not steered; only their capacity factor can change"
NO_SCHEDULER = (
    "ranks that exchange tokens hang if their capacities differ, and DeepSpeed gives them no common order of steps; "
    "set eval_capacity_factor in the model"
)
NO_DROPS = "these gates have drop_tokens=False, so they have no capacity"


class _GateResult(NamedTuple):
    """What one gate did in a step."""

    chosen: Tensor  # [E] routes, before any drop
    kept: Tensor  # [] routes dispatched
    logits: Tensor | None  # [R, E]
    ids: Tensor | None = None  # [T, k], which only the sparse form has


class _OpenStep(NamedTuple):
    step: Step
    layers: dict[int, _GateResult]  # by row


class DeepSpeedHook:
    def __init__(self, stack: GateStack, folder: Folder, undo: ExitStack) -> None:
        """Closing `undo` restores the model, and then publishes what is left."""
        self.stack = stack
        gates, model = stack.gates, stack.model
        rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        group, device = gates[0].ep_group, gates[0].wg.weight.device
        spread = stack.devices > 1
        home = distributed.get_rank(group) if spread and group is not None and stack.copies == 1 else None
        identity = identify(
            model, "deepspeed", [device], rank=rank, ranks=ranks, home=home, replica=rank // stack.copies
        )
        # The model around the gates may reorder its tokens, so their ids cannot be matched for the token table.
        drops = any(gate.drop_tokens for gate in gates)
        self.recorder = Recorder(identity, device, folder, drops=drops, first_stage=False)
        if spread:
            self.recorder.place(Placement.in_order(len(gates), model.experts, stack.devices))
        self._thread = threading.local()
        self._tokens = 0
        self._factors = [(gate.capacity_factor, gate.eval_capacity_factor) for gate in gates]
        self._set_capacity(None)
        refusals = dict.fromkeys((*ROUTER_ACTIONS, "dry_run"), NO_STEERING)
        if spread or stack.copies > 1:
            refusals["capacity_factor"] = NO_SCHEDULER
        elif not any(gate.drop_tokens for gate in gates):
            refusals["capacity_factor"] = NO_DROPS
        self._tuner = Tuner(self.recorder, setters={"capacity_factor": self._set_capacity}, refusals=refusals)
        self._reader = ScheduleReader(folder, self._tuner.address)
        # Step records have one shape, and a pyramid of experts has several.
        rows = [row for row, gate in enumerate(gates) if gate_shape(gate) == (model.experts, model.top_k)]
        self.recorder.unseen([number for row, number in enumerate(model.layers) if row not in rows], OTHER_SHAPE)
        undo.callback(self._close)
        for row in rows:
            override(gates[row], "forward", partial(self._around_gate, row), undo)
        intercept(stack.module, "forward", self._step, undo)

    def _close(self) -> None:
        self._reader.close()
        if self._tuner.tuning.capacity_factor is not None:
            self._set_capacity(None)
        self.recorder.close()

    def _set_capacity(self, factor: float | None) -> None:
        gates = self.stack.gates
        for gate, own in zip(gates, self._factors, strict=True):
            gate.capacity_factor, gate.eval_capacity_factor = own if factor is None else (factor, factor)
        factors = (gate.capacity_factor if gate.training else gate.eval_capacity_factor for gate in gates)
        self.recorder.reports.capacity_factor = float(mode(factors))

    def _step(self, original: Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is not self.stack.module or in_transform():  # The first is a copy of the model.
            return original(module, *args, **kwargs)
        first_input = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        current = self._thread.current = self._begin(first_input)
        returned = False
        try:
            output, returned = original(module, *args, **kwargs), True
        finally:
            self._thread.current = None
            self._leave(returned)
        if current is not None:
            self._end(current, first_input)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, first_input: Tensor | None) -> _OpenStep | None:
        with self.recorder.guard:
            if update := self._reader.poll():
                self._tuner.apply(update)
            tokens = self._tokens if first_input is None else _token_shape(first_input).numel()
            self.recorder.enter(tokens)
            of_prompts = tokens * (_phase(first_input) == PREFILL)
            step = self.recorder.begin(tokens, of_prompts) if self.stack.copy == 0 else None
            return None if step is None else _OpenStep(step, {})
        return None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, returned: bool) -> None:
        self.recorder.leave(timed=returned)

    def _around_gate(self, row: int, original: Method) -> Method:
        def forward(gate: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
            output = original(gate, input, *args, **kwargs)
            # A layer that runs again for the backward pass is outside any step.
            if (current := getattr(self._thread, "current", None)) is not None:
                self._keep(current, row, gate, input, output)
            return output

        return forward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _keep(self, current: _OpenStep, row: int, gate: Any, hidden: Tensor, output: Any) -> None:
        with self.recorder.guard:
            self._tokens = len(hidden)
            # The sparse form has ids [k, T] with the dropped ones erased; the dense form has a mask [T, E, capacity].
            chosen, kept = output[-1], (output[3] >= 0 if len(output) == 7 else output[2]).sum()
            logits = None
            if (earlier := current.layers.get(row)) is not None:
                chosen, kept, logits = chosen + earlier.chosen, kept + earlier.kept, earlier.logits
            elif (sample := current.step.sample) is not None:
                # The gate keeps its logits to itself, so those of the few sampled rows are worked out again.
                logits = nn.functional.linear(hidden[sample.rows].detach().float(), gate.wg.weight.detach().float())
            current.layers[row] = _GateResult(chosen, kept, logits, output[3].T if len(output) == 7 else None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, current: _OpenStep, first_input: Tensor | None) -> None:
        with self.recorder.guard:
            if (first := next(iter(current.layers.values()), None)) is None:
                return
            self.recorder.move(first.chosen.device)
            unseen = _GateResult(torch.zeros_like(first.chosen), torch.zeros_like(first.kept), None)
            results = [current.layers.get(row, unseen) for row in range(len(self.stack.gates))]
            chosen = torch.stack([result.chosen for result in results])
            dropped = chosen.sum(1) - torch.stack([result.kept for result in results])
            counts = Counts(chosen, dropped, [result.ids for result in results])
            shape = None if first.logits is None else first.logits.shape
            logits = [own if own is not None and own.shape == shape else None for _, _, own, _ in results]
            inputs = None
            if first_input is not None:
                inputs = signatures(first_input) if first_input.is_floating_point() else first_input.flatten()
            self.recorder.end(current.step, _phase(first_input), counts, logits, inputs=inputs)


def _phase(first_input: Tensor | None) -> int:
    return DECODE if first_input is not None and _token_shape(first_input)[1:] == (1,) else PREFILL


def _token_shape(first_input: Tensor) -> torch.Size:
    """Of a model's first input, which is token ids or their vectors."""
    return first_input.shape[:-1] if first_input.is_floating_point() else first_input.shape
