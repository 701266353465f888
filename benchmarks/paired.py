"""Measures the hook's share of decode time by pairs of steps.

One engine generates the same greedy text twice. The hook is in on every other step, and the second time on the other
steps, so each pair of steps does the same work. The hook's background threads run during both, so they stand apart.
"""

import statistics
import threading
import time

STEPS = 8  # of decoding, in one generation
HEADING = (
    "| Batch | Tokens/s, off | Tokens/s, on | Loss, 95% interval | Background threads | Both | Pairs |\n"
    "|---|---|---|---|---|---|---|"
)


class Switch:
    """Takes the hook's wrappers, given as (object, method's name), out of a running engine, and puts them back."""

    def __init__(self, places):
        self._wrappers = [(vars(target), name, vars(target)[name]) for target, name in places]

    def set(self, on):
        for attributes, name, wrapper in self._wrappers:
            attributes.pop(name, None)
            attributes.update({name: wrapper} if on else {})

    def timed(self, step, parity):
        """Calls `step` once without the hook, then STEPS times. Returns their seconds, and the last result."""
        self.set(False)
        step()
        seconds = []
        for number in range(STEPS):
            self.set(number % 2 == parity)
            started = time.perf_counter()
            result = step()
            seconds.append(time.perf_counter() - started)
        return seconds, result


def background_seconds():
    threads = (thread for thread in threading.enumerate() if thread.name.startswith("moescope"))
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def compare(generate, batch, seconds):
    """A row under HEADING. `generate(prompts, parity)` gives the seconds of `Switch.timed`, and each row's tokens."""
    prompts = [[100 + at] for at in range(batch)]
    generate(prompts, 0)
    pairs, started, background = [], time.monotonic(), background_seconds()
    while not pairs or time.monotonic() < started + seconds:
        (first, tokens), (second, again) = (generate(prompts, parity) for parity in (0, 1))
        assert tokens == again
        pairs += [pair[:: -1 if step % 2 else 1] for step, pair in enumerate(zip(first, second, strict=True))]
        prompts = [text[-1:] for text in tokens]
    threads = (background_seconds() - background) / (time.monotonic() - started)
    on, off = map(statistics.mean, zip(*pairs, strict=True))
    # Whole generations are the samples, since the machine's noise outlasts a step.
    added = [statistics.mean(a - b for a, b in pairs[at : at + STEPS]) for at in range(0, len(pairs), STEPS)]
    margin = 2 * statistics.stdev(added) / len(added) ** 0.5 / on if len(added) > 1 else float("nan")
    loss = 1 - off / on
    costs = f"{loss:.2%} ± {margin:.2%} | {threads:.2%} | {loss + threads:.2%}"
    return f"| {batch} | {batch / off:.2f} | {batch / on:.2f} | {costs} | {len(pairs)} |"
