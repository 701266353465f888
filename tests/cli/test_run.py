import contextlib
import os
import pty
import select
import signal
import subprocess
import sys

import psutil

from tests.support.agent import MOESCOPE, eventually, process
from tests.support.models import published

PROGRAM = """
import sys, tempfile, torch, transformers
from tests.support.models import left_padded, tiny_model

tiny_model("llama4_text").generate(**left_padded([5, 2]), min_new_tokens=3, max_new_tokens=3)
olmoe = tiny_model("olmoe")
torch.func.grad(lambda states: olmoe(inputs_embeds=states).logits.sum())(torch.ones(1, 3, 32))
olmoe(**left_padded([4]))
olmoe.set_experts_implementation("batched_mm")
torch.compile(lambda batch: olmoe(**batch).logits, fullgraph=True, backend="eager")(left_padded([4]))
with tempfile.TemporaryDirectory() as saved:
    tiny_model("granitemoe").save_pretrained(saved)
    transformers.AutoModelForCausalLM.from_pretrained(saved)(**left_padded([6]))
    import moescope
    own = transformers.AutoModelForCausalLM.from_pretrained(saved)
    with moescope.attach(own, saved):
        own(**left_padded([9]))
dense = tiny_model("llama")
dense.generate(**left_padded([4]), max_new_tokens=2), dense(**left_padded([4]))
sys.exit(7)
"""


def run(folder):
    return [*MOESCOPE, "run", "--dir", folder.root, "--listen", "127.0.0.1:0", "--"]


def test_an_unchanged_program_is_watched_and_its_dense_model_gets_one_line(folder):
    done = subprocess.run([*run(folder), sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 7, done.stderr
    assert [state.totals.tokens[0] for state in published(folder)] == [
        7 + 2 * 2,
        2 * 4,
        6,
        0,
    ]  # The last has its own folder.
    assert done.stderr.count("not watching") == done.stderr.count("LlamaForCausalLM has no Mixture-of-Experts") == 1


def test_a_program_keeps_its_own_sitecustomize_and_pays_for_no_import(folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    script = "import sys; print({'torch', 'numpy'} & set(sys.modules))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([*run(folder), sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout.splitlines()[-2:] == ["own", "set()"] and done.stdout.count("own") == 2  # The first is `run`'s.


def test_a_signal_reaches_the_program(folder):
    with process([*run(folder), "sh", "-c", "echo ready; exec sleep 60"], stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        running.terminate()
        assert running.wait(60) == 128 + signal.SIGTERM


LISTENER = """
import os, signal
assert not signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print(os.getpid(), flush=True)
while True:
    print(int(signal.sigwait(signal.valid_signals())), flush=True)
"""


def test_every_signal_is_forwarded_and_the_program_does_not_outlive_a_kill(folder):
    stops = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
    command = [*run(folder), sys.executable, "-c", LISTENER]
    with process(command, stdout=subprocess.PIPE, process_group=0) as running:
        program, runner = psutil.Process(int(running.stdout.readline())), psutil.Process(running.pid)
        try:
            for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
                running.send_signal(number)
                eventually(lambda: select.select([running.stdout], [], [], 1)[0], 10)
                assert int(running.stdout.readline()) == number
                if number in stops:
                    eventually(lambda: runner.status() == psutil.STATUS_STOPPED)
                    running.send_signal(signal.SIGCONT)
                    assert int(running.stdout.readline()) == signal.SIGCONT
            running.kill()
            eventually(lambda: select.select([running.stdout], [], [], 1)[0], 10)
            assert running.stdout.read() == b""
        finally:
            running.kill()
            with contextlib.suppress(psutil.NoSuchProcess):
                program.kill()


def test_at_a_terminal_a_key_and_a_kill_each_reach_the_program_once(folder):
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", *run(folder), sys.executable, "-c", LISTENER]
    with process(command, stdin=terminal, stdout=subprocess.PIPE) as running:
        try:
            running.stdout.readline()
            running.send_signal(
                signal.SIGSTOP
            )  # So that a second copy of the key's signal could not merge with the first.
            eventually(lambda: psutil.Process(running.pid).status() == psutil.STATUS_STOPPED)
            os.write(keyboard, b"\x03")
            assert int(running.stdout.readline()) == signal.SIGINT
            for number in (signal.SIGCONT, signal.SIGUSR1, signal.SIGINT):
                running.send_signal(number)
                assert int(running.stdout.readline()) == number
        finally:
            running.kill()
    os.close(keyboard), os.close(terminal)


def test_a_missing_program_gets_a_clear_error(folder):
    done = subprocess.run([*run(folder), "no-such-program"], capture_output=True, text=True)
    assert done.returncode == 2 and "cannot run 'no-such-program'" in done.stderr
