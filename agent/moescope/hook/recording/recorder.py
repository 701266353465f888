"""The recorder that every engine's adapter feeds. None of its methods raises or waits for the device, but `flush`."""

from __future__ import annotations

import atexit
import logging
import multiprocessing.util
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from moescope.exchange.folder import Folder
from moescope.exchange.rank import Identity
from moescope.exchange.reports import Reports, Unseen
from moescope.hook.facts import gpu_uuids
from moescope.hook.override import Method
from moescope.hook.recording.auditor import Auditor
from moescope.hook.recording.counting import EXTRA_COLUMNS, Counts, Layers
from moescope.hook.recording.entropy import Sample, Sampler
from moescope.hook.recording.excerpts import Positions
from moescope.hook.recording.packer import Packer
from moescope.hook.recording.pools import before_each_result
from moescope.hook.recording.progress import Pass, Passes
from moescope.hook.recording.publisher import Publisher
from moescope.hook.recording.ring import Ring, SlotInfo
from moescope.hook.recording.sketch import sketch_logits
from moescope.routing.actions import ROUTER_ACTIONS
from moescope.routing.audit import RouteLimits
from moescope.routing.model import Model
from moescope.routing.placement import Placement
from moescope.routing.steps import Array

log = logging.getLogger("moescope")

_inference_mode = partial(torch._C._InferenceMode, True)  # torch.inference_mode wraps it, at several times its cost.
_STEERING = frozenset(ROUTER_ACTIONS)
_CAPTURED = "Steps that are replayed from a CUDA graph of the whole model are not counted; turn those graphs off."


@dataclass(slots=True)
class Step:
    """A forward pass in progress."""

    sample: Sample | None  # the rows of each layer's logits to hand to `end`, if any
    timed: Pass | None  # the pass whose time is the step's


