"""What each of vLLM's two model runners knows about the batch that it has just run."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from moescope.exchange.checks import check_id
from moescope.hook.engines.vllm import seams
from moescope.hook.override import Method, intercept
from moescope.hook.recording.checks import CheckRows, find_checks
from moescope.hook.recording.excerpts import Positions
from moescope.routing.steps import DECODE, MIXED, PREFILL, Array


class Rows(NamedTuple):
    tokens: int
    padded: int
    microbatched: bool
    inputs: torch.Tensor  # token ids


class V2Batches:
    def __init__(self, runner: Any, may_microbatch: bool) -> None:
        self._runner, self._may_microbatch = runner, may_microbatch

    def rows(self, scheduled: int) -> Rows | None:
        """None if the language model did not run."""
        if (state := self._runner.execute_model_state) is None:
            return None
        batch = state.input_batch
        microbatched = self._may_microbatch and state.attn_metadata is None  # Each microbatch then had its own.
        # Adaptive verification runs fewer tokens than were scheduled.
        return Rows(batch.num_tokens, batch.num_tokens_after_padding, microbatched, batch.input_ids)

    def phase(self, checking: bool) -> int:
        batch = self._runner.execute_model_state.input_batch
        return _phase(batch.is_prefilling_np, batch.req_ids if checking else None)

    def positions(self, tokens: int) -> Positions:
        """Those of the sequence. A multimodal model's rotary positions are kept apart from them."""
        batch = self._runner.execute_model_state.input_batch
        return Positions(batch.positions[:tokens], batch.query_start_loc)  # Only the device's starts are always right.

    def checks(self, scheduled: Mapping[str, int]) -> list[CheckRows]:
        batch = self._runner.execute_model_state.input_batch
        # Adaptive verification shortens some decodes, and only the device knows which. Prompts come after those.
        lost = int(batch.query_start_loc_np[len(batch.req_ids)]) - batch.num_tokens
        positions = _positions(batch.num_computed_prefill_tokens_np, batch.is_prefilling_np)
        found = find_checks(batch.req_ids, np.diff(batch.query_start_loc_np).tolist(), positions)
        return [check.within(range(lost, lost + batch.num_tokens), 0) for check in found]


class V1Batches:
    """This runner keeps no record of its padding, so that is noted during the forward pass."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._get_context = seams.CONTEXT.target.value
        self._context: Any = None
        self._lacking = seams.lacking(*seams.V1_BATCH)
        if not self._lacking:
            intercept(runner, seams.V1_FORWARD.target.name, self._note_context)

    def rows(self, scheduled: int) -> Rows | None:
        if self._lacking:
            raise LookupError(self._lacking)
        context, self._context = self._context, None
        if context is None:
            return None
        padded = context.batch_descriptor.num_tokens
        inputs = self._runner.input_ids.gpu[:scheduled]
        if self._runner.enable_prompt_embeds:  # Such a prompt's rows keep the ids of some earlier request.
            inputs = inputs * self._runner.is_token_ids.gpu[:scheduled]
        return Rows(scheduled, padded, context.ubatch_slices is not None, inputs)

    def phase(self, checking: bool) -> int:
        return _phase(self._prefilling(), self._runner.input_batch.req_ids if checking else None)

    def positions(self, tokens: int) -> Positions:
        runner = self._runner
        return Positions(runner.positions[:tokens], runner.query_start_loc.gpu[: runner.input_batch.num_reqs])

    def checks(self, scheduled: Mapping[str, int]) -> list[CheckRows]:
        batch = self._runner.input_batch
        positions = _positions(batch.num_computed_tokens_cpu, self._prefilling())
        return list(find_checks(batch.req_ids, (scheduled[request] for request in batch.req_ids), positions))

    def _prefilling(self) -> Array:
        batch = self._runner.input_batch
        return np.asarray(batch.num_computed_tokens_cpu[: batch.num_reqs] < batch.num_prompt_tokens[: batch.num_reqs])

    def _note_context(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        with suppress(AssertionError):  # Outside a step there is none.
            self._context = self._get_context()
        return original(*args, **kwargs)


def _positions(computed: Array, prefilling: Array) -> list[int | None]:
    return [int(tokens) if in_prompt else None for tokens, in_prompt in zip(computed, prefilling, strict=False)]


def _phase(prefilling: Array, requests: list[str] | None) -> int:
    """From one flag for each request. With their ids, checks are left out."""
    flags = prefilling.tolist()  # After a pass has flushed the caches, any call into NumPy's own loops costs more.
    if requests is not None:
        flags = [flags[at] for at, request in enumerate(requests) if not check_id(request)]
    return DECODE if not any(flags) else PREFILL if all(flags) else MIXED
