"""A worker's end of the agent's orders: it applies each update between steps, and gives a true answer."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from moescope.exchange.tuning import DryRun, TuningReport, TuningUpdate
from moescope.hook.recording.counting import Layers
from moescope.hook.recording.recorder import Recorder
from moescope.hook.steering.router import Select, Steering
from moescope.hook.steering.shadow import ShadowRouter
from moescope.routing.tuning import ROUTER_ACTIONS, Tuning

log = logging.getLogger("moescope")

Knob = Callable[[Any], None]  # sets a value, or with None the engine's own; if it raises, nothing has changed

REFUSALS = dict.fromkeys(ROUTER_ACTIONS, "steering is not armed; start the engine with MOESCOPE_STEERING=1") | {
    "cache_size": "this engine has no expert cache; in transformers, use attach(model, cache_size=N) or "
    "MOESCOPE_CACHE_SIZE",
    "capacity_factor": "this engine never drops a token, so it has no capacity factor; only DeepSpeed has",
    "dry_run": "this engine's router cannot be called on a sample",
}


class Tuner:
    def __init__(
        self,
        recorder: Recorder,
        steering: Steering | None = None,
        *,
        select: Select | None = None,
        knobs: Mapping[str, Knob] | None = None,
        refusals: Mapping[str, str] | None = None,
    ) -> None:
        """Every rank has one. `select` allows dry runs, armed or not. `knobs`: "cache_size", "capacity_factor".

        What has no means here is refused in the words of REFUSALS. `refusals` gives other reasons, by the same names,
        and holds even where there is a means.
        """
        self.tuning = Tuning()
        self._recorder = recorder
        self._steering = steering
        self._select = select
        self._knobs = dict(knobs or {})
        able = {*(steering.actions if steering else ()), *self._knobs, "dry_run" if select else ""}
        self._refusals = {name: why for name, why in REFUSALS.items() if name not in able} | dict(refusals or {})
        self._shadow: ShadowRouter | None = None
        self._answer(TuningUpdate("", self.tuning), None, "")

    def apply(self, update: TuningUpdate, step: int | None = None) -> None:
        """Call it between steps, outside graphs. `step` is the number of the next one. It never raises."""
        error = ""
        try:
            if update.tuning.digest != self.tuning.digest:
                self._change(update.tuning)
                log.info("moescope: settings in force: %s", ", ".join(self.tuning.actions) or "neutral")
        except Exception as failure:
            error = _words(failure)
            log.warning("moescope: the old settings stay: %s", error)
        self._answer(update, step, error)
        self._try(update.trial)

    def _change(self, tuning: Tuning) -> None:
        for name in tuning.actions:
            if name in self._refusals:
                raise ValueError(self._refusals[name])
        tuning.check(self._recorder.identity.model.experts)
        commit = self._steering and self._steering.prepare(tuning)
        with ExitStack() as undo:
            for name, knob in self._knobs.items():
                if getattr(tuning, name) != getattr(self.tuning, name):
                    knob(getattr(tuning, name))
                    undo.callback(knob, getattr(self.tuning, name))
            if commit:
                commit()
            undo.pop_all()
        self._recorder.paused = tuning.paused
        self.tuning = tuning
        self._shadow = None  # Its samples are from other settings.

    def _answer(self, update: TuningUpdate, step: int | None, error: str) -> None:
        tuning = self.tuning
        answer = TuningReport(update.id, tuning.digest, tuning.actions, step, error, update.problem, self._refusals)
        self._recorder.report("steering", vars(answer))

    def _try(self, trial: DryRun | None) -> None:
        if trial and self._shadow and self._shadow.trial.id == trial.id:
            return
        self._shadow = self._recorder.tap = None
        self._recorder.report("forecast", None)
        if trial and self._select:
            try:
                model, scores = self._recorder.identity.model, self._recorder.scoring == "probabilities"
                self._shadow = ShadowRouter(trial, model, self._select, self.tuning, scores=scores)
                self._recorder.tap = self._sample
            except Exception as failure:
                self._recorder.report("forecast", {"id": trial.id, "error": _words(failure)})

    def _sample(self, logits: Layers, valid: Tensor | None) -> None:
        if (shadow := self._shadow) is None:
            return
        try:
            if (forecast := shadow.step(logits, valid)) is None:
                return
        except Exception as failure:
            forecast = {"error": _words(failure)}
        self._shadow = self._recorder.tap = None
        self._recorder.report("forecast", forecast | {"id": shadow.trial.id})


def _words(error: Exception) -> str:
    return (str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}")[:500]
