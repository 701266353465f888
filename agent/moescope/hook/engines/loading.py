"""Samples the experts of a vLLM or SGLang model on their way into it, at the start and on each reload."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moescope.hook.engines import warn_on_error
from moescope.hook.fingerprint import ExpertSample, correction_digest, layer_digest, precision_of
from moescope.hook.override import Method, intercept

NO_SAMPLE = "cannot sample the experts, so the checkpoint's fingerprint leaves them out"
_SAMPLES: weakref.WeakKeyDictionary[nn.Module, ExpertSample] = weakref.WeakKeyDictionary()


def sample_loads(model: nn.Module, config: Any) -> None:
    """For a model that has been built and not yet loaded. `config` is the engine's ModelConfig. It never raises."""
    with warn_on_error(NO_SAMPLE):
        if hasattr(model, "load_weights") and any("experts" in name for name, _ in model.named_modules()):
            _SAMPLES[model] = ExpertSample()
            intercept(model, "load_weights", partial(_load_weights, config.dtype))


def weight_digests(
    model: nn.Module, config: Any, experts: int, corrections: Mapping[int, Tensor | None]
) -> tuple[str, ...]:
    """Model.weights, for the layers that `corrections` has by their numbers. It never raises."""
    with warn_on_error("cannot read the correction bias or the precision, so the fingerprint is of the routers only"):
        sample = _SAMPLES.get(model) or ExpertSample()
        precision = precision_of(
            config.dtype, getattr(config, "hf_config", None), getattr(config, "quantization", None)
        )
        return tuple(
            layer_digest(sample.total(layer, experts), correction_digest(bias), precision)
            for layer, bias in corrections.items()
        )
    return ()


def _load_weights(dtype: torch.dtype, original: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    def take(item: Any) -> Any:
        if sample := _SAMPLES.pop(model, None):  # After an error it stays out, so that is logged only once.
            with warn_on_error(NO_SAMPLE):
                sample.add(item[0], item[1], dtype)
                _SAMPLES[model] = sample
        return item

    def sampled(weights: Any) -> Any:
        """A stream stays lazy, since a loader may read into one buffer. Anything else is handed on as it is."""
        if isinstance(weights, Iterator):
            return (take(item) for item in weights)
        for item in weights if isinstance(weights, Collection) else ():
            take(item)
        return weights

    if args:
        args = (sampled(args[0]), *args[1:])
    elif "weights" in kwargs:
        kwargs["weights"] = sampled(kwargs["weights"])
    return original(model, *args, **kwargs)
