"""The token ids and the positions of a call, wherever the model has them."""

from __future__ import annotations

import threading
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from moescope.hook.override import Method, override
from moescope.hook.recording.excerpts import Positions
from moescope.hook.recording.signatures import signatures


class _Seen(threading.local):
    """What the model's own modules were last given on this thread, outside compiled code."""

    embedded: tuple[torch.Tensor, weakref.ref[torch.Tensor]] | None = None  # ids [B, T], and the vectors made of them
    wants_positions = False
    positions: torch.Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A wrapper that cloudpickle has sent elsewhere is never in a pass."""
        return partial(SimpleNamespace, wants_positions=False), ()


class Inputs:
    def __init__(self, model: nn.Module, stack: nn.Module, undo: ExitStack) -> None:
        self._seen = _Seen()
        self._config = getattr(stack, "config", None)
        # A multimodal wrapper embeds the ids itself, writes images over some of the vectors, and may choose positions.
        self._wrapped = "text_config" in getattr(getattr(model, "config", None), "sub_configs", ())
        with suppress(AttributeError, NotImplementedError):
            if isinstance(embedding := stack.get_input_embeddings(), nn.Embedding):  # type: ignore[operator]
                override(embedding, "forward", partial(_keep_embedded, self._seen), undo)
        if (rotary := stack._modules.get("rotary_emb")) is not None:
            override(rotary, "forward", partial(_keep_positions, self._seen), undo)

    def tokens(self, ids: torch.Tensor | None, vectors: torch.Tensor) -> torch.Tensor | None:
        """[B x T] from a call's `input_ids`, or else its `inputs_embeds`: their ids if known, or else signatures."""
        if ids is not None:
            return ids.flatten() if ids.ndim == 2 else None
        if not torch.compiler.is_compiling() and self._seen.embedded:
            ids, made = self._seen.embedded
            if ids.shape == vectors.shape[:2] and (self._wrapped or made() is vectors):
                return ids.flatten()
        return signatures(vectors) if vectors.ndim == 3 else None

    def begin(self, *, prefill: bool) -> None:
        self._seen.wants_positions = prefill

    def end(self) -> torch.Tensor | None:
        """The positions that the rotary embedding got in the pass, if it was a prefill."""
        seen = self._seen
        used, seen.positions, seen.embedded, seen.wants_positions = seen.positions, None, None, False
        return used

    def positions(self, arguments: dict[str, Any], used: torch.Tensor | None, tokens: int) -> Positions | None:
        """Those of a prefill of `tokens`. None where they need not be consecutive."""
        given, mask = arguments.get("position_ids"), arguments.get("attention_mask")
        values = given if used is None else used
        # Images have positions in several dimensions, and a mask of the caller's own may describe a tree of drafts.
        if not isinstance(values, torch.Tensor) or values.ndim != 2 or values.is_floating_point():
            return None
        plain_mask = isinstance(mask, torch.Tensor) and mask.ndim == 2
        from_wrapper = self._wrapped and arguments.get("input_ids") is None
        if given is not None and (from_wrapper or (mask is not None and not plain_mask)):
            return None
        length = values.shape[1]
        if not length or tokens % length or len(values) not in (1, tokens // length):
            return None
        values = values.expand(tokens // length, length).flatten()
        if tokens == length and (starts := arguments.get("cu_seq_lens_q")) is not None:
            return Positions(values, starts)
        # Without a mask, and under flash attention with any, transformers takes a restart for another prompt.
        flash = "flash" in str(getattr(self._config, "_attn_implementation", ""))
        packed = given is not None and (mask is None or flash)
        return Positions(values, range(0, tokens, length), packed)


def _keep_embedded(seen: _Seen, original: Method) -> Method:
    def forward(embedding: nn.Module, *args: Any, **kwargs: Any) -> Any:
        vectors = original(embedding, *args, **kwargs)
        if not torch.compiler.is_compiling() and args and args[0].ndim == 2:
            seen.embedded = args[0], weakref.ref(vectors)
        return vectors

    return forward


def _keep_positions(seen: _Seen, original: Method) -> Method:
    def forward(rotary: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and seen.wants_positions:
            seen.wants_positions = False  # A later call is for something else, such as compressed keys.
            seen.positions = args[1] if len(args) > 1 else kwargs.get("position_ids")
        return original(rotary, *args, **kwargs)

    return forward
