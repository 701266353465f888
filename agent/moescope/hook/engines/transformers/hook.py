"""The adapter for transformers.

A layer only hands over a reference to the ids that it chose. All layers are counted together when the step ends.
"""

from __future__ import annotations

import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from moescope.exchange.folder import Folder
from moescope.hook.engines.transformers.checking import CHECKING
from moescope.hook.engines.transformers.inputs import Inputs
from moescope.hook.engines.transformers.layers import Probe, RoutedStack
from moescope.hook.engines.transformers.limits import route_limits
from moescope.hook.engines.transformers.padding import Padding, follow_generation
from moescope.hook.facts import identify
from moescope.hook.override import Method, intercept, override
from moescope.hook.recording.excerpts import Positions
from moescope.hook.recording.recorder import Recorder, Step
from moescope.hook.transforms import in_transform
from moescope.routing.steps import DECODE, PREFILL, Array

_is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]
_VIEWED_TOKENS = 512  # A view of a sample keeps all of a layer's logits alive, so in a larger step it is copied.
_REMEDY = "Their experts are not called with the chosen ids; load the model without fused or MXFP4 expert kernels."


@dataclass(slots=True)
class _Routes:
    """What the layers have handed over in a forward pass. None outside one."""

    ids: list[torch.Tensor | None] | None = None
    logits: list[torch.Tensor | None] | None = None
    rows: slice | None = None  # of the logits to keep, if not all
    copies: bool = False  # of those rows are kept, rather than views


class _Thread(threading.local):
    def __init__(self) -> None:
        self.routes = _Routes()  # An object of its own: at a graph break, Dynamo loses writes to a thread-local.

    def __reduce__(self) -> tuple[Any, ...]:
        """A layer's wrapper that cloudpickle has sent elsewhere is never in a pass."""
        return partial(SimpleNamespace, routes=SimpleNamespace(ids=None, logits=None)), ()


