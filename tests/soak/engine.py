"""A tiny real model under the hook. It appends one byte to its log before each pass, and rests while told to."""

import sys
import time
from pathlib import Path

import torch

import moescope
from tests.support.models import tiny_model

TOKENS = 64


def main(folder, log, rest, seconds):
    model, deadline = tiny_model("mixtral"), time.monotonic() + float(seconds)
    handle = moescope.attach(model, folder)
    with open(log, "ab", buffering=0) as passes, torch.no_grad():
        while time.monotonic() < deadline:
            if not Path(rest).exists():
                passes.write(b".")
                assert model(torch.randint(128, (4, TOKENS // 4))).logits.isfinite().all()
            time.sleep(0.02)
    handle.detach()


if __name__ == "__main__":
    main(*sys.argv[1:])
