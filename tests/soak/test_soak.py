"""Scrapes, page clients and actions go on while everything around the agent and two engines is broken at random."""

import contextlib
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from tests.soak.engine import TOKENS
from tests.support.agent import eventually, parse, process, running_agent
from tests.support.nvml import FakeNvml

PAGE = ["/", "/healthz", "/api/v1/status", "/api/v1/heatmap", "/api/v1/history?layer=1", "/api/v1/gateway"]


class Soak:
    def __init__(self, folder, home, stack, seconds, seed):
        self.folder, self.home, self.stack, self.seconds = folder, home, stack, seconds
        self.random = random.Random(seed)
        self.nvml = FakeNvml(home / "nvml", gpus=2)
        clock = {"SOAK_CLOCK": str(home / "clock"), "PYTHONPATH": str(Path(__file__).with_name("clock"))}
        self.environment = os.environ | self.nvml.env | clock
        self.jump_the_clock(0)
        folder.root.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", folder.root]
        self.mounted = subprocess.run(mount, capture_output=True).returncode == 0
        if self.mounted:
            stack.callback(subprocess.run, ["umount", "--lazy", folder.root])
        self.logs, self.complaints = [], []
        self.shown = self.lost = self.may_lose = self.confirmed = self.scrapes = 0
        self.start_agent()
        self.survivor, self.victim = self.start_engine(), self.start_engine()

    def start_agent(self):
        self.agent = self.stack.enter_context(running_agent(self.folder, env=self.environment))

    def start_engine(self):
        self.logs.append(log := self.home / f"passes-{len(self.logs)}")
        log.touch()
        command = [
            sys.executable,
            "-m",
            "tests.soak.engine",
            self.folder.root,
            log,
            self.home / "rest",
            self.seconds + 900,
        ]
        return self.stack.enter_context(process(command, env=self.environment))

    def served(self):
        return TOKENS * sum(log.stat().st_size for log in self.logs)

    def watch(self, stop):
        """What Prometheus, a gateway and an open page do."""
        while not stop.wait(0.25):
            agent = self.agent
            try:
                samples, counts = parse(agent.get("/metrics").text), agent.counts()
                answers = {path: agent.get(path).status_code for path in PAGE}
            except httpx.TransportError:
                continue
            if not counts.size and not self.shown:
                continue
            tokens = [value for name, _, value in samples if name == "moe_tokens_total"] or [0]
            alarms = [
                own for name, own, value in samples if name == "moe_condition" and value and own["severity"] != "info"
            ]
            checks = {
                f"a total went from {self.shown} to {tokens}": self.shown
                <= min(tokens)
                == max(tokens)
                <= self.served(),
                "routes are not tokens x k": not np.any(counts.sum(axis=1) % (2 * TOKENS)),
                f"a false alarm: {alarms}": not alarms,
                f"a route failed: {answers}": set(answers.values()) == {200},
            }
            self.complaints += [complaint for complaint, holds in checks.items() if not holds]
            self.shown, self.scrapes = tokens[0], self.scrapes + 1

    def settle(self):
        """With the engines at rest, the total is exact, but for what a killed engine had not yet published."""
        eventually(lambda: self.logs[0].stat().st_size and self.logs[-1].stat().st_size, 300)
        (self.home / "rest").touch()

        def steady():
            before = self.agent.value("moe_tokens_total", layer="0") or 0
            time.sleep(2.5)
            return self.agent.value("moe_tokens_total", layer="0") == before and before

        def accounted():
            missing = self.served() - eventually(steady) - self.lost
            assert 0 <= missing <= self.may_lose
            return [missing]

        self.lost += eventually(accounted)[0]
        self.may_lose, self.confirmed = 0, self.logs[-1].stat().st_size
        assert eventually(lambda: self.agent.value("moe_hook_up")) == 1
        assert self.survivor.poll() is self.victim.poll() is self.agent.process.poll() is None
        (self.home / "rest").unlink()

    def kill_the_agent(self):
        self.agent.process.kill(), self.agent.process.wait()
        self.start_agent()

    def kill_an_engine(self):
        self.victim.kill(), self.victim.wait()
        self.may_lose += TOKENS * (self.logs[-1].stat().st_size - self.confirmed)
        self.victim, self.confirmed = self.start_engine(), 0

    def damage_files(self):
        files = sorted(path for path in self.folder.root.rglob("*") if path.is_file())
        for path in files:
            if self.random.random() < (0.1 if path.suffix == ".steps" else 0.6):
                with contextlib.suppress(OSError), path.open("r+b") as file:
                    if self.random.random() < 0.5:
                        file.truncate(self.random.randrange(200))
                    else:
                        file.write(self.random.randbytes(self.random.randrange(1, 5000)))
        time.sleep(1)

    def fill_the_folder(self):
        filler = self.folder.root / "filler"
        with filler.open("wb", buffering=0) as file:
            for _ in range(20):  # It also takes what the ranks give up.
                with contextlib.suppress(OSError):
                    file.write(bytes(64 << 20))
                time.sleep(0.1)
        filler.unlink()

    def jump_the_clock(self, seconds=None):
        (draft := self.home / "clock.new").symlink_to(
            str(self.random.uniform(-1e7, 1e7) if seconds is None else seconds)
        )
        draft.replace(self.home / "clock")

    def hang_nvml(self):
        self.nvml.set(hang=1)
        time.sleep(3)
        self.nvml.set(hang=0)

    def act(self):
        action = self.random.choice([{"tau": round(self.random.uniform(0.97, 1.03), 2)}, {"reset": True}])
        assert self.agent.write("POST", "/api/v1/control/actions", action).status_code < 500

    def memory(self):
        return (
            np.array([psutil.Process(side.pid).memory_info().rss for side in (self.agent.process, self.survivor)])
            / 2**20
        )


@pytest.mark.parametrize("seconds", [20, pytest.param(1200, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])])
def test_faults_cause_no_engine_error_no_wrong_total_and_no_false_page(folder, tmp_path, seconds):
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as watching:
        soak, stop, done, memory = (
            Soak(folder, tmp_path, stack, seconds, seed=seconds),
            threading.Event(),
            Counter(),
            [],
        )
        watcher = threading.Thread(target=soak.watch, args=(stop,))
        watcher.start()
        watching.callback(watcher.join)
        watching.callback(stop.set)
        soak.settle()
        started = time.monotonic()
        while (elapsed := time.monotonic() - started) < seconds:
            faults = [soak.kill_an_engine, soak.damage_files, soak.jump_the_clock, soak.hang_nvml, soak.act, soak.act]
            # One agent lives through the second half, to show its memory.
            faults += [soak.kill_the_agent] * (elapsed < seconds / 2) + [soak.fill_the_folder] * soak.mounted
            for fault in soak.random.sample(faults, len(faults)):
                fault()
                done[fault.__name__] += 1
                time.sleep(soak.random.random())
            soak.settle()
            if elapsed > seconds / 2 + 200:  # The page's history has filled.
                memory.append(soak.memory())
        assert watcher.is_alive() and soak.scrapes and not soak.complaints
        print(
            f"{dict(done)}; {soak.scrapes} scrapes; {soak.served()} tokens, {soak.lost} unpublished by killed engines"
        )
        if memory:
            print(f"MiB of the agent and an engine: {memory[0].round(1)}, then {memory[-1].round(1)}")
            assert (memory[-1] - memory[0] < 5).all()
