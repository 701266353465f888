import contextlib
import os
import shutil
import struct
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
from typer.testing import CliRunner

from moescope import __version__
from moescope.cli.doctor import command
from moescope.cli.main import new_app
from moescope.doctor.processes import check_processes
from moescope.exchange.reports import Pace, Progress, Unseen
from moescope.exchange.writer import RankWriter
from tests.support.agent import MOESCOPE, eventually, identity, process, random_steps, running_agent
from tests.support.nvml import FakeNvml, uuid
from tests.support.stand_in_vllm import PATIENT, await_verdict, stand_in_vllm

IDLE = "import psutil, time; print(flush=True); time.sleep(600)"


def doctor(*arguments):
    app = new_app()
    app.command()(command)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def of(folder):
    """With --pid, so that other servers on this machine stay out of it."""
    return doctor("--dir", folder.root, "--pid", os.getpid())


def finds(folder, words, status=1):
    def check():
        code, output = of(folder)
        assert words in output and code == status, output
        return output

    return eventually(check)


@contextlib.contextmanager
def server(engine, python=sys.executable, **variables):
    """A process with a server's command line."""
    options = {"env": os.environ | variables, "stdout": subprocess.PIPE}
    with process([python, "-c", IDLE, engine, "serve", "model"], **options) as child:
        child.stdout.readline()
        yield child.pid


def test_a_missing_folder_and_agent_are_named_and_nothing_is_made(folder):
    run = subprocess.run([*MOESCOPE, "doctor", "--dir", folder.root, "--pid", str(os.getpid())], capture_output=True)
    assert run.returncode == 1
    assert f"{folder.root} does not exist" in run.stdout.decode()
    assert f"moescope agent --dir {folder.root}" in run.stdout.decode()
    assert not folder.root.exists()


def test_a_file_in_place_of_the_folder_is_a_fault(folder):
    folder.root.write_text("")
    finds(folder, "Not a directory")


def test_a_rank_of_another_release_is_named(folder):
    writer = RankWriter(folder, identity())
    writer.publish()
    path = folder.state(writer.instance)
    path.write_bytes(b"MOES" + struct.pack("<I", 99) + path.read_bytes()[8:])
    finds(folder, "has format 99")


def test_it_follows_an_engine_from_absent_through_faults_to_ended(folder):
    with running_agent(folder, env=os.environ | {"MOESCOPE_STALE_SECONDS": "600"}) as agent:
        finds(folder, "none has published")
        who = identity(name="[red]model\x1b[2J", version="0.99.0")
        writer = RankWriter(folder, who)
        writer.publish()
        output = finds(folder, "has routed no token", 0)
        assert "is vllm 0.99.0; moescope is tested with 0.30 to 0.36" in output
        assert "[red]model" in output and "\x1b" not in output

        steps = random_steps(who.model)
        writer.add(steps)
        writer.publish()
        finds(folder, "sees every layer", 0)
        code, remote = doctor("--url", agent.url)
        assert code == 0 and "sees every layer" in remote and "folder" not in remote.split()[:2]

        writer.add(replace(steps, counts=steps.counts * [[1], [0]], tokens=steps.tokens * [1, 0]))
        writer.reports.unseen = Unseen((1,), "Choose another kernel.")
        writer.publish()
        assert "Choose another kernel." in finds(folder, "misses tokens in layers [1]")

        writer.reports.error = "ValueError: odd shape"
        writer.publish()
        finds(folder, "has stopped recording: ValueError: odd shape")
        writer.close()
        finds(folder, " ended ")


def test_it_says_why_checks_cannot_run_and_then_what_they_find(folder, tmp_path):
    key = tmp_path / "key"
    with (
        running_agent(folder, env=PATIENT | {"MOESCOPE_CHECK__API_KEY_FILE": str(key)}) as agent,
        stand_in_vllm(folder, RankWriter(folder, identity(range(8))), key="s3cret") as engine,
    ):
        finds(folder, f"is not being checked: {key}: No such file")
        for text, words in (("", "wants an API key"), ("wrong", "refuses the agent's API key")):
            key.write_text(text)
            agent.write("POST", "/api/v1/check")
            finds(folder, words)
        key.write_text("s3cret\n")
        await_verdict(agent, "unknown")
        assert "note   check" in finds(folder, "gave `unknown`", 0)
        await_verdict(agent, "same")
        assert "ok     check" in finds(folder, "gave `same`", 0)
        engine.damaged_row = 3
        await_verdict(agent, "broken")
        output = finds(folder, "gave `broken`: The loss has risen", 0)
        assert "s3cret" not in output + agent.get("/api/v1/status").text + agent.get("/metrics").text