class TransformersHook:
    def __init__(self, model: nn.Module, stack: RoutedStack, folder: Folder, undo: ExitStack) -> None:
        """Closing `undo` restores the model, and then publishes what is left."""
        self.stack = stack
        self.before_step: list[Callable[[], None]] = []  # run on the engine's thread, outside graphs
        self.cache_counters: Callable[[], Array] | None = None  # the step's [4, L]; see hook.recording.ring.SlotInfo
        devices = {weight.device for weight in stack.module.parameters()}
        # Under tensor parallelism every rank routes every token, and the first one owns them.
        mesh = getattr(model, "_device_mesh", None) if getattr(model, "_tp_size", None) else None
        rank, ranks = (mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)) if mesh is not None else (0, 1)
        identity = identify(stack.model, "transformers", devices, rank=rank, ranks=ranks)
        device, limits = _counting_device(devices), route_limits(stack)
        self.recorder = Recorder(identity, device, folder, scoring=stack.logits_scoring, limits=limits)
        self.recorder.unseen([layer.number for layer in stack.layers if not layer.visible], _REMEDY)
        self._owner = rank == 0
        self._thread = _Thread()
        self._padding = Padding()
        self._positional = list(inspect.signature(type(stack.module).forward).parameters)[1:]
        self._key = next(_KEYS)
        self._effect = torch.zeros((), device="cpu")
        _HOOKS[self._key] = self
        undo.callback(self.recorder.close)
        intercept(stack.module, "forward", self._step, undo)
        self._inputs = Inputs(model, stack.module, undo)
        follow_generation(model, self._padding, undo)
        for row, layer in enumerate(stack.layers):
            if layer.takes_ids:
                override(layer.experts, "forward", partial(_keep_ids, self._thread, row), undo)
            if layer.visible and layer.router is not None and layer.probe is not None:
                override(layer.router, "forward", partial(_keep_logits, self._thread, row, layer.probe.position), undo)
                if not layer.takes_ids:
                    override(layer.router, "forward", partial(_keep_withheld_ids, self._thread, row, layer.probe), undo)

    def _step(self, original: Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A copy of the model is not watched, and an exported graph has to run without moescope.
        if module is not self.stack.module or torch.compiler.is_exporting() or _is_tracing() or in_transform():
            return original(module, *args, **kwargs)
        if CHECKING.active:
            return original(module, *args, **kwargs)
        compiling = torch.compiler.is_compiling()
        step = batch = used = None
        arguments = dict(zip(self._positional, args, strict=False)) | kwargs if args else kwargs
        try:
            batch = self._batch(arguments)
            if batch is not None and not compiling:
                step = self._begin(*batch[:2], _context(arguments))
                self._inputs.begin(prefill=batch[1] == PREFILL)
        except Exception as error:
            self.recorder.fail(error)
        current, layers = self._thread.routes, len(self.stack.layers)
        ids = current.ids = [None] * layers if step or compiling else None
        logits = current.logits = [None] * layers if compiling or (step and step.sample) else None
        current.rows = _part(step.sample.rows, batch[0]) if batch and step and step.sample else None
        current.copies = not compiling and batch is not None and batch[0] > _VIEWED_TOKENS
        returned = False
        try:
            output, returned = original(module, *args, **kwargs), True
        finally:
            current.ids = current.logits = None
            if not compiling:
                self.recorder.leave(timed=returned)
                used = self._inputs.end()
        if batch is not None and ids is not None:
            if step is None:
                _end_compiled(self._effect, self._key, ids, logits, *batch)
            else:
                self._end(step, ids, logits, *batch, self._positions(arguments, used, *batch[:2]))
        return output

    def _positions(
        self, arguments: dict[str, Any], used: torch.Tensor | None, tokens: int, phase: int
    ) -> Positions | None:
        if phase == PREFILL:
            with self.recorder.optional("positions"):
                return self._inputs.positions(arguments, used, tokens)
        return None

    def _batch(self, arguments: dict[str, Any]) -> tuple[int, int, torch.Tensor | None, torch.Tensor | None] | None:
        """The call's tokens, phase, real rows and token ids."""
        inputs = arguments.get("input_ids")
        source = arguments.get("inputs_embeds") if inputs is None else inputs
        if source is None or source.ndim < 2:  # The model will refuse it.
            return None
        batch, length = source.shape[:2]
        longest, valid = length, self._padding.real(arguments.get("attention_mask"), batch, length)
        if batch == 1 and (ends := arguments.get("cu_seq_lens_q")) is not None:  # Requests packed into one row.
            longest, valid = arguments.get("max_length_q", length), torch.arange(length, device=ends.device) < ends[-1]
        if type(arguments.get("cache")).__name__ == "HookedDummyCache":  # Continuous batching is sizing its cache.
            return None
        phase = DECODE if isinstance(longest, int | torch.SymInt) and longest == 1 else PREFILL
        return batch * length, phase, valid, self._inputs.tokens(inputs, source)

    def _begin(self, tokens: int, phase: int, context: int = 0, *, timed: bool = True) -> Step | None:
        for callback in self.before_step:
            callback()
        self.recorder.enter(tokens, context)
        return self.recorder.begin(tokens, tokens * (phase == PREFILL), timed=timed) if self._owner else None

    def _end(
        self,
        step: Step,
        ids: Sequence[torch.Tensor | None],
        logits: Sequence[torch.Tensor | None] | None,
        tokens: int,
        phase: int,
        valid: torch.Tensor | None,
        inputs: torch.Tensor | None,
        positions: Positions | None = None,
    ) -> None:
        with self.recorder.guard:
            if ids[0] is not None and ids[-1] is not None:
                self.recorder.move(ids[0].device if ids[-1].is_cpu else ids[-1].device)
                if ids[0].shape[:-1].numel() != tokens:  # The model added or merged tokens, so the mask does not fit.
                    valid = inputs = positions = None
            elif all(own is None for own in ids):  # A kernel has taken the place of the blocks.
                self.recorder.unseen(list(self.stack.model.layers), _REMEDY)
            cache = self.cache_counters() if self.cache_counters else None
            self.recorder.end(step, phase, ids, logits, valid=valid, inputs=inputs, cache=cache, positions=positions)


def _context(arguments: dict[str, Any]) -> int:
    """The tokens that a call attends to, padding included, or 0 if that is not known."""
    mask, inputs = arguments.get("attention_mask"), arguments.get("input_ids")
    if isinstance(mask, torch.Tensor) and mask.ndim == 2:
        return mask.numel()
    return inputs.numel() if inputs is not None and arguments.get("past_key_values") is None else 0


def _part(rows: slice, tokens: int) -> slice | None:
    """None if these are all the rows."""
    return rows if len(range(tokens)[rows]) < tokens else None


def _counting_device(devices: set[torch.device]) -> torch.device:
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def _keep_ids(thread: _Thread, row: int, original: Method) -> Method:
    def forward(experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
        ids = thread.routes.ids
        if ids is not None:
            ids[row] = args[1] if len(args) > 1 else kwargs.get("top_k_index")
        return original(experts, *args, **kwargs)

    return forward


def _keep_withheld_ids(thread: _Thread, row: int, probe: Probe, original: Method) -> Method:
    position, top_k = probe.position, probe.top_k  # A pickled wrapper must not hold a class of moescope's.

    def forward(router: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outputs = original(router, *args, **kwargs)
        ids = thread.routes.ids
        if ids is not None:
            ids[row] = outputs[position].detach().topk(top_k).indices
        return outputs

    return forward


def _keep_logits(thread: _Thread, row: int, position: int, original: Method) -> Method:
    def forward(router: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outputs = original(router, *args, **kwargs)
        kept = thread.routes.logits
        if kept is not None:
            logits = outputs[position]
            if logits.ndim != 2:
                logits = logits.reshape(-1, logits.shape[-1])
            rows = thread.routes.rows
            kept[row] = logits if rows is None else logits[rows].clone() if thread.routes.copies else logits[rows]
        return outputs

    return forward


_KEYS = itertools.count()
_HOOKS: weakref.WeakValueDictionary[int, TransformersHook] = weakref.WeakValueDictionary()


# Under torch.compile the step ends in an opaque operator, which needs no graph break. The tag keeps it out of CUDA
# graphs, and the tensor that it claims to change keeps it from being optimised away.
@torch.library.custom_op("moescope::end_step", mutates_args=("effect",), tags=(torch.Tag.cudagraph_unsafe,))
def _end_compiled(
    effect: torch.Tensor,
    key: int,
    ids: list[torch.Tensor | None],
    logits: list[torch.Tensor | None],
    tokens: int,
    phase: int,
    valid: torch.Tensor | None,
    inputs: torch.Tensor | None,
) -> None:
    if (hook := _HOOKS.get(key)) is None:
        return
    with hook.recorder.guard:
        step = hook._begin(tokens, phase, timed=False)
        hook.recorder.leave(timed=False)  # Only the end of a compiled step runs any Python.
        if step:
            sample = step.sample
            rows = [None if layer is None else layer[sample.rows] for layer in logits] if sample else None
            hook._end(step, ids, rows, tokens, phase, valid, inputs)
