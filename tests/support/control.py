"""A real model with the hook, and the agent's real loop, driven step by step in one process."""

import contextlib
import subprocess
import sys
import threading
import time

import torch

import moescope
from moescope.api.control import Request
from moescope.collectors.control import ControlCollector
from moescope.control.loop import ControlLoop
from moescope.monitor.monitor import Monitor
from moescope.settings.sources import load_settings
from tests.support.models import tiny_model

PROBE = torch.arange(3, 35)[None]


def routers(model):
    return [module for name, module in model.named_modules() if name.endswith((".router", ".gate"))]


def scale_routers(model, factor, rows=slice(None)):
    for router in routers(model)[rows]:
        router.weight.data *= factor


def uneven_model():
    """Every token has something in common, so some experts are busier than others, as in a trained model."""
    model = tiny_model(num_local_experts=16, num_experts_per_tok=4)
    model.model.embed_tokens.weight.data += 0.15
    return model


@torch.no_grad()
def outputs(model):
    return model(PROBE).logits


class Loop:
    def __init__(self, folder, model, flags):
        self.folder, self.model, self.flags = folder, model, {}
        self.random = torch.Generator().manual_seed(0)
        self.handle = None
        self.configure(**flags)
        folder.create_for_agent()
        self.start_agent()

    def configure(self, controller=(), **flags):
        self.flags |= flags | {"controller": {"pause_seconds": 0, **dict(controller)}}
        self.settings = load_settings(self.flags | {"dir": self.folder.root})

    def start_agent(self):
        self.monitor = Monitor(self.folder, lambda: self.settings)
        self.control = ControlLoop(self.monitor)

    def attach(self, model=None, **options):
        if self.handle:
            self.handle.detach()
            self.tick()
        self.model = model or self.model
        self.handle = moescope.attach(self.model, self.folder.root, **options)
        self.tick()

    @property
    def engine(self):
        return self.monitor.find()

    @property
    def status(self):
        return self.control.describe(self.engine)

    @property
    def tuning(self):
        return self.control.of(self.engine).reconciler.wanted

    @property
    def conditions(self):
        return {verdict.condition for verdict in self.engine.health.verdicts}

    def journal(self, outcome):
        return [entry.text for entry in self.control.journal.of(self.engine.labels) if entry.outcome == outcome]

    def metric(self, name, *labels):
        samples = ControlCollector(self.control).collect()
        return next((s.value for s in samples if s.metric.name == name and s.labels[2:] == labels), None)

    def tick(self):
        self.handle.flush()
        now = time.monotonic()
        self.monitor.tick(now)
        self.control.tick(now)

    @torch.no_grad()
    def step(self, times=1):
        for _ in range(times):
            self.model(torch.randint(3, 128, (4, 64), generator=self.random))
            self.tick()

    def until(self, check):
        """Serves traffic until `check` holds."""
        deadline = time.monotonic() + 90
        while not check():
            assert time.monotonic() < deadline, self.status
            self.step()

    def ask(self, **request):
        return self.control.submit(self.engine, Request(**request))

    def do(self, **request):
        job = self.ask(**request)
        self.until(lambda: not job.running)
        return job


@contextlib.contextmanager
def closed_loop(folder, model=None, attach=(), **flags):
    loop = Loop(folder, model or uneven_model(), flags)
    loop.attach(**dict(attach))
    try:
        yield loop
    finally:
        loop.control.close()
        loop.handle.detach()


@contextlib.contextmanager
def serving(step):
    """Calls `step` over and over on a thread, and yields the list of its results."""
    stop, results = threading.Event(), []

    def serve():
        while not stop.wait(0.01):
            results.append(step())

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield results
    finally:
        stop.set()
        thread.join()


def rebalance(*arguments):
    """The command, in a process of its own."""
    command = [sys.executable, "-m", "moescope.cli.rebalance", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)
