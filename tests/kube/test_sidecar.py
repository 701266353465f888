"""The programs of the init step and the sidecar."""

import os
import subprocess
import sys

import psutil
import pytest

from moescope.kube.prepare import install
from moescope.kube.sidecar import STOPPABLE, Options, containers
from moescope.kube.supervisor import choose_settings
from tests.support.agent import eventually, process


def test_the_engine_gets_the_hook_its_entry_points_and_nothing_else(tmp_path):
    site = tmp_path / "site"
    install(site)
    install(site)
    assert [path.name.partition("-")[0] for path in site.iterdir()] == ["moescope", "moescope"]
    points = "metadata.distribution('moescope').entry_points"
    script = f"from importlib import metadata; print(*sorted(p.group for p in {points} if p.load()))"
    groups = subprocess.check_output([sys.executable, "-S", "-c", script], env={"PYTHONPATH": str(site)}, cwd=tmp_path)
    assert groups.split() == [b"sglang.srt.plugins", b"vllm.general_plugins"]


def test_the_init_step_exits_0_even_if_python_is_killed(tmp_path):
    (tmp_path / "python").write_text("#!/bin/sh\nkill -9 $$\n")
    (tmp_path / "python").chmod(0o755)
    prepare, _ = containers(Options("image"), {"spec": {}}, {}, "default", [])
    assert subprocess.run(prepare["command"], env={"PATH": f"{tmp_path}:/bin"}).returncode == 0


def test_settings_are_the_variants_else_the_default_ones_else_the_fallback(tmp_path):
    target = tmp_path / "chosen"
    for name in ("default", "big"):
        (tmp_path / f"{name}.yaml").write_text(name)
    for expected in ("big", "default", "fallback"):
        choose_settings(target, tmp_path, "big", "fallback")
        assert target.read_text() == expected
        (tmp_path / f"{expected}.yaml").unlink(missing_ok=True)


def supervised(tmp_path, then, memory="1e12"):
    """A supervisor with a failing chore, whose agent notes its process id and runs `then`."""
    agent = f"import os, time; print(os.getpid(), file=open('starts', 'a'), flush=True); {then}"
    script = f"Supervisor([{sys.executable!r}, '-c', {agent!r}], {memory}, lambda: 1 / 0).run()"
    (tmp_path / "starts").touch()
    return process([sys.executable, "-c", f"from moescope.kube.supervisor import Supervisor; {script}"], cwd=tmp_path)


def starts(tmp_path):
    return [int(pid) for pid in (tmp_path / "starts").read_text().split()]


def test_the_supervisor_restarts_a_crashed_agent_and_takes_it_along_when_stopped(tmp_path):
    with supervised(
        tmp_path, "len(open('starts').readlines()) < 3 and os.kill(os.getpid(), 9); time.sleep(600)"
    ) as supervisor:
        eventually(lambda: len(starts(tmp_path)) == 3)
        supervisor.terminate()
        assert supervisor.wait(30) == 0
    assert not psutil.pid_exists(starts(tmp_path)[-1])


def test_an_agent_near_the_memory_limit_is_replaced_before_the_kernel_kills_the_container(tmp_path):
    with supervised(tmp_path, "held = b'x' * 80_000_000; time.sleep(600)", memory="100e6") as supervisor:
        eventually(lambda: len(starts(tmp_path)) >= 2)
        assert supervisor.poll() is None


def test_a_container_that_is_stopped_before_python_has_a_handler_ends_at_once():
    script = "import time; print(flush=True); time.sleep(600)"
    first = ["unshare", "--user", "--pid", "--fork", "--kill-child"]  # Only process 1 ignores signals by default.
    with process([*first, *STOPPABLE, sys.executable, "-c", script], stdout=subprocess.PIPE) as container:
        if not container.stdout.readline():
            pytest.skip("this user cannot make a process namespace")
        psutil.Process(container.pid).children()[0].terminate()
        assert container.wait(30) == 0


def test_a_command_that_would_fill_the_container_is_ended_alone_and_told_why():
    # The value marks the container's processes, so it is this test's own.
    env = os.environ | {"SIDECAR_MEMORY_BYTES": str(100_000_000 + os.getpid())}
    guard = "Supervisor([], 100e6, print).guard_commands()"
    small, large = (f"import time; held = b'x' * {size}; time.sleep(600)" for size in (1, 90_000_000))
    with (
        process([sys.executable, "-c", f"from moescope.kube.supervisor import Supervisor; {guard}"], env=env),
        process([sys.executable, "-c", small], env=env) as modest,
        process([sys.executable, "-c", large]) as outsider,
        process([sys.executable, "-c", large], env=env, stderr=subprocess.PIPE) as greedy,
    ):
        assert b"run it on your machine" in greedy.communicate(timeout=60)[1]
        assert (greedy.returncode, modest.poll(), outsider.poll()) == (-9, None, None)
