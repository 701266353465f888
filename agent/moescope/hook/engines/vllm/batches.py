"""What each of vLLM's two model runners knows about the batch that it has just run."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from moescope.hook.engines.vllm import seams
from moescope.hook.override import Method, intercept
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

    def phase(self) -> int:
        return _phase(self._runner.execute_model_state.input_batch.is_prefilling_np)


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
        return Rows(scheduled, padded, context.ubatch_slices is not None, self._runner.input_ids.gpu)

    def phase(self) -> int:
        batch = self._runner.input_batch
        return _phase(batch.num_computed_tokens_cpu[: batch.num_reqs] < batch.num_prompt_tokens[: batch.num_reqs])

    def _note_context(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        with suppress(AssertionError):  # Outside a step there is none.
            self._context = self._get_context()
        return original(*args, **kwargs)


def _phase(prefilling: Array) -> int:
    """From one flag for each request."""
    count = np.count_nonzero(prefilling)
    return DECODE if not count else PREFILL if count == len(prefilling) else MIXED