@dataclass(frozen=True, slots=True)
class Guard:
    """`with recorder.guard:` keeps an error in its block from the engine, and stops the recording instead."""

    # Small methods that run in every step have a plain `try` instead, which costs nothing. So does all that runs in a
    # layer of vLLM or SGLang, since not every version of Dynamo can trace a context manager.
    fail: Callable[[Exception], None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None or not isinstance(error, Exception):
            return False
        self.fail(error)
        return True


class Recorder:
    """Counts one rank's routes. An adapter calls `enter`, `begin`, the forward pass, `leave` and `end`.

    All four are called outside any graph. A rank that owns no tokens calls only `enter` and `leave`.
    """

    def __init__(
        self,
        identity: Identity,
        device: torch.device,
        folder: Folder | None = None,
        *,
        slots: int | None = None,
        drops: bool = False,
        scoring: str | None = None,
        remedy: str = "",
        limits: Sequence[RouteLimits | None] | None = None,
        first_stage: bool = True,
    ) -> None:
        """`slots`: the ids are physical, below this number, and `place` maps them. `drops`: the engine really drops.

        `scoring` names a key of entropy.LOG_SCORES, where the model's own does not apply to what `end` gets.
        `remedy` is logged if a layer turns out to miss whole steps, as it does in a fused kernel.
        `limits` are what each layer may choose, or None for one whose ids follow no rule; by default, any k experts.
        `first_stage`: its layers are the model's first, which the token table follows.
        """
        self.identity = identity
        self.folder = folder or Folder.at()
        self.guard = Guard(self.fail)
        # While it is set, every step is sampled, and it gets the logits and which of their rows are real.
        self.tap: Callable[[Layers, torch.Tensor | None], None] | None = None
        self._remedy = remedy
        self._stopped = False
        self._slots = slots
        self._drops = drops
        self._limits = limits or [RouteLimits()] * len(identity.model.layers)
        self._first_stage = first_stage
        self._reloads = 0
        self._entered = 0  # passes, also while it is paused
        self._optional_audits = self.optional("audits")
        self.scoring = scoring or identity.model.scoring
        self._sampler = Sampler(identity.model.experts)
        self._placement: Placement | None = None
        self._forked = False
        self._process: object = None  # that ran the last step
        self._lock = threading.RLock()
        self.reports = Reports()
        self._passes = Passes(device)
        self._start(device)
        _RECORDERS.add(self)

    @property
    def instance(self) -> str:
        return self._publisher.writer.instance

    @property
    def paused(self) -> bool:
        return self._passes.paused

    @paused.setter
    def paused(self, paused: bool) -> None:
        self._passes.paused = paused

    def enter(self, tokens: int, context: int = 0, *, checking: bool = False) -> None:
        """This thread starts a forward pass, and is taken to be in it until it calls `leave`.

        `context`: the tokens that the requests hold, if it is known. `checking`: some of the tokens are a check's.
        """
        self._entered += 1
        try:
            if self._may_record():
                with self._lock:
                    self._passes.enter(tokens, context, checking)
        except Exception as error:
            self.fail(error)

    def leave(self, *, timed: bool = True) -> None:
        """The pass has returned or raised. One that has raised is not `timed`."""
        try:
            with self._lock:
                self._passes.leave(timed=timed)
        except Exception as error:
            self.fail(error)

    def time_experts(self, original: Method) -> Method:
        """Wraps the experts of one layer, where they wait for no other rank and every rank has the same work in them.

        They are timed only in passes that run their Python, so not in compiled code or under a CUDA graph.
        """

        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            with self.guard:
                self._passes.mark_experts()
            output = original(*args, **kwargs)
            with self.guard:
                self._passes.mark_experts()
            return output

        return timed

    def begin(self, tokens: int, prompt_tokens: int = 0, *, timed: bool = True) -> Step | None:
        """Starts to record `tokens` rows, about `prompt_tokens` of them from prompts. None means: record nothing.

        One rank per scheduler should be `timed`.
        """
        try:
            if self._may_record():
                sample = self._sampler.pick(tokens, prompt_tokens, always=self.tap is not None)
                return Step(sample, self._passes.current() if timed else None)
        except Exception as error:
            self.fail(error)
        return None

    def end(
        self,
        step: Step,
        phase: int,
        routes: Layers | Counts,
        logits: Layers | None = None,
        *,
        valid: torch.Tensor | None = None,
        scheduled: int | None = None,
        inputs: torch.Tensor | None = None,
        cache: Array | None = None,
        recomputed: Counts | None = None,
        first_row: int | None = 0,
        positions: Positions | None = None,
        first_ids: Callable[[], torch.Tensor | None] | None = None,
    ) -> None:
        """Records the pass. Tensors of L layers may also be sequences, with None for a layer that was not seen.

        routes: ids [L, T, k], where a negative one is no route, or Counts. logits [L, R, E]: the rows of `step.sample`.
        valid [T]: False for padding. scheduled: this rank's tokens by the engine's count; by default, those seen.
        inputs [T]: token ids, which never leave the process. cache [4, L]: see ring.SlotInfo.
        recomputed: further routes, of layers that gave no ids.
        first_row: the row of the ids at which `inputs` begin; None if the rows are not just the tokens, in their order.
        positions: of a step with a prompt in it. first_ids gives the first layers' ids, where `routes` lack them.
        """
        with self.guard, self._lock, _inference_mode():
            info = SlotInfo(phase, scheduled, self.identity.model.top_k, self._placement, cache, step.timed)
            info.number, info.ended = self._entered, time.monotonic()
            info.excerpt.reloads = self._reloads
            packer, sample, rows = self._packer, step.sample, range(0)
            if valid is not None:
                valid = valid.to(self._ring.device, non_blocking=self._cuda)
            ids = packer.count(info, routes, recomputed, valid)
            if sample is not None and logits is not None:
                real = None if valid is None else valid[sample.rows]
                packer.examine(info, logits, real, sample.weight, self.scoring)
                if tap := self.tap:
                    tap(logits, real)
            if inputs is not None and inputs.shape[0]:
                inputs, rows = packer.inputs(inputs, valid, first_row or 0)
            with self._optional_audits:
                if positions is not None:
                    packer.positions(info, positions, valid)
                if ids is not None and first_row is not None and not self._is_steered():
                    if sample is not None and sample.weight:
                        packer.audit(info, ids, valid)
                    if self._first_stage:
                        packer.feed_table(info, ids, rows, first_ids)
            self._ring.push(info, inputs)
            if len(self._ring) == self._ring.size // 2:
                self._publisher.wake()

    def add_check(
        self, id: str, positions: range, logits: torch.Tensor, ids: torch.Tensor, without_logits: list[int]
    ) -> None:
        """logits [L, n, E] and ids [L, n, k] of a check's tokens at these positions. `without_logits` are rows."""
        placement = None if self._slots is None else self._placement
        self._publisher.checks.add(id, positions, sketch_logits(logits, self.scoring), ids, without_logits, placement)
        self.publish_soon()

    def place(self, placement: Placement | None) -> None:
        """Tells where the experts are from the next step on, or that this is no longer known."""
        self._placement = self._publisher.writer.placement = placement

    def move(self, device: torch.device) -> None:
        """Follows a model to another device."""
        if device != self._ring.device:
            with self._lock:
                self._allocate(device)
                self._passes.move(device)
                gpus = tuple(sorted({*self.identity.gpus, *gpu_uuids([device])}))
                self.identity = self._publisher.writer.identity = replace(self.identity, gpus=gpus)

    def publish_soon(self) -> None:
        """For a change to `reports` that the agent is waiting for."""
        self._publisher.wake()

    def unseen(self, layers: list[int], remedy: str) -> None:
        """Says, once, which layers bypass the hook and what the user can do about it."""
        known = self.reports.unseen or Unseen((), remedy)
        if new := sorted(set(layers) - set(known.layers)):
            log.warning("moescope: cannot see the routing of layers %s. %s", new, remedy)
            self.reports.unseen = Unseen(tuple(sorted([*known.layers, *new])), known.remedy)
            self.publish_soon()

    def optional(self, part: str) -> Guard:
        """`with recorder.optional(part):` turns an error in its block into `without(part)`, and counting goes on."""
        return Guard(lambda error: self.without(part, f"{type(error).__name__}: {error}"))

    def without(self, part: str, why: str) -> None:
        """Says, once, that a part such as "placement", "phase", "logits" or "steering" is off."""
        if part not in self.reports.unavailable:
            log.warning("moescope: counting goes on without %s: %s", part, why)
            self.reports.unavailable = self.reports.unavailable | {part: why[:500]}
            self.publish_soon()

    def relabel(self, model: Model) -> None:
        """For new weights of the same shape. They get a new token table."""
        self._reloads += 1
        self.identity = self._publisher.writer.identity = replace(self.identity, model=model)
        self.publish_soon()

    def fail(self, error: Exception) -> None:
        """Stops recording for good and says why. The engine goes on."""
        if not self._stopped:
            self._stopped = True
            log.warning("moescope: recording has stopped; the engine is not affected", exc_info=error)
            self.reports.error = f"{type(error).__name__}: {error}"[:500]
            self.publish_soon()

    def flush(self) -> None:
        """Waits for the device, then publishes every step so far."""
        self._publish(last=False)

    def close(self) -> None:
        self._stopped = True
        _RECORDERS.discard(self)
        self._publish(last=True)

    def abandon(self) -> None:
        """Leaves the last publishing to the thread. It takes no lock, so a finalizer may call it."""
        self._stopped = self._publisher.leaving = True

    def _publish(self, *, last: bool) -> None:
        if self._forked:
            return
        if self._cuda:
            with suppress(RuntimeError), self._lock:  # A lost GPU leaves the finished slots worth publishing.
                torch.cuda.synchronize(self._ring.device)
                self._passes.read_times()
        self._publisher.publish(last=last)

    def _may_record(self) -> bool:
        if self._stopped or self.paused:
            return False
        if self._process is not multiprocessing.current_process():
            self._enter_process()
        if self._cuda and torch.cuda.is_current_stream_capturing():
            self.unseen(list(self.identity.model.layers), _CAPTURED)
            return False
        return True

    def _enter_process(self) -> None:
        # Not in __init__: a spawned worker imports the program, and its model, before it knows that it is a worker.
        with self._lock:
            if self._forked:
                self._passes = Passes(self._ring.device)
                self._start(self._ring.device)
                self._forked = False
            self._process = multiprocessing.current_process()
            before_each_result(_flush_new_steps)

    def _start(self, device: torch.device) -> None:
        physical = self._slots is not None
        auditor = Auditor(self.identity.model, self._limits, physical=physical)
        self._publisher = Publisher(
            self.folder, self.identity, self._passes, auditor, self.fail, physical=physical, drops=self._drops
        )
        self._publisher.writer.placement, self._publisher.writer.reports = self._placement, self.reports
        if self._remedy:
            self._publisher.on_missed = lambda layers: self.unseen(layers, self._remedy)
        self._allocate(device)
        # Workers that multiprocessing starts leave without running atexit.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)

    def _allocate(self, device: torch.device) -> None:
        model = self.identity.model
        self._ring = Ring(len(model.layers), (self._slots or model.experts) + EXTRA_COLUMNS, device)
        self._packer = Packer(self._ring, model.top_k)
        self._cuda = device.type == "cuda"
        self._publisher.rings = [*(ring for ring in self._publisher.rings if len(ring)), self._ring]

    def _is_steered(self) -> bool:
        """Steering moves routes on purpose, and a cooled-down expert can force a tie, so no route is examined then."""
        report = self.reports.steering
        return report is not None and not _STEERING.isdisjoint(report.actions)

    def _leave_parent(self) -> None:
        # The child has the parent's unpublished counts but not its thread. It starts afresh if it ever runs a step.
        self._forked, self._process, self._lock = True, None, threading.RLock()
        self._publisher.leave_parent()


_RECORDERS: weakref.WeakSet[Recorder] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for recorder in list(_RECORDERS):
        recorder.close()


def _flush_new_steps() -> None:
    for recorder in list(_RECORDERS):
        if recorder._publisher.is_behind():
            recorder.flush()


def _after_fork() -> None:
    for recorder in _RECORDERS:
        recorder._leave_parent()


os.register_at_fork(after_in_child=_after_fork)
