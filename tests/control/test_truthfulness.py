"""Whatever happens to either side, what the agent reports for a rank is what that rank applies.

The ranks are the hook's real parts around a plain top-k. What they apply is read from their effect on logits.
"""

import contextlib
import errno
import re
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from moescope.api.control import Request
from moescope.atomic import replacing
from moescope.collectors.control import ControlCollector
from moescope.control.loop import ControlLoop
from moescope.errors import MoescopeError
from moescope.exchange.folder import Folder
from moescope.exchange.tuning import ScheduleReader
from moescope.formats.bias import bias_document
from moescope.hook.recording.recorder import Recorder
from moescope.hook.steering.router import Steering
from moescope.hook.steering.tuner import Tuner
from moescope.monitor.monitor import Monitor
from moescope.routing.steps import PREFILL
from moescope.settings.agent import Settings
from tests.support.agent import identity

CPU = torch.device("cpu")
LAYERS = (0, 1)
EXPERTS = (8, 8, 16)  # One model that is loaded twice, and another of the same name.
TOO_MUCH = 13  # a capacity factor that the second copy fails to take

ranks = st.sampled_from(range(len(EXPERTS)))
changes = st.one_of(
    st.fixed_dictionaries(
        {"tau": st.sampled_from([0.5, 1, 2, 3])}, optional={"layers": st.sampled_from([[0], [1]]), "ttl": st.just(20)}
    ),
    st.fixed_dictionaries({"bias_document": st.sampled_from([0.25, 1])}, optional={"ttl": st.just(20)}),
    st.fixed_dictionaries({"capacity_factor": st.sampled_from([2, TOO_MUCH])}, optional={"tau": st.just(4)}),
    st.fixed_dictionaries({"paused": st.booleans()}),
    st.sampled_from([{"tau": 5, "dry_run": True}, {"bias": 0.5}]),
    st.just({"reset": True}),
)


def select(row, logits):
    return logits.softmax(-1).topk(2)


class Rank:
    def __init__(self, folder, number):
        self.experts, self.capacity, self._fragile = EXPERTS[number], None, number == 1
        self.recorder = Recorder(identity(LAYERS, self.experts), CPU, folder)
        self._steering = Steering(self.recorder.identity.model, CPU, select, graphs=False)
        self._tuner = Tuner(self.recorder, self._steering, select=select, setters={"capacity_factor": self._set})
        self._reader = ScheduleReader(folder, self._tuner.address)

    def _set(self, capacity):
        if self._fragile and capacity == TOO_MUCH:
            raise MemoryError
        self.capacity = capacity

    def step(self):
        self._reader.read()
        if update := self._reader.poll():
            self._tuner.apply(update)
        logits = torch.randn(len(LAYERS), 64, self.experts, generator=torch.Generator().manual_seed(0))
        if step := self.recorder.begin(64):
            self.recorder.end(step, PREFILL, select(0, logits)[1], step.sample and logits[:, step.sample.rows])

    def applies(self):
        shaped = [self._steering.shape(row, torch.ones(1, self.experts)) for row in LAYERS]
        return {
            "tau": [round(1 / float(tempered[0, 0]), 3) for tempered, _ in shaped],
            "bias": round(max(float((biased - tempered).abs().max()) for tempered, biased in shaped), 3),
            "capacity_factor": self.capacity,
            "paused": self.recorder.paused,
        }


def neutral(tau=None):
    return {"tau": [tau or 1] * len(LAYERS), "bias": 0, "capacity_factor": None, "paused": False}


def as_read(entries):
    """What a person would take from these lines of `rebalance --status`."""
    values = neutral()
    for entry in entries:
        text = entry.text.partition(",")[0]
        numbers = [float(number) for number in re.findall(r"[0-9.]+", text.partition(" in ")[0])]
        if entry.action == "tau" and entry.source == "unknown":
            values["tau"] = {*numbers}
        elif entry.action == "tau":
            for layer in LAYERS if "all layers" in text else [int(text.split()[-1])]:
                values["tau"][layer] = numbers[0]
        elif entry.action == "paused":
            values["paused"] = "paused" in text
        else:
            values[entry.action] = numbers[0] if numbers else 0
    return values


