"""The agent's advice, reworded for a file: most of its commands need a running engine."""

import re

# Each pattern and what takes its place, in order.
_REWORDINGS = (
    (r"run `moescope baseline reset`", "give this file as the `--baseline` from now on"),
    (r"`moescope check`", "`moescope check --checkpoint NAME --against GOOD_CHECK`"),
    (r"`rebalance plan`", "`rebalance plan FILE --devices N`"),
    (r" with `rebalance --[^`]*`", ""),
    (r" `rebalance --[^`]*` shows [^.]*\.", ""),
)


def for_a_file(advice: str) -> str:
    for pattern, replacement in _REWORDINGS:
        advice = re.sub(pattern, replacement, advice)
    return advice
