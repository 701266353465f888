"""Catches each model between vLLM's building and loading it, so that its experts are sampled for the fingerprint."""

from __future__ import annotations

import functools
import logging
from typing import Any

from moescope.hook.engines import warn_on_error
from moescope.hook.engines.loading import NO_SAMPLE, sample_loads
from moescope.hook.engines.vllm import seams


def sample_new_models() -> None:
    """In a worker, before it loads its model. It never raises."""
    if why := seams.lacking(seams.NEW_MODEL):
        logging.getLogger("moescope").info("moescope: %s: %s", NO_SAMPLE, why)
        return
    target, build = seams.NEW_MODEL.target, seams.NEW_MODEL.target.value

    @functools.wraps(build)
    def build_and_sample(*args: Any, **kwargs: Any) -> Any:
        model = build(*args, **kwargs)
        with warn_on_error(NO_SAMPLE):
            own = target.argument("model_config", args, kwargs)  # A draft model has its own.
            sample_loads(model, own or target.argument("vllm_config", args, kwargs).model_config)
        return model

    setattr(target.owner, target.name, build_and_sample)
