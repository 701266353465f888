"""200 real agents in this process. To keep them light, one thread steps every engine and ticks every agent."""

import contextlib
import functools
import gc
import itertools
import resource
import signal
import time

import pytest

from moescope.api.fleet import Decisions
from moescope.exchange.folder import Folder
from moescope.fleet.peer import Peer
from moescope.fleet.survey import survey
from moescope.server.agent import Agent
from moescope.server.app import create_app
from moescope.server.listening import Listener, answering
from moescope.settings.live import LiveSettings
from tests.support.agent import eventually
from tests.support.busy import repeating
from tests.support.fleet import EXPERTS, LAYERS, TOKEN, TOP_K, StandInEngine, fleet_of, rebalance_all, rebalancing_all
from tests.support.traffic import Router

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PODS = 200
STALE_SECONDS = 300  # On a busy machine the one thread takes long to come round to an engine again.
WAVES = (1, 5, 21, 85, 200)  # pods that have been touched by the end of each


@functools.cache
def _routed(tokens, scale):
    return Router(LAYERS, EXPERTS, TOP_K).traffic(tokens, scale=scale).tally()


class LightEngine(StandInEngine):
    _route = staticmethod(_routed)

    def __init__(self, folder, agent):
        super().__init__(folder)
        self._agent = agent

    def step(self, tokens):
        super().step(tokens)
        if self._agent:
            self._agent.tick()


@contextlib.contextmanager
def light_agent(folder, address):
    """It answers requests, and has no loop of its own."""
    settings = LiveSettings({"dir": folder.root, "token": TOKEN, "stale_seconds": STALE_SECONDS})
    agent = Agent(settings, f"http://{address}")
    with Listener("127.0.0.1", int(address.partition(":")[2])) as listener, answering(create_app(agent), listener):
        yield agent


class Engines(list):
    """With `harmed`, the pod that is the one of that number to take a change up routes badly under it."""

    harmed = None

    def work(self):
        for engine in self:
            before = engine.tau
            engine.follow()
            if engine.tau == 1:
                engine.scale = 1
            elif before == 1 and next(self.taken) == self.harmed:
                engine.scale = 4
            engine.step(1024)

    def expect(self, harmed=None):
        self.harmed, self.taken = harmed, itertools.count(1)

    @property
    def changed(self):
        return sum(engine.tau != 1 for engine in self)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The first agent, which carries out the commands, has a process of its own."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with fleet_of(tmp_path_factory.mktemp("fleet"), PODS) as fleet, contextlib.ExitStack() as stack:
        first = fleet.agent(0, own_process=True, stale_seconds=str(STALE_SECONDS))
        fleet.here, fleet.engines = ("--dir", first.folder.root), Engines([LightEngine(first.folder, None)])
        for slot, address in enumerate(fleet.addresses[1:]):
            folder = Folder(fleet.home / f"light-{slot}")
            fleet.engines.append(LightEngine(folder, stack.enter_context(light_agent(folder, address))))
        fleet.engines.expect()
        fleet.cards = lambda: [
            card.engines[0] for card in survey(fleet.addresses, TOKEN).cards.values() if card.engines
        ]
        for _ in range(6):  # until each has a baseline
            fleet.engines.work()
        for address in fleet.addresses:  # FastAPI builds a route at its first use, too slowly for 200 at once.
            Peer(f"http://{address}", TOKEN).call("POST", "fleet/decisions", object, Decisions(0, []), timeout=60)
        gc.freeze()  # A collection of 200 applications would stop them all for seconds.
        stack.callback(gc.unfreeze)
        with repeating(fleet.engines.work, pause=0.5):
            yield fleet


@pytest.fixture(autouse=True)
def _neutral_and_healthy(fleet):
    eventually(lambda: not fleet.engines.changed and sum(not card.conditions for card in fleet.cards()) == PODS, 120)


@pytest.mark.parametrize("touched", WAVES)
def test_a_pod_that_gets_worse_in_any_wave_undoes_all(fleet, touched):
    fleet.engines.expect(harmed=touched)
    status, text = rebalance_all(*fleet.here, "--tau", 1.1)
    assert status == 2 and "entropy" in text and f"It was undone in {touched} pod" in text
    eventually(lambda: not fleet.engines.changed)


@pytest.mark.parametrize("before", (0, *WAVES[:-1]))
def test_a_command_that_is_killed_in_any_wave_leaves_no_pod_changed(fleet, before):
    fleet.engines.expect()
    with rebalancing_all(*fleet.here, "--tau", 1.1) as run:
        eventually(lambda: fleet.engines.changed > before, 120)
        run.send_signal(signal.SIGKILL)
    eventually(lambda: not fleet.engines.changed)
    assert not any(card.decisions for card in fleet.cards())


def test_a_change_and_its_reset_reach_every_pod(fleet):
    fleet.engines.expect()
    for arguments, changed in ((("--tau", 1.1), PODS), (("--reset",), 0)):
        started = time.monotonic()
        status, _ = rebalance_all(*fleet.here, *arguments)
        print(f"{arguments[0]} took {time.monotonic() - started:.1f} s, measuring included")
        assert (status, fleet.engines.changed) == (0, changed)
