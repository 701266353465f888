"""An agent with all of its work: ranks that publish every signal, GPUs, a server to check, and peers."""

import contextlib
import os
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.ranks import STEP_SECONDS, TOKENS, TOP_K, Ranks
from moescope.api.fleet import Card
from moescope.exchange.folder import Folder
from moescope.exchange.reports import BalancerReport, Pace, Progress, TuningReport
from moescope.exchange.tuning import address_of
from moescope.fleet.peer import Peer
from moescope.routing.model import Parameters
from moescope.routing.tally import STEP_BUCKETS
from tests.support.agent import running_agent
from tests.support.fleet import TOKEN
from tests.support.nvml import FakeNvml, uuid
from tests.support.stand_in_peers import stand_in_peers
from tests.support.stand_in_vllm import stand_in_vllm

PEERS = 4
SCRAPE_SECONDS = 5
_ASKED_SECONDS = 30  # between the requests of each peer
_PACE_TOKENS = (1, 2, 4, 8, 16, 32, TOKENS, 128, 256, 512, 1024, 2048)  # the sizes of step that a server has seen
_FOLLOWED_LAYERS = 5  # by the token table


class HookedRanks(Ranks):
    """They also publish what today's hook adds: audits, the token table's sums, steps' numbers and all reports."""

    def __init__(self, folder, load):
        super().__init__(folder, load)
        for writer in self.writers:
            address = address_of(*writer.identity.key)
            writer.reports.steering = TuningReport("", "", (), None, "", "", {}, {}, address, reads_schedule=True)
            writer.reports.balancer = BalancerReport()

    def identity(self, rank):
        who, digests = super().identity(rank), tuple(f"{layer:012x}" for layer in range(self.load.layers))
        model = replace(who.model, digests=digests, weights=digests, parameters=Parameters(671 << 30, 650 << 30))
        return replace(who, model=model, replica=rank, gpus=(uuid(rank),))

    def steps(self, rank, numbers):
        steps = super().steps(rank, numbers)
        compared = steps.entropy_weight * (np.arange(self.load.layers) < _FOLLOWED_LAYERS) * TOP_K / 3
        routes = {"audited": steps.sampled / 2, "invalid": 0 * steps.sampled}
        positions = {"positions_audited": steps.scheduled, "positions_invalid": 0 * steps.scheduled}
        return replace(steps, inputs=steps.scheduled, compared=compared, kept=0.9 * compared, **routes, **positions)

    def add(self, rank, steps, numbers):
        passes = [(number, self.started + (number + 1) / self.load.steps) for number in numbers.tolist()]
        self.writers[rank].add(steps, None, passes)

    def publish(self, rank, numbers):
        now, busy = time.monotonic(), bool(len(numbers))
        done = int(numbers[-1]) if busy else 0
        self.writers[rank].reports.progress = Progress(
            entered=done + busy,
            finished=done,
            since=now if busy else None,
            tokens=TOKENS * busy,
            hardware="NVIDIA H100",
            step_buckets=tuple(done * (bound == 0.025) for bound in (*STEP_BUCKETS, np.inf)),
            step_seconds=done * STEP_SECONDS,
            paces=tuple(Pace(64, tokens, 1000 * tokens, STEP_SECONDS, now) for tokens in _PACE_TOKENS),
        )
        super().publish(rank, numbers)


@contextlib.contextmanager
def deployment(load, environment=os.environ):
    """Gives the agent, and its ranks, which are not running yet."""
    with contextlib.ExitStack() as stack:
        folder, home, own = stack.enter_context(machine(load))
        ranks = HookedRanks(folder, load)
        for rank, writer in enumerate(ranks.writers):
            stack.enter_context(stand_in_vllm(folder, writer, replica=rank, device=rank))
        peers = ",".join(peer.address for peer in stack.enter_context(stand_in_peers(PEERS)))
        own |= {"MOESCOPE_PEERS": peers, "MOESCOPE_TOKEN": TOKEN}
        yield stack.enter_context(running_agent(folder, env=environment | own, cwd=home)), ranks


@contextlib.contextmanager
def machine(load):
    """An exchange folder, a home, and the variables that give an agent that home and a stand-in for each GPU."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root, tempfile.TemporaryDirectory() as home:
        yield Folder(Path(root)), home, FakeNvml(home, gpus=load.ranks).env | {"XDG_STATE_HOME": home}


def cpu_seconds(agent):
    """Of all of its threads, to the nanosecond. The clock is the one that Linux's clock_getcpuclockid gives."""
    return time.clock_gettime(~agent.process.pid << 3 | 2)


def cpu_shares(agents, seconds):
    """Percent of a core for each, while Prometheus scrapes both endpoints. The first is also asked by its peers."""
    started, spent = time.monotonic(), [cpu_seconds(agent) for agent in agents]
    for second in range(0, seconds, SCRAPE_SECONDS):
        for agent in agents:
            agent.get("/metrics"), agent.get("/metrics/experts")
        for _ in range(PEERS * (second % _ASKED_SECONDS == 0)):
            Peer(agents[0].url, TOKEN).call("GET", "fleet/card", Card)
        time.sleep(max(0, started + second + SCRAPE_SECONDS - time.monotonic()))
    seconds = time.monotonic() - started
    return [100 * (cpu_seconds(agent) - before) / seconds for agent, before in zip(agents, spent, strict=True)]


def milliseconds(work, times=15, clock=time.perf_counter):
    def once():
        started = clock()
        work()
        return 1000 * (clock() - started)

    return statistics.median(once() for _ in range(times))
