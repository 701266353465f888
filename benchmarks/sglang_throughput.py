"""What the plugin takes off real Granite's tokens per second in SGLang. It needs the rig of tests/rigs/sglang.

    python -m benchmarks.sglang_throughput [--seconds N] [--model NAME]

benchmarks/paired.py has the method. A step is one turn of the scheduler's own event loop. The server's other
processes, in which the plugin does nothing for a request, are not started.
"""

import pkgutil
import sys
import uuid
from array import array
from functools import partial
from pathlib import Path
from types import ModuleType

import moescope
from benchmarks.paired import STEPS, Switch, compare
from benchmarks.rigged import main
from moescope.hook.override import is_override

ARGUMENTS = """
    --device cpu --attention-backend torch_native --dtype float32 --grammar-backend none --max-total-tokens 4096
    --max-running-requests 8 --skip-tokenizer-init --skip-server-warmup --disable-radix-cache --disable-overlap-schedule
"""


class RegistrySwitch(Switch):
    """Also takes out what SGLang's registry has wrapped: methods in their classes, and functions wherever imported."""

    def __init__(self, objects):
        from sglang.srt.plugins.hook_registry import HookRegistry

        super().__init__((each, name) for each in objects for name, value in vars(each).items() if is_override(value))
        modules = [module for module in sys.modules.values() if isinstance(module, ModuleType)]
        self._registered = []
        for path in HookRegistry._patched:
            place, name = path.rsplit(".", 1)
            owner = pkgutil.resolve_name(place)
            wrapper = vars(owner)[name]
            holders = {owner, *(module for module in modules if vars(module).get(name) is wrapper)}
            self._registered += [(holder, name, wrapper) for holder in holders]

    def set(self, on):
        super().set(on)
        for holder, name, wrapper in self._registered:
            setattr(holder, name, wrapper if on else wrapper.__wrapped__)


def stepper(scheduler):
    """A function that runs one turn of the event loop, and gives the requests that were in its batch."""
    count = scheduler.increment_scheduler_iterations

    def count_and_stop():
        count()
        scheduler.gracefully_exit = True

    def step():
        scheduler.gracefully_exit = False
        scheduler.event_loop_normal()
        return list(scheduler.last_batch.reqs)

    scheduler.increment_scheduler_iterations = count_and_stop
    return step


def submit(scheduler, prompts, tokens):
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    absent = dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"))
    plain = {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0, "stream": False}
    for prompt in prompts:
        greedy = SamplingParams(temperature=0, max_new_tokens=tokens, ignore_eos=True)
        greedy.normalize(None)
        own = {"rid": uuid.uuid4().hex, "input_ids": array("q", prompt), "sampling_params": greedy}
        scheduler.process_input_requests([TokenizedGenerateReqInput(**own, **absent, **plain)])


def generate(scheduler, step, switch, prompts, parity):
    submit(scheduler, prompts, STEPS + 1)
    seconds, requests = switch.timed(step, parity)
    assert len(requests) == len(prompts) and all(request.finished() for request in requests)
    return seconds, [list(request.output_ids) for request in requests]


def calls_of_the_plugin(step):
    """The names of moescope's functions that one step calls."""
    package, names = str(Path(moescope.__file__).parent), set()

    def note(frame, event, argument):
        if frame.f_code.co_filename.startswith(package):
            names.add(frame.f_code.co_qualname)

    sys.setprofile(note)
    step()
    sys.setprofile(None)
    return names


def start_scheduler(model):
    """As `run_scheduler_process` does, up to the event loop."""
    from sglang.srt.managers import scheduler
    from sglang.srt.server_args import PortArgs, prepare_server_args

    scheduler.load_plugins()
    arguments = prepare_server_args(["--model-path", model, *ARGUMENTS.split()])
    arguments.resolve_once()
    arguments.check_server_args()
    ranks = scheduler.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
    scheduler.publish(arguments, role="scheduler", ranks=ranks)
    started = scheduler.Scheduler(arguments, PortArgs.init_new(arguments))
    started.gracefully_exit = True
    started.run_event_loop()  # It prepares the loop, and returns before the first turn.
    return started


def measure(model, seconds):
    scheduler = start_scheduler(model)
    runner, step = scheduler.tp_worker.model_runner, stepper(scheduler)
    switch = RegistrySwitch([scheduler, runner, *runner.model.modules()])
    submit(scheduler, [[100]], 2)
    assert calls_of_the_plugin(step)
    switch.set(False)
    assert not (left := calls_of_the_plugin(step)), f"still in with the plugin off: {left}"
    return [compare(partial(generate, scheduler, step, switch), batch, seconds / 2) for batch in (1, 8)]


if __name__ == "__main__":
    main(__doc__, "sglang", measure)
