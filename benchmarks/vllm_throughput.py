"""What the plugin takes off real Granite's tokens per second in vLLM. It needs the rig of tests/rigs/vllm.

    python -m benchmarks.vllm_throughput [--seconds N] [--model NAME]

benchmarks/paired.py has the method.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.paired import HEADING, STEPS, Switch, compare

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def generate(engine, switch, prompts, parity):
    from vllm import SamplingParams

    for at, prompt in enumerate(prompts):
        greedy = SamplingParams(temperature=0, max_tokens=STEPS + 1, ignore_eos=True)
        engine.add_request(str(at), {"prompt_token_ids": prompt}, greedy)
    seconds, outputs = switch.timed(engine.step, parity)
    assert not engine.has_unfinished_requests()
    return seconds, [list(output.outputs[0].token_ids) for output in sorted(outputs, key=lambda own: own.request_id)]


def measure(model, seconds, table):
    from vllm import LLM

    options = {"max_model_len": 64, "kv_cache_memory_bytes": 1 << 28, "max_num_seqs": 8, "async_scheduling": False}
    engine = LLM(
        model, dtype="float32", enforce_eager=True, enable_prefix_caching=False, skip_tokenizer_init=True, **options
    ).llm_engine
    core = engine.engine_core.engine_core
    worker = core.model_executor.driver_worker.worker
    routers = [layer.router for layer in worker.get_model().modules() if hasattr(layer, "routed_experts")]
    places = [(core.scheduler, "schedule"), (worker.model_runner, "execute_model")]
    switch = Switch(places + [(router, "_compute_routing") for router in routers])
    table.write_text("\n".join(compare(partial(generate, engine, switch), batch, seconds / 2) for batch in (1, 8)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120, help="of measuring, after vLLM has started")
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
        assert not state.reports.error and state.totals.sampled.all()
        print(HEADING)
        return print((home / "table").read_text())


if __name__ == "__main__":
    main()
