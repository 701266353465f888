"""What a check of real Granite costs in `vllm serve`, beside a plain request of its size. It needs tests/rigs/vllm."""

import secrets
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from moescope.exchange.checks import new_check_id
from moescope.exchange.folder import Folder
from moescope.formats.check import read_check
from tests.support.agent import running_agent
from tests.support.checks import checked, latest
from tests.support.models import GRANITE
from tests.support.vllm import EAGER, serving

ROUNDS = 5


def timed(work, processes):
    """The seconds that it takes, and the CPU seconds of the engine's processes."""

    def clocks():
        return np.array([time.perf_counter(), sum(sum(each.cpu_times()[:2]) for each in processes)])

    started = clocks()
    work()
    return clocks() - started


def main():
    with tempfile.TemporaryDirectory() as place:
        home, folder = Path(place), Folder(Path(place, "exchange"))
        (home / "agent.yaml").write_text(f"state_dir: {home / 'state'}")
        with (
            running_agent(folder, "--config", home / "agent.yaml") as agent,
            serving(home, GRANITE, *EAGER, "--max-num-batched-tokens", 512, folder=folder, tokenizer=True) as server,
        ):
            latest(agent)
            checked("--dir", folder.root, "-o", home / "check.npz")
            given = read_check(home / "check.npz").input

            def ask(**options):
                server.complete(given.prompt, len(given.answer), cache_salt=secrets.token_hex(), **options)

            work = {
                "A plain request of that size": ask,
                "The same with `prompt_logprobs`, which is no check": lambda: ask(prompt_logprobs=0),
                "The check's request without the loss": lambda: ask(request_id=new_check_id()),
                "The check's request": lambda: ask(request_id=new_check_id(), prompt_logprobs=0),
                "`moescope check`, to its verdict": lambda: checked("--dir", folder.root),
            }
            engine = psutil.Process(server.pid)
            processes = [engine, *engine.children(recursive=True)]
            rounds = [[timed(each, processes) for each in work.values()] for _ in range(ROUNDS)]
    medians = np.median(rounds, axis=0)
    print("| | Time | Ratio | The engine's CPU time | Ratio |\n|---|---|---|---|---|")
    for name, seconds in zip(work, medians, strict=True):
        cells = (f"{own:.2f} s | {own / plain:.2f}" for own, plain in zip(seconds, medians[0], strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
