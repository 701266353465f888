"""Makes a recorder on the CPU follow its passes as on a GPU, whose queue of work a test can hold up."""

import threading
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from moescope.hook.recording import host, progress

STEP_SECONDS = 0.25


class Gpu:
    def __init__(self):
        self.hangs = False
        self.askers = set()  # the threads that have called CUDA about an event
        self._work = deque()

    def queue(self, work):
        self._work.append(work)
        while self._work and not self.hangs:
            self._work.popleft()()

    def finish_one_pass(self):
        for _ in range(3):  # Two events, and a copy.
            self._work.popleft()()

    def event(self, enable_timing):
        reached = []

        def asked(answer):
            self.askers.add(threading.current_thread())
            return answer

        return SimpleNamespace(
            record=lambda stream: self.queue(partial(reached.append, True)),
            query=lambda: asked(bool(reached)),
            elapsed_time=lambda ended: asked(1000 * STEP_SECONDS),
        )

    def buffer(self, dtype, size, pinned):
        values = np.zeros(size, np.int32)
        cells = [
            SimpleNamespace(copy_=lambda value, queued, at=at: self.queue(partial(values.put, at, value.item())))
            for at in range(size)
        ]
        return SimpleNamespace(unbind=lambda: cells), values


def pretend_gpu(recorder, monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    for name in ("is_current_stream_capturing", "current_stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(host, "buffer", gpu.buffer)
    recorder._cuda, recorder._passes._queue = True, progress._DeviceQueue(torch.device("cpu"))
    return gpu
