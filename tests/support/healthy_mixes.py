"""Long streams of healthy routing whose traffic changes abruptly, and the warnings that they raise."""

from tests.support.traffic import cycled, history, joined

LOOPS = (1, 3, 12, 50)  # words; a loop of one is a repeated token


def synthetic_mix(router, tokens, random, *, loops=True):
    """Twelve kinds of traffic. One part in five loops, and one in twelve has a repeated token between its own."""
    parts = []
    while sum(map(len, parts)) < tokens:
        size, kind = random.choice([512, 2048, 4096, 8192]), random.integers(12)
        loop = random.choice(LOOPS) if loops and random.random() < 1 / 5 else None
        part = router.traffic(size, kind, random.choice([100, 512, 2048]), loop=loop)
        if loops and random.random() < 1 / 12:
            part = (part + router.traffic(size, loop=1))[random.permutation(2 * size)]
        parts.append(part)
    return joined(parts)


def real_mix(streams, tokens, random):
    """Pieces of one to eight prompts of the streams, in any order."""
    parts = []
    while sum(map(len, parts)) < tokens:
        stream = streams[random.integers(len(streams))]
        parts.append(cycled(stream, random.choice([512, 1024, 2048, 4096]), 512 * random.integers(8)))
    return joined(parts)


def false_warnings(stream, block=256, **options):
    """One verdict for each time that a warning was raised."""
    return list({(own.condition, own.detected): own for _, own in history(stream, block, **options)}.values())
