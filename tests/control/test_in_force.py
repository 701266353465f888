"""Live models whose outputs are compared with what the agent says is in force."""

import contextlib
import errno
import time

import pytest
import torch

import moescope
from moescope.api.control import Request
from moescope.exchange.folder import Folder
from tests.support.control import closed_loop, outputs, uneven_model
from tests.support.disks import fill, small_tmpfs
from tests.support.models import tiny_model


def in_force(loop):
    return [change.text for change in loop.status.in_force]


def test_a_change_reaches_only_its_own_of_two_models_with_one_name(folder):
    other = tiny_model(num_local_experts=8)
    plain = outputs(other)
    with closed_loop(folder) as loop, moescope.attach(other, folder.root) as handle:
        handle.flush()
        loop.tick()
        ours, theirs = (loop.monitor.find(engine=f"transformers-{experts}e") for experts in (16, 8))
        job = loop.control.submit(ours, Request(tau=3))
        while job.running:
            loop.step()
        time.sleep(0.3)
        assert job.state == "done" and torch.equal(outputs(other), plain)
        handle.flush()
        loop.start_agent()
        loop.tick()
        statuses = [loop.control.describe(loop.monitor.find(engine=each.labels[1])) for each in (ours, theirs)]
        assert [(len(status.in_force), status.pending) for status in statuses] == [(1, None), (0, None)]


def test_a_reset_gets_through_a_full_folder_and_outlasts_the_agent(tmp_path):
    with small_tmpfs(tmp_path), closed_loop(Folder(tmp_path)) as loop:
        plain = outputs(loop.model)
        loop.do(tau=3)
        for _ in range(2):  # The rank gives up its own steps to make room.
            fill(tmp_path)
            loop.step()
        fill(tmp_path)
        assert loop.do(reset=True).state == "done"
        assert torch.equal(outputs(loop.model), plain) and in_force(loop) == []
        loop.start_agent()
        loop.tick()
        time.sleep(0.3)
        assert torch.equal(outputs(loop.model), plain) and loop.status.pending is None


def test_a_reset_that_cannot_be_sent_fails_and_is_sent_when_it_can_be(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    with closed_loop(folder) as loop:
        plain = outputs(loop.model)
        loop.do(tau=3)
        with monkeypatch.context() as broken:
            broken.setattr("moescope.control.channel.write_schedule", refuse)
            assert "the reset is not complete" in loop.do(reset=True).error
            loop.step(2)
            assert (in_force(loop), loop.metric("moe_router_temperature", "max")) == (["tau 3 in all layers"], 3)
            assert "Read-only" in loop.status.pending
        loop.until(lambda: torch.equal(outputs(loop.model), plain) and not in_force(loop))


@contextlib.contextmanager
def with_an_idle_copy(folder, **flags):
    with closed_loop(folder, **flags) as loop, moescope.attach(uneven_model(), folder.root) as idle:
        idle.flush()
        loop.tick()
        yield loop


def test_a_change_that_only_the_busy_copy_has_is_shown_as_that(folder):
    with with_an_idle_copy(folder) as loop:
        job = loop.ask(tau=3)
        loop.until(lambda: loop.journal("applied"))
        assert (job.state, job.waiting.partition(".")[0]) == ("pending", "in force on 1 of 2 ranks")
        assert in_force(loop) == ["tau 3 in all layers, on 1 of 2 ranks"]
        assert [loop.metric("moe_router_temperature", stat) for stat in ("min", "max")] == [1, 3]
        assert (loop.metric("moe_action_in_force", "tau", "manual"), loop.metric("moe_action_pending")) == (1, 1)
        assert loop.do(reset=True).state == "done"


def test_an_idle_copy_does_not_keep_an_automatic_change_from_being_verified(folder):
    with with_an_idle_copy(folder, auto="bias", profile="fixed") as loop:
        loop.until(lambda: loop.journal("verified"))
        assert "on 1 of 2 ranks" in in_force(loop)[0]


@pytest.mark.parametrize("hidden", [False, True], ids=["alone", "under a person's change"])
def test_the_configs_temperature_is_tried_dry_like_a_persons(folder, hidden):
    with closed_loop(folder, tiny_model("deepseek_v3", n_group=1)) as loop:
        plain = outputs(loop.model)
        if hidden:
            loop.do(tau=8, force=True)
        loop.configure({"tau": 8})
        loop.tick()
        assert "tau 8 in all layers, if it passes a dry run" in loop.status.pending
        loop.until(lambda: loop.journal("failed"))
        assert "set `controller.force`" in loop.journal("failed")[0]
        loop.do(reset=True)
        assert torch.equal(outputs(loop.model), plain)
        loop.configure({"tau": 8, "force": True})
        loop.until(lambda: in_force(loop) == ["tau 8 in all layers, forced"])
        loop.configure({"tau": 8})
        loop.until(lambda: torch.equal(outputs(loop.model), plain))


def test_a_temperature_that_has_passed_its_dry_run_stays_through_a_restart_of_the_agent(folder):
    with closed_loop(folder, tiny_model("deepseek_v3", n_group=1), controller={"tau": 0.98}) as loop:
        loop.until(lambda: loop.journal("applied"))
        loop.start_agent()
        loop.tick()
        assert (in_force(loop), loop.status.pending) == (["tau 0.98 in all layers"], None)
