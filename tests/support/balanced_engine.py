"""Ranks with the hook's real placement orders, around a balancer that only swaps a table, and the agent's real loop."""

import contextlib
import time
from dataclasses import replace

import numpy as np
import torch
from torch.distributed import HashStore

from moescope.control.loop import ControlLoop
from moescope.exchange.folder import Folder
from moescope.hook.placement.orders import Orders
from moescope.hook.recording.recorder import Recorder
from moescope.monitor.monitor import Monitor
from moescope.routing.placement import Placement
from moescope.routing.steps import DECODE
from moescope.settings.sources import load_settings
from tests.support.agent import identity

LAYERS, EXPERTS, TOKENS = 2, 16, 128
START = Placement.in_order(LAYERS, EXPERTS, 2)


class Rank:
    def __init__(self, folder, number, store):
        folder.create_for_agent()
        who = identity(experts=EXPERTS, rank=number, ranks=2)
        self.recorder = Recorder(who, torch.device("cpu"), folder=folder)
        self.recorder.place(START)
        self.orders = Orders(self.recorder, store, START, 1, 1)
        self.moves = []  # the step and the table of each
        self.error = None

    def step(self, number, ids):
        if ids is not None:
            self.recorder.end(self.recorder.begin(TOKENS), DECODE, ids)
        if (order := self.orders.step()) and order.slots is not None:
            if self.error:
                self.orders.failed(self.error)
            else:
                self.recorder.place(replace(START, slots=order.slots))
                self.moves.append((number, order.slots.tolist()))
                self.orders.moved()
        self.recorder.flush()


class Agent:
    def __init__(self, folder, flags):
        self.folder = folder
        self.configure(**flags)
        self.monitor = Monitor(folder, lambda: self.settings)
        self.control = ControlLoop(self.monitor)
        self.alive = True

    def configure(self, **flags):
        self.settings = load_settings({"dir": self.folder.root, "check": {"enabled": False}} | flags)

    @property
    def placer(self):
        return self.control.of(self.monitor.find()).placer

    def journal(self, outcome):
        return [entry.text for entry in self.control.journal.of(self.monitor.find().labels) if entry.outcome == outcome]

    def tick(self):
        if self.alive:
            self.monitor.tick(now := time.monotonic())
            self.control.tick(now)


class BalancedEngine:
    """Each rank is in a pod of its own, with its own folder and agent. Rank 0 owns the tokens."""

    def __init__(self, home, flags):
        folders, store = [Folder(home / str(number)) for number in range(2)], HashStore()
        self.ranks = [Rank(folder, number, store) for number, folder in enumerate(folders)]
        self.agent, self.other_agent = (Agent(folder, flags) for folder in folders)
        self.popularity = np.linspace(3, 0.2, EXPERTS)
        self.steps = 0
        self._random = torch.Generator().manual_seed(0)

    @property
    def sources(self):
        return [rank.orders.in_force.source for rank in self.ranks]

    def step(self):
        weights = torch.tensor(self.popularity).expand(LAYERS * TOKENS, -1)
        ids = weights.multinomial(2, generator=self._random).view(LAYERS, TOKENS, 2)
        self.steps += 1
        for rank, own in zip(self.ranks, (ids, None), strict=True):
            rank.step(self.steps, own)
        self.agent.tick()
        self.other_agent.tick()

    def until(self, check):
        deadline = time.monotonic() + 60
        self.step()
        while not check():
            assert time.monotonic() < deadline, self.agent.placer.channel.reports
            self.step()


@contextlib.contextmanager
def balanced_engine(home, **flags):
    engine = BalancedEngine(home, flags)
    try:
        engine.until(lambda: not engine.agent.placer.channel.refusal)
        yield engine
    finally:
        for rank in engine.ranks:
            rank.orders.close()
            rank.recorder.close()
