"""A one-node cluster with a real kubelet, in the emulated guest of tests/rigs/slow/kubelet-vm."""

import contextlib
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.kube import Cluster, run
from tests.support.nvml import FakeNvml
from tests.support.rigs import RIGS, ROOT

HOME = RIGS / "kubelet-vm"
PROXY = "http://127.0.0.1:19504"  # The rig's way in to the guest's pods.
_RIG = ROOT / "tests/rigs/slow/kubelet-vm"
# An engine's image has neither moescope nor, perhaps, the NVML bindings. The rest is only large.
_LEFT_OUT = shutil.ignore_patterns("*moescope*", "pynvml.py", "playwright", "mypy", "include")
_ENGINE_IMAGE = """
FROM python:3.12-slim
ENV PYTHONPATH=/share/python LD_LIBRARY_PATH=/share/driver FAKE_NVML_STATE=/share/driver/nvml-state
ENV HOME=/tmp USER=engine OMP_NUM_THREADS=1
"""


def _rig(command, *arguments):
    return run(_RIG, command, HOME, *arguments).strip()


@contextlib.contextmanager
def node(home):
    """Yields a Cluster whose node has the Dockerfile's image, as localhost/moescope:test, and localhost/engine:test.

    The latter needs the node's /share, which has this Python's packages and a stand-in for NVML.
    """
    if not (HOME / "built").exists():
        pytest.skip(f"missing: the guest; build it with tests/rigs/slow/kubelet-vm build {HOME}")
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the guest runs this Python's packages with Python 3.11")
    (home / "Dockerfile").write_text(_ENGINE_IMAGE)
    archives = [_rig("image", ROOT, "moescope:test"), _rig("image", home, "engine:test")]
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, HOME / "share")
        shutil.copytree(sysconfig.get_path("purelib"), HOME / "share/python", ignore=_LEFT_OUT, dirs_exist_ok=True)
        FakeNvml(HOME / "share/driver", gpus=2)
        shared = [shutil.move(archive, HOME / "share") for archive in archives]  # A disk is faster than `import`.
        cluster = Cluster(home)
        cluster.config = _rig("up")
        stack.callback(_rig, "down")
        for archive in shared:
            _rig("ssh", "ctr", "-n", "k8s.io", "images", "import", f"/share/{Path(archive).name}")
        yield cluster
