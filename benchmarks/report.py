"""`moescope report` on a long trace, beside streaming the same file through a chunked `numpy.bincount`.

Each runs as a process of its own, so the times include starting Python and the imports.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

LAYERS, EXPERTS, TOP_K = 58, 256, 8
POOL_TOKENS = 4096
ROUNDS = 3

# Chunks of 512 tokens stay in the CPU's cache, which makes this the fastest size as well as the size of a step.
BINCOUNT = """
import sys, zipfile
import numpy as np
with zipfile.ZipFile(sys.argv[1]) as archive, archive.open("ids.npy") as stream:
    experts = int(np.load(archive.open("num_experts.npy")))
    np.lib.format.read_magic(stream)
    (tokens, layers, k), _, dtype = np.lib.format.read_array_header_1_0(stream)
    bases, counts = np.repeat(np.arange(layers) * experts, k), np.zeros(layers * experts, np.int64)
    while chunk := stream.read(512 * layers * k * dtype.itemsize):
        counts += np.bincount((np.frombuffer(chunk, dtype).reshape(-1, layers * k) + bases).ravel(), None, len(counts))
assert counts.sum() == tokens * layers * k
"""


def write(path, tokens, compression, changing=False):
    """Tokens drawn from a pool whose load is as skewed as DeepSeek-V3's, saved as `numpy.savez` would.

    `changing` traffic has other hot experts every 16,384 tokens.
    """
    random = np.random.default_rng(0)
    skew = random.normal(0, 0.7, (LAYERS, EXPERTS))
    pool = np.empty((POOL_TOKENS, LAYERS, TOP_K), np.uint8)
    for layer in range(LAYERS):
        pool[:, layer] = np.argpartition(-skew[layer] - random.gumbel(size=(POOL_TOKENS, EXPERTS)), TOP_K)[:, :TOP_K]
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        with archive.open("num_experts.npy", "w") as member:
            np.save(member, EXPERTS)
        with archive.open("ids.npy", "w", force_zip64=True) as member:
            header = {"descr": "|u1", "fortran_order": False, "shape": (tokens, LAYERS, TOP_K)}
            np.lib.format.write_array_header_1_0(member, header)
            for start in range(0, tokens, POOL_TOKENS):
                if changing and start % (4 * POOL_TOKENS) == 0:
                    pool = random.permutation(EXPERTS).astype(np.uint8)[pool]
                member.write(pool[random.integers(POOL_TOKENS, size=min(POOL_TOKENS, tokens - start))].tobytes())


def cost(*arguments):
    """CPU seconds and peak MiB of a Python process."""
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, env=one_thread)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    print(f"{LAYERS} layers x {EXPERTS} experts, top-{TOP_K}, 512 tokens a step. CPU time, the best of {ROUNDS}.\n")
    print("| Tokens | File | `bincount`, s | `report`, s | Ratio | `report`, peak MiB |\n|---|---|---|---|---|---|")
    cases = (
        (100_000, "stored", zipfile.ZIP_STORED, False),
        (1_000_000, "stored", zipfile.ZIP_STORED, False),
        (1_000_000, "compressed", zipfile.ZIP_DEFLATED, False),
        (1_000_000, "stored, changing traffic", zipfile.ZIP_STORED, True),
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.npz")
        for tokens, kind, compression, changing in cases:
            write(path, tokens, compression, changing)
            rounds = [(cost("-c", BINCOUNT, path), cost("-m", "moescope", "report", path)) for _ in range(ROUNDS)]
            (peer, _), (ours, memory) = map(min, zip(*rounds, strict=True))
            print(f"| {tokens:,} | {kind} | {peer:.2f} | {ours:.2f} | {ours / peer:.2f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