class Controller(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        home = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.folder, self.state_dir = Folder(home / "exchange"), home / "state"
        self.skipped, self.failing, self.standing = 0.0, None, None
        self.is_reset = dict.fromkeys(EXPERTS, True)  # the last request for that model was a reset, and was accepted
        monotonic, wall, unlink = time.monotonic, time.time, Path.unlink
        for patch in (
            mock.patch("time.monotonic", lambda: monotonic() + self.skipped),
            mock.patch("time.time", lambda: wall() + self.skipped),
            mock.patch.object(ScheduleReader, "_start", lambda _: None),
            mock.patch("moescope.exchange.frames.replacing", lambda path, mode: replacing(self.writable(path), mode)),
            mock.patch.object(Path, "unlink", lambda path, **options: unlink(self.removable(path), **options)),
        ):
            self.stack.enter_context(patch)
        self.folder.create_for_agent()
        self.configure(None)
        self.ranks = [Rank(self.folder, number) for number in range(len(EXPERTS))]
        self.restart_the_agent(cleanly=False)

    def teardown(self):
        for rank in self.ranks:
            rank.recorder.close()
        self.stack.close()

    def writable(self, path):
        if self.failing == "full" and path.parent == self.folder.agent:
            raise OSError(errno.ENOSPC, "No space left on device")
        if self.failing == path.suffix:
            raise OSError(errno.EIO, "Input/output error")
        return self.removable(path)

    def removable(self, path):
        if self.failing == "read-only" and path.parent == self.folder.agent:
            raise OSError(errno.EROFS, "Read-only file system")
        return path

    def tick(self):
        for rank in self.ranks:
            rank.recorder.flush()
        self.monitor.tick(time.monotonic())
        self.control.tick(time.monotonic())

    def engine(self, experts):
        return next(engine for engine in self.monitor.engines if engine.model.experts == experts)

    @rule(rank=ranks, change=changes)
    def request(self, rank, change):
        experts = EXPERTS[rank]
        if "bias_document" in change:
            document = bias_document(self.engine(experts).model, np.eye(2, experts) * change["bias_document"])
            change = change | {"bias_document": document}
        with contextlib.suppress(MoescopeError):
            job = self.control.submit(self.engine(experts), Request(**change))
            if "reset" in change:
                self.is_reset[experts] |= job.state != "failed"
            elif "dry_run" not in change:
                self.is_reset[experts] = False

    @rule(busy=st.sets(ranks, min_size=1))
    def step(self, busy):
        for rank in busy:
            self.ranks[rank].step()

    @rule(seconds=st.sampled_from([1, 5, 30]))
    def wait(self, seconds):
        self.skipped += seconds

    @rule(rank=ranks)
    def restart_a_rank(self, rank):
        self.ranks[rank].recorder.close()
        self.ranks[rank] = Rank(self.folder, rank)

    @rule(cleanly=st.booleans())
    def restart_the_agent(self, cleanly):
        if cleanly:
            self.control.close()
            self.monitor.close()
        self.monitor = Monitor(self.folder, lambda: self.settings)
        self.control = ControlLoop(self.monitor)
        self.tick()

    @rule(tau=st.sampled_from([None, 1.5]))
    def configure(self, tau):
        self.standing = tau
        self.settings = Settings(dir=self.folder.root, state_dir=self.state_dir, controller={"tau": tau})

    @rule(failing=st.sampled_from([None, "full", "read-only", ".orders", ".changes"]))
    def let_writes_fail(self, failing):
        self.failing = failing

    @rule(suffix=st.sampled_from(["orders", "changes"]))
    def lose_files(self, suffix):
        for path in self.folder.agent.glob(f"*.{suffix}") if self.failing != "read-only" else ():
            path.unlink()

    @rule()
    def recover(self):
        """With working writes and traffic on every rank, nothing stays pending, and a reset has held."""
        self.failing = None
        for _ in range(8):
            self.skipped += 6
            self.tick()
            self.step(range(len(EXPERTS)))
        self.tick()
        for rank in self.ranks:
            assert self.control.describe(self.engine(rank.experts)).pending is None
            if self.is_reset[rank.experts]:
                assert rank.applies() == neutral(self.standing)

    @invariant()
    def the_agent_reports_what_each_rank_applies(self):
        self.tick()
        samples = list(ControlCollector(self.control).collect())
        for experts in set(EXPERTS):
            engine, own = self.engine(experts), [rank for rank in self.ranks if rank.experts == experts]
            status, applied = self.control.describe(engine), [rank.applies() for rank in own]
            for rank, truth in zip(own, applied, strict=True):
                said = as_read(entry for entry in status.in_force if rank.recorder.instance in entry.ranks)
                assert said == truth | ({"tau": {*truth["tau"]}} if isinstance(said["tau"], set) else {})
            assert status.pending or all(truth == applied[0] for truth in applied)
            gauges = {(s.metric.name, *s.labels[2:]): s.value for s in samples if s.labels[:2] == engine.labels}
            taus = [tau for truth in applied for tau in truth["tau"]]
            assert [gauges["moe_router_temperature", stat] for stat in ("min", "max")] == [min(taus), max(taus)]
            assert round(gauges["moe_router_bias_bound",], 3) == max(truth["bias"] for truth in applied)
            assert gauges["moe_hook_paused",] == any(truth["paused"] for truth in applied)


TestController = Controller.TestCase
TestController.settings = settings(
    max_examples=60,
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # Shrinking a failure takes many minutes.
)
