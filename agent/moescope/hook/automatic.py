"""Attaches to a program's models with no change to the program. It imports nothing until the program does."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from moescope.hook.override import LeftBehind, Method

_TRIED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # models, by their id


def install() -> None:
    sys.meta_path.insert(0, _AfterImport())


class _AfterImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _PATCHES else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                try:
                    _PATCHES[name](module)
                except Exception as error:
                    _log(f"this version of {name} is unknown ({error!r})")

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _patch_models(module: ModuleType) -> None:
    from torch.compiler import is_compiling

    def call(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            _attach(model)
        return original(model, *args, **kwargs)

    # A model that is compiled as a whole is never called eagerly, so loading is the one chance to attach to it.
    def load(original: Method, /, *args: Any, **kwargs: Any) -> Any:
        if hook := sys.modules.get("moescope.hook.attach"):
            hook.free_dropped_models()
        loaded = original(*args, **kwargs)
        _attach(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    base = module.PreTrainedModel
    base.from_pretrained = classmethod(_around(base.from_pretrained.__func__, load))
    base.__call__ = _around(base.__call__, call)
    base.__call__.__name__ = "__call__"  # pickle finds a method by its name, and torch's own has another.


def _patch_generation(module: ModuleType) -> None:
    def generate(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _attach(model) and "generate" in vars(model):  # Start again, through the hook's own wrapper.
            return model.generate(*args, **kwargs)
        return original(model, *args, **kwargs)

    module.GenerationMixin.generate = _around(module.GenerationMixin.generate, generate)


def _around(original: Method, call: Method) -> Method:
    call = LeftBehind(call)
    return functools.wraps(original)(lambda *args, **kwargs: call(original, *args, **kwargs))


def _patch_gates(module: ModuleType) -> None:
    from moescope.hook.engines.deepspeed.gates import attach_when_called

    attach_when_called(module, _attach)


def _attach(model: Any) -> bool:
    """Tries once per model. True if this call attached."""
    if id(model) in _TRIED or vars(model).get("_is_replica"):  # nn.DataParallel makes new replicas for each step.
        return False
    try:
        from moescope.hook.transforms import in_transform

        if in_transform():  # Its weights cannot be read now, so the next call tries again.
            return False
        for part in model.modules():
            if part is model or hasattr(part, "base_model_prefix"):
                _TRIED[id(part)] = part
        from moescope.hook.attach import attach_automatically

        attach_automatically(model)
    except Exception as error:
        _log(str(error))
        return False
    return True


def _log(reason: str) -> None:
    import logging

    logging.getLogger("moescope").warning("moescope: not watching: %s", reason)


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "transformers.modeling_utils": _patch_models,
    "transformers.generation.utils": _patch_generation,
    "deepspeed.moe.sharded_moe": _patch_gates,
}
