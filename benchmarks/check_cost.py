"""What a check of real Granite costs in `vllm serve`, beside a plain request of its size. It needs tests/rigs/vllm."""

import secrets
import statistics
import tempfile
import time
from pathlib import Path

from moescope.exchange.checks import new_check_id
from moescope.exchange.folder import Folder
from moescope.formats.check import read_check
from tests.support.agent import running_agent
from tests.support.checks import checked, latest
from tests.support.models import GRANITE
from tests.support.vllm import EAGER, serving

ROUNDS = 5


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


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
                "The check's request": lambda: ask(request_id=new_check_id(), prompt_logprobs=0),
                "`moescope check`, to its verdict": lambda: checked("--dir", folder.root),
            }
            rounds = [[timed(each) for each in work.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print("| | Time | Ratio |\n|---|---|---|")
    for name, seconds in zip(work, medians, strict=True):
        print(f"| {name} | {seconds:.2f} s | {seconds / medians[0]:.2f} |")


if __name__ == "__main__":
    main()
