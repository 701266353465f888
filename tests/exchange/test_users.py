"""Only the engine's own user, root and users that are named may steer or publish."""

import contextlib
import os

import pytest

from moescope.errors import MoescopeError
from moescope.exchange.presence import Presence
from moescope.exchange.reader import Reader
from moescope.exchange.users import UntrustedOwner
from moescope.exchange.writer import RankWriter
from moescope.server.agent import Agent
from moescope.settings.live import LiveSettings
from tests.support.agent import identity

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="acting as other users needs root")

ENGINE, AGENT, STRANGER = 1001, 1002, 1003


@pytest.fixture(autouse=True)
def _like_dev_shm(folder):
    folder.root.parent.chmod(0o1777)


@contextlib.contextmanager
def user(number, **variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(f"MOESCOPE_{name.upper()}", str(value))
        os.seteuid(number)
        try:
            yield
        finally:
            os.seteuid(0)


def publish(folder):
    writer = RankWriter(folder, identity())
    writer.publish()
    writer.close()


def claim(folder):
    presence = Presence(folder)
    presence.maintain("http://127.0.0.1:1", "secret")
    presence.close()


@pytest.mark.parametrize("first", [publish, claim])
def test_by_default_no_other_user_can_enter_the_folder(folder, first):
    with user(ENGINE):
        first(folder)
    assert folder.root.stat().st_mode & 0o7777 == 0o700
    for attempt in (publish, claim):
        with user(STRANGER, engine_uid="any"), pytest.raises(PermissionError):
            attempt(folder)


@pytest.mark.parametrize("victim", [ENGINE, 0])
@pytest.mark.parametrize("first", [publish, claim])
def test_neither_side_uses_a_folder_that_a_stranger_made_first(folder, first, victim):
    with user(STRANGER, engine_uid="any"):
        first(folder)
    settings = LiveSettings({"dir": folder.root})
    with user(victim):
        with pytest.raises(UntrustedOwner, match=f"set MOESCOPE_AGENT_UID={STRANGER}"):
            publish(folder)
        with pytest.raises(MoescopeError, match=f"set MOESCOPE_ENGINE_UID={STRANGER}"):
            Agent(settings, "http://127.0.0.1:1")


@pytest.mark.parametrize("agent_first", [False, True])
def test_two_users_that_name_each_other_share_a_folder_and_ignore_a_third(folder, agent_first):
    sides = [(user(ENGINE, agent_uid=AGENT), publish), (user(AGENT, engine_uid=ENGINE), claim)]
    for who, start in reversed(sides) if agent_first else sides:
        with who:
            start(folder)
    with user(STRANGER, agent_uid="any"):
        publish(folder), publish(folder)
    with user(AGENT, engine_uid=ENGINE):
        poll = Reader(folder).poll()
    assert (len(poll.updates), len(poll.ended), poll.problems) == (1, 1, [])
    assert [f"user {STRANGER}" in text for text in poll.untrusted] == [True]
