"""A worker's end of the agent's schedule: it applies each update between steps, and reports what is then in force."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor

from moescope.exchange.reports import DryRunReport, TuningReport
from moescope.exchange.tuning import DryRun, TuningUpdate, address_of
from moescope.hook.recording.counting import Layers
from moescope.hook.recording.recorder import Recorder
from moescope.hook.steering.router import Select, Steering
from moescope.hook.steering.shadow import ShadowRouter
from moescope.routing.actions import ROUTER_ACTIONS
from moescope.routing.tuning import Tuning

log = logging.getLogger("moescope")

Setter = Callable[[Any], None]  # sets a value, or with None the engine's own; if it raises, nothing has changed

REFUSALS = dict.fromkeys(ROUTER_ACTIONS, "steering is not armed; start the engine with MOESCOPE_STEERING=1") | {
    "cache_size": "this engine has no expert cache; in transformers, use attach(model, cache_size=N) or "
    "MOESCOPE_CACHE_SIZE",
    "capacity_factor": "this engine never drops a token, so it has no capacity factor; only DeepSpeed has",
    "dry_run": "this engine's router cannot be called on a sample",
}


class Tuner:
    """Every rank has one. An action that it has no way to carry out is refused in the words of REFUSALS."""

    def __init__(
        self,
        recorder: Recorder,
        steering: Steering | None = None,
        *,
        select: Select | None = None,  # allows dry runs, whether or not steering is armed
        setters: Mapping[str, Setter] | None = None,  # for "cache_size" and "capacity_factor"
        refusals: Mapping[str, str] | None = None,  # further actions to refuse, or other words for a refusal
        address: str | None = None,  # of the schedule, where its reader does not know the rank's identity
        reads_schedule: bool = False,  # its replica reads that from this folder, wherever rank 0 runs
    ) -> None:
        self.tuning = Tuning()
        self.address = address or address_of(*recorder.identity.key)
        self._reads_schedule = reads_schedule
        self._recorder = recorder
        self._steering = steering
        self._select = select
        self._setters = dict(setters or {})
        able = {*(steering.actions if steering else ()), *self._setters, "dry_run" if select else ""}
        self._refusals = {name: why for name, why in REFUSALS.items() if name not in able} | dict(refusals or {})
        self._shadow: ShadowRouter | None = None
        self._dry_run_id = ""
        self._report(TuningUpdate("", self.tuning), None, "")

    def apply(self, update: TuningUpdate, step: int | None = None) -> None:
        """Call it between steps, outside graphs. `step` is the number of the next one. It never raises."""
        error = ""
        try:
            if update.tuning.digest != self.tuning.digest:
                self._change(update.tuning)
                log.info("moescope: in force: %s", ", ".join(self.tuning.actions) or "nothing; all is neutral")
        except Exception as failure:
            error = _words(failure)
            log.warning("moescope: the old tuning stays: %s", error)
        self._start_dry_run(update.dry_run)
        self._report(update, step, error)

    def _change(self, tuning: Tuning) -> None:
        for name in tuning.actions:
            if name in self._refusals:
                raise ValueError(self._refusals[name])
        tuning.check(self._recorder.identity.model.experts)
        commit = self._steering and self._steering.prepare(tuning)
        with ExitStack() as undo:
            for name, setter in self._setters.items():
                if getattr(tuning, name) != getattr(self.tuning, name):
                    setter(getattr(tuning, name))
                    undo.callback(setter, getattr(self.tuning, name))
            if commit:
                commit()
            undo.pop_all()
        self._recorder.paused = tuning.paused
        self.tuning = tuning
        self._dry_run_id = ""  # A dry run starts again, since its samples are from another tuning.

    def _report(self, update: TuningUpdate, step: int | None, error: str) -> None:
        tuning, ranges = self.tuning, self.tuning.ranges(self._recorder.identity.model)
        self._recorder.reports.steering = TuningReport(
            update.id, tuning.digest, tuning.actions, step, error, update.problem, self._refusals, ranges, self.address,
            self._reads_schedule,
        )  # fmt: skip
        self._recorder.publish_soon()

    def _start_dry_run(self, dry_run: DryRun | None) -> None:
        if dry_run and dry_run.id == self._dry_run_id:
            return
        self._dry_run_id = dry_run.id if dry_run else ""
        self._end_dry_run(None)
        if dry_run and self._select:
            model, scores = self._recorder.identity.model, self._recorder.scoring == "probabilities"
            try:
                self._shadow = ShadowRouter(dry_run.candidates, model, self._select, self.tuning, scores=scores)
                self._shadow.sample_live(dry_run.rows, dry_run.seconds)
                self._recorder.tap = self._sample
            except Exception as failure:
                self._end_dry_run(DryRunReport(dry_run.id, _words(failure)))

    def _sample(self, logits: Layers, valid: Tensor | None) -> None:
        try:
            if self._shadow and (forecast := self._shadow.step(logits, valid)):
                values = np.array([forecast.elbi, forecast.entropy, forecast.moved])
                tables = np.where(np.isfinite(values), values.round(5), np.array(None)).tolist()
                layers = self._recorder.identity.model.layers
                self._end_dry_run(DryRunReport(self._dry_run_id, "", layers, forecast.tokens.tolist(), *tables))
        except Exception as failure:
            self._end_dry_run(DryRunReport(self._dry_run_id, _words(failure)))

    def _end_dry_run(self, report: DryRunReport | None) -> None:
        self._shadow = self._recorder.tap = None
        self._recorder.reports.forecast = report
        self._recorder.publish_soon()


def _words(error: Exception) -> str:
    return (str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}")[:500]
