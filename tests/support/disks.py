"""A file system that is small enough to fill."""

import contextlib
import secrets
import subprocess

import pytest


@contextlib.contextmanager
def small_tmpfs(path, size="512k"):
    if subprocess.run(["mount", "-t", "tmpfs", f"-osize={size}", "tmpfs", path], capture_output=True).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill(path):
    with pytest.raises(OSError, match="No space"):
        (path / secrets.token_hex(4)).write_bytes(bytes(1 << 20))
