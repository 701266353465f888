"""Tells a step that compiles from one that hangs, by the code that the process's threads are in."""

import sys
from types import FrameType

# Files that are on a stack only while something is compiled or tuned, and not while the result runs.
_COMPILERS = (
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/torch/_inductor/runtime/benchmarking.py",
    "/torch/utils/cpp_extension.py",
    "/triton/compiler/",
    "/triton/runtime/build.py",
    "/triton/testing.py",
    "/flashinfer/jit/",
    "/tilelang/engine/",
    "/tvm_ffi/cpp/",
    "/deep_gemm_wrapper/compile_utils.py",
)


def is_compiling() -> bool:
    """It walks every thread's stack, so ask only about a step that is already long."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if any(part in frame.f_code.co_filename for part in _COMPILERS):
                return True
            frame = frame.f_back
    return False
