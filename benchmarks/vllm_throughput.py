"""What the plugin takes off real Granite's tokens per second in vLLM. It needs the rig of tests/rigs/vllm.

    python -m benchmarks.vllm_throughput [--seconds N] [--model NAME]

benchmarks/paired.py has the method.
"""

from functools import partial

from benchmarks.paired import STEPS, Switch, compare
from benchmarks.rigged import main


def generate(engine, switch, prompts, parity):
    from vllm import SamplingParams

    for at, prompt in enumerate(prompts):
        greedy = SamplingParams(temperature=0, max_tokens=STEPS + 1, ignore_eos=True)
        engine.add_request(str(at), {"prompt_token_ids": prompt}, greedy)
    seconds, outputs = switch.timed(engine.step, parity)
    assert not engine.has_unfinished_requests()
    return seconds, [list(output.outputs[0].token_ids) for output in sorted(outputs, key=lambda own: own.request_id)]


def measure(model, seconds):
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
    return [compare(partial(generate, engine, switch), batch, seconds / 2) for batch in (1, 8)]


if __name__ == "__main__":
    main(__doc__, "vllm", measure, VLLM_ENABLE_V1_MULTIPROCESSING=0, TORCHDYNAMO_DISABLE=1)
