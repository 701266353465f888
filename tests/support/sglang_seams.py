"""Runs in the SGLang rig: a real scheduler serves one request, with one of the plugin's seams out of place.

`python sglang_seams.py HOME CASE... -- SERVER_ARGUMENT...` forks once for each case, so that SGLang is imported once.
A case writes HOME/NUMBER/result.json, and has HOME/NUMBER/exchange for its folder.
"""

import functools
import json
import logging.handlers
import os
import sys
import traceback
from array import array
from pathlib import Path

import sglang.srt.models.qwen3_moe  # noqa: F401 (once, rather than in each case)
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.request_receiver import SchedulerRequestReceiver
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, prepare_server_args

from moescope.exchange.folder import Folder
from moescope.exchange.notices import posted
from moescope.hook.engines.sglang import plugin, seams
from moescope.hook.seams import Seam

PROMPT, TOKENS = list(range(20, 37)), 3
SEAMS = {seam.places[0]: seam for part in seams.PARTS.values() for seam in part}


def shim(seam, change):
    target = Seam(*seam.places).target  # A copy, since a seam remembers its target.
    setattr(target.owner, target.name, change(target.value))


def without_signature(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


def takes_another_argument(function):
    return functools.wraps(function)(lambda *args, added, **kwargs: function(*args, **kwargs))


def prepare(case):
    kind, _, place = case.partition(" ")
    if kind == "unwatched":
        del os.environ["MOESCOPE_DIR"]
    elif kind == "moved":  # The engine needs its own names, so it is the plugin that looks in vain.
        SEAMS[place].places = (f"{place}_gone",)
    elif kind == "changed":
        shim(SEAMS[place], without_signature)
    for seam in plugin.WRAPPERS if kind == "extended" else ():
        shim(seam, takes_another_argument)
    load_plugins()
    for seam in plugin.WRAPPERS if kind == "extended" else ():
        shim(seam, lambda function: lambda *args, **kwargs: function(*args, added=1, **kwargs))


def serve(arguments):
    """The request's new tokens, with their log-probabilities."""
    settings = prepare_server_args(arguments)
    settings.resolve_once()
    publish(settings, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    scheduler = Scheduler(settings, PortArgs.init_new(settings))
    sampling = SamplingParams(max_new_tokens=TOKENS, temperature=0, ignore_eos=True)
    sampling.normalize(None)
    request = TokenizedGenerateReqInput(
        rid="only", input_text=None, input_ids=array("q", PROMPT), input_embeds=None, mm_inputs=None,
        token_type_ids=None, sampling_params=sampling, return_logprob=True, logprob_start_len=-1, top_logprobs_num=0,
        token_ids_logprob=None, stream=False,
    )  # fmt: skip
    waiting, running = [request], []

    def pull(receiver):
        running.extend(scheduler.last_batch.reqs if scheduler.last_batch else ())
        scheduler.gracefully_exit = bool(running) and running[0].finished()
        return [waiting.pop()] if waiting else []

    SchedulerRequestReceiver._pull_raw_reqs = pull
    scheduler.run_event_loop()
    return list(running[0].output_ids), list(running[0].logprob.output_token_logprobs_val)


def run(case, home, arguments):
    folder, log = Folder(home / "exchange"), logging.handlers.BufferingHandler(100)
    os.environ["MOESCOPE_DIR"] = str(folder.root)
    logging.getLogger("moescope").addHandler(log)
    prepare(case)
    output = serve(arguments)
    if plugin._hook:
        plugin._hook.recorder.flush()
    return {
        "prompt": PROMPT,
        "output": output,
        "patched": len(HookRegistry._patched),
        "log": [record.getMessage() for record in log.buffer],
        "notices": posted(folder, os.listdir(folder.ranks)) if folder.ranks.exists() else [],
    }


if __name__ == "__main__":
    end = sys.argv.index("--")
    for number, case in enumerate(sys.argv[2:end]):
        home = Path(sys.argv[1], str(number))
        home.mkdir()
        if not os.fork():
            try:
                result = run(case, home, sys.argv[end + 1 :])
            except Exception:
                result = {"crash": traceback.format_exc()}
            (home / "result.json").write_text(json.dumps(result))
            os._exit(0)
        os.wait()
