"""Tells the agent how to reach this SGLang with a check, and finds a check's tokens in a batch."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from moescope.exchange.reports import Api, Checkable
from moescope.hook.engines.sglang import seams
from moescope.hook.engines.sglang.ranks import SglangRank
from moescope.hook.recording.checks import DISAGGREGATED, NO_TOKENIZER, CheckRows, find_checks, has_room_for_loss

# An Engine inside a program has a port among its settings too, where some other server may listen.
_SERVER = "MOESCOPE_SGLANG_SERVER"
_LAUNCHERS = {"sglang.launch_server", "sglang.cli.serve", "sglang.srt.entrypoints.http_server"}


def announce_server() -> None:
    """In the process that starts the schedulers, which inherit its environment."""
    main = getattr(sys.modules["__main__"], "__spec__", None)
    if _LAUNCHERS & {*sys.modules, main and main.name}:
        os.environ[_SERVER] = "1"


def checkable(runner: Any, position: SglangRank, device: torch.device, reloads: int) -> Checkable:
    parallel, serving = seams.call(seams.PARALLEL), seams.call(seams.SERVING)
    group, _ = seams.replica(runner)
    replica = parallel.attn_dp_rank if position.groups > 1 else group
    has_server = parallel.node_rank == 0 and not serving.grpc_mode and _SERVER in os.environ
    return Checkable(
        api=Api(serving.host, serving.port, bool(serving.ssl_certfile)) if has_server else None,
        precision=str(runner.model_config.dtype).removeprefix("torch."),
        refusal=_refusal(runner),
        replica=replica,
        route=replica if position.groups * position.replicas > 1 else None,
        routes=position.groups * position.replicas,
        group=group,
        device=parallel.moe_ep_rank if parallel.moe_ep_size > 1 else None,
        speculative=seams.call(seams.SPECULATION).speculative_algorithm is not None,
        room_for_loss=has_room_for_loss(device, runner.model_config.vocab_size),
        reloads=reloads,
    )


def checks_in(batch: Any, tokens: int) -> list[CheckRows]:
    """In a ForwardBatch that SGLang has not padded yet."""
    requests = batch.rids
    if batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify():
        return list(find_checks(requests, [tokens // len(requests)] * len(requests), [None] * len(requests)))
    return list(find_checks(requests, batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu))


def _refusal(runner: Any) -> str:
    if seams.call(seams.DISAGGREGATION).disaggregation_mode != "null":
        return DISAGGREGATED
    if seams.call(seams.SERVING).skip_tokenizer_init:
        return NO_TOKENIZER
    if seams.call(seams.EXECUTION).features.enable_memory_saver:
        return "with --enable-memory-saver, a request that meets a release of its memory would stop the engine"
    return "" if runner.model_config.is_generation else "the engine's model does not write text"
