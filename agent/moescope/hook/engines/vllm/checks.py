"""Tells the agent how to reach this vLLM with a check."""

from __future__ import annotations

import json
import os
import sys
from functools import partial
from typing import Any

from moescope.exchange.reports import Api, Checkable
from moescope.hook.engines import warn_on_error
from moescope.hook.engines.vllm import seams
from moescope.hook.engines.vllm.ranks import VllmRank
from moescope.hook.override import call_after
from moescope.hook.recording.checks import DISAGGREGATED, NO_TOKENIZER, has_room_for_loss
from moescope.hook.seams import Target

# Workers do not know the server's address, but they inherit its environment.
_ADDRESS = "MOESCOPE_SERVER_ADDRESS"


def announce_server() -> None:
    """A supervised server loads its plugins too late to do this itself, so its supervisor does it first."""
    for module, seam in ((seams.LAUNCHER, seams.SERVER_ARGUMENTS), (seams.SUPERVISOR, seams.SUPERVISED_ARGUMENTS)):
        if module in sys.modules and seam.exists:
            call_after(seam.target.owner, seam.target.name, partial(_note_address, seam.target))


def _note_address(called: Target, *args: Any, **kwargs: Any) -> None:
    with warn_on_error("cannot tell where this vLLM listens, so it will not be checked"):
        given = called.argument("args", args, kwargs)
        port = given.port + called.argument("local_rank", args, kwargs, 0)
        if not given.uds:
            os.environ[_ADDRESS] = json.dumps([given.host or "", port, bool(given.ssl_keyfile and given.ssl_certfile)])


def checkable(worker: Any, position: VllmRank, device: int | None, reloads: int) -> Checkable:
    config, address = worker.vllm_config, os.environ.get(_ADDRESS)
    parallel, route, routes = config.parallel_config, None, 1
    if parallel.data_parallel_size > 1 and not parallel.data_parallel_external_lb:
        if parallel.data_parallel_hybrid_lb:  # Each machine's server numbers only its own replicas, from 0.
            route, routes = parallel.data_parallel_rank_local, parallel.data_parallel_size_local
        else:
            route, routes = position.replica, parallel.data_parallel_size
    return Checkable(
        api=Api(*json.loads(address)) if address else None,
        precision=str(config.model_config.dtype).removeprefix("torch."),
        refusal=_refusal(config),
        replica=position.replica,
        route=route,
        routes=routes,
        device=device,
        speculative=config.speculative_config is not None,
        room_for_loss=has_room_for_loss(worker.device, config.model_config.get_vocab_size()),
        reloads=reloads,
    )


def _refusal(config: Any) -> str:
    if (transfer := config.kv_transfer_config) and transfer.kv_role in ("kv_producer", "kv_consumer"):
        return DISAGGREGATED
    return NO_TOKENIZER if config.model_config.skip_tokenizer_init else ""
