"""Keeps an engine busy while a test looks at it."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def repeating(work, pause):
    """Calls `work` again and again in a thread. What it raises is raised at the end."""
    stop = threading.Event()

    def loop():
        while not stop.wait(pause):
            work()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop)
        try:
            yield
        finally:
            stop.set()
            running.result()


def random_prompts(model, tokens=256):
    """Work for `repeating`: one forward pass of a transformers model."""
    import torch

    return torch.no_grad()(lambda: model(torch.randint(3, model.config.vocab_size, (4, tokens // 4)), use_cache=False))