def test_checks_that_are_turned_off_are_no_fault(folder):
    with (
        running_agent(folder, env=PATIENT | {"MOESCOPE_CHECK__ENABLED": "false"}),
        stand_in_vllm(folder, RankWriter(folder, identity())),
    ):
        finds(folder, "`check.enabled` is false", 0)


def test_a_step_that_does_not_end_is_a_fault(folder):
    writer, began = RankWriter(folder, identity()), time.monotonic() - 100
    writer.reports.progress = Progress(11, 10, began, tokens=8, paces=(Pace(64, 8, 4000, 0.02, began),))
    with running_agent(folder, env=PATIENT):
        writer.publish()
        finds(folder, "does not end")


def test_broken_nvml_is_a_fault_only_for_an_engine_on_gpus(folder, tmp_path):
    fake = FakeNvml(tmp_path, gpus=1, error=18)
    with running_agent(folder, env=os.environ | fake.env | {"MOESCOPE_STALE_SECONDS": "600"}):
        on_cpu = RankWriter(folder, identity(name="cpu"))
        on_cpu.publish()
        finds(folder, "version mismatch", 0)
        on_gpu = RankWriter(folder, identity(name="gpu", gpus=(uuid(0),)))
        on_gpu.publish()
        finds(folder, "version mismatch", 1)


@pytest.mark.parametrize(
    ("engine", "variables", "words"),
    [
        ("vllm", {"MOESCOPE_DIR": ""}, "has no MOESCOPE_DIR"),
        ("sglang", {"MOESCOPE_DIR": "elsewhere"}, "publishes to its elsewhere"),
        ("vllm", {"VLLM_PLUGINS": ""}, "VLLM_PLUGINS without moescope"),
        ("sglang", {"SGLANG_PLUGINS": "other"}, "SGLANG_PLUGINS without moescope"),
        ("sglang", {"SGLANG_PLUGINS": ""}, "has the plugin and this folder"),
        ("vllm", {"VLLM_PLUGINS": "other,moescope"}, "has the plugin and this folder"),
    ],
)
def test_a_server_that_cannot_have_loaded_the_plugin_is_told_why(folder, engine, variables, words):
    folder.create()
    with server(engine, **{"MOESCOPE_DIR": str(folder.root)} | variables) as pid:
        assert words in doctor("--dir", folder.root, "--pid", pid)[1]


def test_a_server_with_another_moescope_or_none_is_told_so(folder, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (site,) = tmp_path.glob("lib/python*/site-packages")
    shutil.copytree(psutil.__path__[0], site / "psutil")
    with server("vllm", tmp_path / "bin" / "python", MOESCOPE_DIR=str(folder.root)) as pid:
        assert f"has no moescope in {site}" in doctor("--dir", folder.root, "--pid", pid)[1]
        (site / "moescope-0.0.1.dist-info").mkdir()
        (site / "moescope-0.0.1.dist-info" / "METADATA").write_text("Name: moescope\nVersion: 0.0.1\n")
        assert f"has moescope 0.0.1, and this is {__version__}" in doctor("--dir", folder.root, "--pid", pid)[1]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can start a process as another user")
def test_a_server_whose_user_cannot_write_is_told_so(folder, monkeypatch):
    monkeypatch.setenv("MOESCOPE_ENGINE_UID", "65534")
    folder.create()
    options = {"env": {"MOESCOPE_DIR": str(folder.root)}, "user": 65534, "cwd": "/", "stdin": subprocess.PIPE}
    with process(["/bin/sh", "-c", "echo; read _", "vllm", "serve"], stdout=subprocess.PIPE, **options) as child:
        child.stdout.readline()
        assert next(check_processes(folder, child.pid)).level != "fault"
        os.chown(folder.root, 1001, 1001)
        assert "MOESCOPE_AGENT_UID=1001" in next(check_processes(folder, child.pid)).remedy
        folder.ranks.chmod(0o755)
        (finding,) = check_processes(folder, child.pid)
        assert "user 65534, who cannot write" in finding.text and "chmod 1777" in finding.remedy
