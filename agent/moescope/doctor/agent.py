"""Checks the agent, and through its status the engines and NVML."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator

from moescope import __version__
from moescope.api.status import EngineStatus, Status
from moescope.collectors.nvml.library import device_count
from moescope.doctor.check import diagnose_checks
from moescope.doctor.diagnosis import Diagnosis
from moescope.errors import MoescopeError

# The oldest and the newest release of each engine.
TESTED = {"vllm": ("0.30", "0.36"), "sglang": ("0.5.18", "1.0"), "deepspeed": ("0.20",), "transformers": ("5",)}

_COVERED = 0.95
_NVML_SECONDS = 5.0
_NO_ENGINE = (
    "For vLLM and SGLang, install moescope in the engine's Python and start it with MOESCOPE_DIR set to the agent's "
    "folder; for transformers and DeepSpeed, call moescope.attach(model). An engine appears once its model is loaded, "
    "and lines with `moescope:` in its log say why it does not."
)


def check_status(status: Status) -> Iterator[Diagnosis]:
    if status.version != __version__:
        yield Diagnosis("note", "agent", f"it is moescope {status.version}, and this command is {__version__}")
    yield from (Diagnosis("fault", "agent", problem) for problem in status.problems)
    yield from (Diagnosis("note", "agent", note) for note in status.notes)
    engines = status.engines
    if not engines:
        yield Diagnosis("fault", "engine", f"none has published to {status.dir}", _NO_ENGINE)
    live = [engine for engine in engines if engine.ranks or engine.kind == "replay"]
    for engine in live or engines:  # One that has ended matters only if no other took its place.
        yield from _check_engine(engine)
    if problem := status.gpu_problem:
        uses_gpus = any(rank.gpus for engine in engines for rank in engine.ranks)
        yield Diagnosis("fault" if uses_gpus else "note", "nvml", problem, "Only the GPU metrics are affected.")
    else:
        yield Diagnosis("ok", "nvml", f"GPUs that the agent reads: {len(status.gpus)}")


def check_nvml() -> Diagnosis:
    """Asks NVML directly, for when no agent answers. NVML can hang, so a thread does the asking."""
    answers = [Diagnosis("fault", "nvml", "NVML does not answer", "Look for a lost GPU with nvidia-smi and dmesg.")]

    def ask() -> None:
        try:
            answers.append(Diagnosis("ok", "nvml", f"visible GPUs: {device_count()}"))
        except MoescopeError as error:
            answers.append(Diagnosis("note", "nvml", str(error), "Only the GPU metrics are affected."))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_NVML_SECONDS)
    return answers[-1]


def _check_engine(engine: EngineStatus) -> Iterator[Diagnosis]:
    name, ranks, kind = f"{engine.model} on {engine.engine}", engine.ranks, engine.kind
    if kind == "replay":
        yield Diagnosis("ok", "engine", f"{name} is a replayed trace")
        return
    if not ranks:
        remedy = "Start it again, with the same MOESCOPE_DIR."
        yield Diagnosis("fault", "engine", f"{name} ended {engine.age_seconds:.0f} s ago", remedy)
        return
    yield _liveness(name, engine)
    if (tested := TESTED.get(kind)) and not _is_within(engine.version, tested[0], tested[-1]):
        text = f"{name} is {kind} {engine.version}; moescope is tested with {' to '.join(tested)}"
        yield Diagnosis("note", "versions", text)
    if engine.partial:
        remedy = "Prometheus adds up the pods. If there is only one, some ranks lack the plugin or MOESCOPE_DIR."
        yield Diagnosis("note", "engine", f"only some ranks of {name} publish here", remedy)
    yield from (Diagnosis("note", "hook", note) for note in engine.hook_notes)
    yield from _check_coverage(name, engine)
    if engine.check:
        yield from diagnose_checks(name, engine.check)


def _is_within(version: str, oldest: str, newest: str) -> bool:
    own, low, high = ([int(number) for number in re.findall(r"\d+", text)[:3]] for text in (version, oldest, newest))
    return low <= own and own[: len(high)] <= high


def _liveness(name: str, engine: EngineStatus) -> Diagnosis:
    if failed := next((rank for rank in engine.ranks if rank.error), None):
        text = f"rank {failed.rank} of {name} has stopped recording: {failed.error}"
        return Diagnosis(
            "fault", "engine", text, "It still serves, and its log has the traceback. Restart it to record."
        )
    if engine.up and engine.status == "stalled":
        return Diagnosis("fault", "engine", f"a step of {name} does not end", "`moescope status` names the ranks.")
    if not engine.up:
        remedy = "See whether it has died or hangs, and whether it can still write to the folder."
        return Diagnosis("fault", "engine", f"a rank of {name} is gone or silent", remedy)
    return Diagnosis("ok", "engine", f"{name} is up; ranks here: {len(engine.ranks)}")


def _check_coverage(name: str, engine: EngineStatus) -> Iterator[Diagnosis]:
    reports = [rank.unseen for rank in engine.ranks if rank.unseen]
    shares = dict(zip(engine.layers, engine.by_layer["coverage"], strict=True))
    known = {layer: share for layer, share in shares.items() if share is not None}
    missed = {layer for layer, share in known.items() if share < _COVERED}
    # Before any traffic, only the ranks' reports tell which layers are missed.
    missed |= {layer for report in reports for layer in report.layers if layer not in known}
    if missed:
        remedy = " ".join(dict.fromkeys(report.remedy for report in reports)) or "A fused kernel may bypass the hook."
        yield Diagnosis("fault", "coverage", f"the hook misses tokens in layers {sorted(missed)} of {name}", remedy)
    elif any(change.action == "paused" for change in engine.control.in_force):
        yield Diagnosis("fault", "coverage", f"the hook in {name} is paused", "Run `rebalance --reset`.")
    elif not known:
        remedy = "Send it a request. Warm-up, health probes and hits in the prefix cache are not counted."
        yield Diagnosis(
            "note", "coverage", f"{name} has routed no token in the window, so its gauges are absent", remedy
        )
    else:
        yield Diagnosis("ok", "coverage", f"the hook sees every layer of {name}")
