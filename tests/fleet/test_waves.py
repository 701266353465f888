"""The waves of `rebalance --all`, over 200 stand-ins."""

import math

import pytest

from moescope.api.control import NOBODY, Request
from moescope.api.fleet import FleetRequest
from moescope.fleet.waves import Waves
from tests.support.agent import eventually
from tests.support.fleet import TOKEN
from tests.support.stand_in_peers import stand_in_peers


@pytest.fixture(scope="module")
def _peers():
    with stand_in_peers(200) as peers:
        yield peers


@pytest.fixture
def peers(_peers):
    for peer in _peers:
        peer.fails, peer.changed_until, peer.lease = False, 0, 0
    return _peers


def start(peers, lease=60):
    return Waves(FleetRequest(NOBODY, Request(tau=1.1)), [peer.address for peer in peers], TOKEN, lease, None)


def ended(waves):
    eventually(lambda: waves.progress().state != "running")
    return waves.progress()


def test_five_waves_reach_every_pod(peers):
    progress = ended(start(peers))
    assert progress.state == "done" and "in waves of 1, 4, 16, 64, 115." in progress.lines[1]
    assert {peer.changed_until for peer in peers} == {math.inf}


@pytest.mark.parametrize("touched", [21, *(pytest.param(pods, marks=pytest.mark.slow) for pods in (1, 5, 85, 200))])
def test_a_failure_in_any_wave_undoes_all_and_starts_no_other(peers, touched):
    peers[touched - 1].fails = True
    progress = ended(start(peers))
    assert progress.state == "failed" and f"({peers[touched - 1].address}): its own reason" in progress.error
    assert list(progress.pods.values()) == ["undone"] * touched == ["undone" for peer in peers if peer.lease]
    assert not any(peer.changed_until for peer in peers)


def test_no_wave_starts_unless_the_command_is_still_there(peers):
    waves = start(peers, lease=2)
    eventually(lambda: not waves.running)
    assert "not heard from" in waves.progress().error and not any(peer.lease for peer in peers)
