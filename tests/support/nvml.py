"""A fake NVML library that the real pynvml bindings load, with faults that can be switched while it runs.

    fake = FakeNvml(tmp_path, gpus=8)
    subprocess.Popen(["moescope", "agent"], env=os.environ | fake.env)
    fake.set(hang=1)            # every GPU
    fake.set(gpu=1, lost=1)     # one GPU

Faults: `hang`, `lost`, `mig` (utilisation is NotSupported), `error` (an NVML code for every call, such as 18 for a
version mismatch; it sticks until NVML is opened afresh), `xids` (how many so far) with `xid` (their number).
Values: `gpus`, `utilisation` (percent), `memory_used` (bytes, of 80 GiB), `milliwatts`, `temperature`, `throttle`
(NVML's bits), `ecc_corrected`, `ecc_uncorrected`, `pcie_kib`, `nvlinks` (active, of 18 at 25 GB/s), `nvlink_rate`
(bytes a second), `nvlink5`, `c2c_links` (of 45 GB/s), `c2c_mib` (received a second), `cuda` (the driver's
major version).
"""

import os
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

FIRST_INSTANCE = 100  # the number in the UUID of GPU 0's MIG instance


def uuid(index, kind="GPU"):
    return f"{kind}-00000000-0000-0000-0000-{index:012d}"


def build(directory):
    """Compiles libnvidia-ml.so.1 into `directory`, or skips the test."""
    if not shutil.which("gcc"):
        pytest.skip("missing: gcc")
    try:
        header = next(file.locate() for file in metadata.files("nvidia-nvml-dev") if file.name == "nvml.h")
    except metadata.PackageNotFoundError:
        pytest.skip("missing: nvidia-nvml-dev")
    library = Path(directory) / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("fake_nvml.c")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{library.name}", f"-I{header.parent}"]
    subprocess.run(["gcc", *flags, source, "-o", library], check=True)
    return library


class FakeNvml:
    def __init__(self, directory, library=None, **values):
        Path(directory).mkdir(parents=True, exist_ok=True)
        self.library = library or build(directory)
        self._file = Path(directory) / "nvml-state"
        self._values = {}
        self.env = {"LD_LIBRARY_PATH": str(self.library.parent), "FAKE_NVML_STATE": str(self._file)}
        self.set(**values)

    def set(self, gpu=None, **values):
        self._values |= {key if gpu is None else f"{key}.{gpu}": int(value) for key, value in values.items()}
        draft = self._file.with_suffix(".new")
        draft.write_text("".join(f"{key} {value}\n" for key, value in self._values.items()))
        os.replace(draft, self._file)
