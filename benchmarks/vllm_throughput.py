"""What the plugin takes off real Granite's tokens per second in vLLM. It needs the rig of tests/rigs/vllm.

    python -m benchmarks.vllm_throughput [--seconds N] [--model NAME]

One engine generates the same greedy text twice. The hook is in on every other step, and the second time on the other
steps, so each pair of steps does the same work. The publishing thread's CPU time is charged to the hook in full.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
STEPS = 8  # of decoding, in one generation


class Switch:
    """Takes all of the plugin's wrappers out of a running engine, and puts them back."""

    def __init__(self, core):
        worker = core.model_executor.driver_worker.worker
        routers = [layer.router for layer in worker.get_model().modules() if hasattr(layer, "routed_experts")]
        places = [(core.scheduler, "schedule"), (worker.model_runner, "execute_model")]
        places += [(router, "_compute_routing") for router in routers]
        self._wrappers = [(vars(target), name, vars(target)[name]) for target, name in places]

    def set(self, on):
        for attributes, name, wrapper in self._wrappers:
            attributes.pop(name, None)
            attributes.update({name: wrapper} if on else {})


def generate(engine, switch, prompts, parity):
    """The seconds of each decode step, and the tokens."""
    from vllm import SamplingParams

    for at, prompt in enumerate(prompts):
        greedy = SamplingParams(temperature=0, max_tokens=STEPS + 1, ignore_eos=True)
        engine.add_request(str(at), {"prompt_token_ids": prompt}, greedy)
    switch.set(False)
    engine.step()
    seconds = []
    for step in range(STEPS):
        switch.set(step % 2 == parity)
        started = time.perf_counter()
        outputs = engine.step()
        seconds.append(time.perf_counter() - started)
    assert not engine.has_unfinished_requests()
    return seconds, {output.request_id: list(output.outputs[0].token_ids) for output in outputs}


def background_seconds():
    threads = (thread for thread in threading.enumerate() if thread.name.startswith("moescope"))
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def compare(engine, switch, batch, seconds):
    prompts = [[100 + at] for at in range(batch)]
    generate(engine, switch, prompts, 0)
    pairs, started, background = [], time.monotonic(), background_seconds()
    while not pairs or time.monotonic() < started + seconds:
        (first, tokens), (second, again) = (generate(engine, switch, prompts, parity) for parity in (0, 1))
        assert tokens == again
        pairs += [pair[:: -1 if step % 2 else 1] for step, pair in enumerate(zip(first, second, strict=True))]
        prompts = [text[-1:] for text in tokens.values()]
    threads = (background_seconds() - background) / (time.monotonic() - started)
    on, off = map(statistics.mean, zip(*pairs, strict=True))
    # Whole generations are the samples, since the machine's noise outlasts a step.
    added = [statistics.mean(a - b for a, b in pairs[at : at + STEPS]) for at in range(0, len(pairs), STEPS)]
    margin = 2 * statistics.stdev(added) / len(added) ** 0.5 / on if len(added) > 1 else float("nan")
    loss = 1 - off / on + threads
    return (
        f"| {batch} | {batch / off:.2f} | {batch / on:.2f} | {threads:.2%} | {loss:.2%} ± {margin:.2%} | {len(pairs)} |"
    )


def measure(model, seconds, table):
    from vllm import LLM

    options = {"max_model_len": 64, "kv_cache_memory_bytes": 1 << 28, "max_num_seqs": 8, "async_scheduling": False}
    llm = LLM(
        model, dtype="float32", enforce_eager=True, enable_prefix_caching=False, skip_tokenizer_init=True, **options
    )
    switch = Switch(llm.llm_engine.engine_core.engine_core)
    rows = [compare(llm.llm_engine, switch, batch, seconds / 2) for batch in (1, 8)]
    table.write_text("\n".join(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=80, help="of measuring, after vLLM has started")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--table", type=Path, help=argparse.SUPPRESS)  # Given to the process in the rig.
    options = parser.parse_args()
    if options.table:
        return measure(options.model, options.seconds, options.table)

    from moescope.exchange.folder import Folder
    from tests.support.models import published
    from tests.support.rigs import in_rig
    from tests.support.vllm import environment

    with tempfile.TemporaryDirectory(dir="/dev/shm") as place:
        home = Path(place)
        folder = Folder(home / "exchange")
        command = in_rig("vllm", "python", "-P", __file__, *sys.argv[1:], "--table", home / "table")
        variables = environment(home, folder, VLLM_ENABLE_V1_MULTIPROCESSING=0, TORCHDYNAMO_DISABLE=1)
        run = subprocess.run(command, env=variables, capture_output=True, text=True)
        if run.returncode:
            sys.exit(run.stdout[-4000:] + run.stderr[-4000:])
        (state,) = published(folder)
        assert "error" not in state.reports and state.totals.sampled.all()
        print("| Batch | Tokens/s, off | Tokens/s, on | Background threads | Loss with those, 95% interval | Pairs |")
        print("|---|---|---|---|---|---|")
        return print((home / "table").read_text())


if __name__ == "__main__":
    main()
