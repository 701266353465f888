"""What sampling the experts for the `checkpoint` label adds to each rank's load, at the size of DeepSeek-V3 in FP8."""

import itertools
import time

import psutil
import torch

from moescope.hook.fingerprint import ExpertSample

LAYERS, EXPERTS = range(3, 61), range(256)
TENSORS = {"weight": torch.zeros(2048, 7168, dtype=torch.float8_e4m3fn), "weight_scale_inv": torch.rand(16, 56)}


def main():
    sample, process = ExpertSample(), psutil.Process()
    names = list(itertools.product(LAYERS, EXPERTS, ("gate", "up", "down"), TENSORS))
    memory, started = process.memory_info().rss, time.process_time()
    for layer, expert, matrix, kind in names:
        sample.add(f"model.layers.{layer}.mlp.experts.{expert}.{matrix}_proj.{kind}", TENSORS[kind], torch.bfloat16)
    assert all(sample.total(layer, len(EXPERTS)) for layer in LAYERS)
    seconds, grown = time.process_time() - started, process.memory_info().rss - memory
    print(f"| Tensors | CPU time | Memory |\n|---|---|---|\n| {len(names):,} | {seconds:.1f} s | {grown >> 20} MiB |")


if __name__ == "__main__":
    main()
