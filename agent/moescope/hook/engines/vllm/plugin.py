"""The vLLM plugin: follows each worker through loading, and hooks it if this release has what counting needs."""

from __future__ import annotations

import logging
import sys
from typing import Any

from moescope.exchange.folder import Folder
from moescope.hook.engines import stand_aside
from moescope.hook.engines.vllm import seams
from moescope.hook.engines.vllm.checks import announce_server
from moescope.hook.engines.vllm.hook import VllmHook
from moescope.hook.engines.vllm.layers import find_layers
from moescope.hook.engines.vllm.loading import sample_new_models
from moescope.hook.engines.vllm.steering import carry_updates
from moescope.hook.gpu_reader import start_gpu_reader
from moescope.hook.override import Method, call_after, intercept

log = logging.getLogger("moescope")


def install() -> None:
    """Runs in each of vLLM's processes. In a worker, that is while the wrapper makes it, before `init_device`."""
    start_gpu_reader(Folder.at())
    if why := seams.lacking(seams.INIT_DEVICE):
        _stand_aside(why)
        return
    call_after(seams.INIT_DEVICE.target.owner, seams.INIT_DEVICE.target.name, _follow_loading)
    carry_updates()
    announce_server()


def _follow_loading(wrapper: Any, *_: Any, **__: Any) -> None:
    # Checked only here, since a check imports GPU code, which vLLM keeps out of its other processes.
    if why := seams.lacking(*seams.COUNTING):
        _stand_aside(why)
        return
    try:
        intercept(wrapper.worker, seams.LOAD.target.name, _load_then_hook)
        sample_new_models()
    except Exception as error:
        _stand_aside(f"its worker is not as expected ({error!r})")


def _load_then_hook(original: Method, worker: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(worker, *args, **kwargs)
    try:
        if worker.device.type not in ("cuda", "cpu"):  # There, every step would wait for the copy of its counts.
            log.warning("moescope: cannot watch a vLLM on %s devices; it runs unwatched", worker.device.type)
        elif layers := find_layers(worker.get_model(), worker.vllm_config):
            worker.moescope = VllmHook(worker, layers)
        else:
            log.warning("moescope: this worker holds no Mixture-of-Experts layers that it recognises")
    except Exception as error:
        _stand_aside(f"its model or its config is not as expected ({error!r})")
    return result


def _stand_aside(why: str) -> None:
    stand_aside("vLLM", getattr(sys.modules.get("vllm"), "__version__", "?"), seams.SUPPORTED, why)
