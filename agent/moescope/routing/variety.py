"""How varied the input is, without keeping it.

A prompt that repeats one token routes exactly like a collapsed router, and only the input tells the two apart.
"""

from __future__ import annotations

import numpy as np

from moescope.routing.steps import Array

RUN_TOKENS = 512


class Variety:
    """Marks each token that is the first of its kind in its run of RUN_TOKENS consecutive input tokens.

    Prose has one such token in two or three, and a repeated token has one in 512.
    """

    def __init__(self) -> None:
        self._run: Array = np.empty(0, np.int64)

    def firsts(self, token_ids: Array) -> Array:
        """token_ids [T], continuing the tokens of earlier calls -> bool [T]."""
        carried = len(self._run)
        ids = np.concatenate([self._run, token_ids])
        where = first_of_each((np.arange(len(ids)) // RUN_TOKENS << 32) + ids)
        first = np.zeros(len(ids), bool)
        first[where] = True
        self._run = ids[len(ids) - len(ids) % RUN_TOKENS :]
        return first[carried:]


def first_of_each(keys: Array) -> Array:
    """The row at which each key first appears, in the order of the keys. [T] -> [distinct keys]"""
    # np.unique gives the same through a stable sort, which takes several times as long.
    order = keys.argsort()
    ordered, starts = keys[order], np.ones(len(keys), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    return np.asarray(np.minimum.reduceat(order, starts.nonzero()[0]))
