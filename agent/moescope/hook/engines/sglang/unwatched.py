"""What is left to publish from an SGLang whose layers cannot be tapped: that its tokens go by unseen."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import torch

from moescope.hook.facts import identify, model_label
from moescope.hook.recording.recorder import Recorder
from moescope.routing.model import Model
from moescope.routing.steps import MIXED

log = logging.getLogger("moescope")


@dataclass(frozen=True)
class UnwatchedEngine:
    """It relies on the model's Hugging Face config and on next to nothing of SGLang's."""

    runner: Any
    recorder: Recorder

    @classmethod
    def of(cls, runner: Any, cause: Exception) -> UnwatchedEngine | None:
        """None on all ranks but the first, and for a dense model. It never raises."""
        try:
            if torch.distributed.is_initialized() and torch.distributed.get_rank():
                return None
            config = runner.model_config.hf_text_config
            names = ("num_experts", "num_local_experts", "n_routed_experts")
            experts = next(filter(None, (getattr(config, name, None) for name in names)))
            layers = tuple(range(config.num_hidden_layers))
            model = Model(model_label(runner.model_config.model_path), layers, experts, config.num_experts_per_tok)
            recorder = Recorder(identify(model, "sglang", []), torch.device("cpu"))
        except Exception:
            log.warning("moescope: not watching this SGLang: %s", cause)
            return None
        remedy = f"moescope is written for SGLang 1.0 and cannot tap this one ({cause}); look for a newer moescope."
        recorder.unseen(list(layers), remedy)
        return cls(runner, recorder)

    def miss(self, batch: Any) -> None:
        with self.recorder.guard:
            tokens = len(batch.input_ids)
            if step := self.recorder.begin(tokens, timed=False):
                self.recorder.end(step, MIXED, [None] * len(self.recorder.identity.model.layers), scheduled=tokens)
