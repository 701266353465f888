"""The one input of every check. A language model wrote it for this project, so no model has memorised it.

Saved checks hold its tokens, and compare only with checks of the same ones. So this text must never change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moescope.errors import MoescopeError

PROSE = (
    "The ferry had been late all week, so the baker on the island began to order her flour two days early. "
    "On Thursday a storm closed the harbour altogether. She counted what was left in the storeroom: 14 sacks of wheat, "
    '3 of rye and half a barrel of salt. "That will last until Monday," she told her nephew, "if nobody gets married." '
    "He laughed, because the mayor's daughter was getting married on Saturday, and the whole village knew it. "
    "Scientists who study such places say that small economies cope with shortages by sharing, "
    "and not by raising prices."
)
CODE = '''

def merge_ranges(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the ranges that overlap, and return them in order."""
    merged = []
    for start, stop in sorted(ranges):
        if stop < start:
            raise ValueError(f"bad range: {start} > {stop}")
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        else:
            merged.append((start, stop))
    return merged

'''
# No word follows from those before it, so the second time they can only be copied.
WORDS = (
    " lamp river seven butter cloud engine purple forest ticket winter mirror copper garden signal horse paper ocean"
    " button candle market silver window coffee planet bridge yellow doctor pocket mountain letter rubber island"
    " chair summer needle orange castle battery sugar tiger bottle circle village hammer cotton thunder library apple"
    " station blanket desert rocket kitchen shadow wheel honey valley camera stone music ladder tower green pepper"
)

_PART_TOKENS = 128  # of the prose and of the code, at most
_LIST_TOKENS = 64
_GENERATED = 12
MAX_TOKENS = 2 * (_PART_TOKENS + _LIST_TOKENS)


@dataclass(frozen=True)
class CheckInput:
    """Prose, code and the list of words twice. The model has to write the end of the second list itself."""

    prompt: list[int]
    answer: list[int]
    list_starts: int  # in the prompt
    copy_starts: int

    @classmethod
    def of(cls, encode: Callable[[str, bool], Sequence[int]]) -> "CheckInput":
        """`encode(text, first)` gives token ids, with the model's opening tokens if `first`."""
        text = [*encode(PROSE, True)[:_PART_TOKENS], *encode(CODE, False)[:_PART_TOKENS]]
        words = list(encode(WORDS, False)[:_LIST_TOKENS])
        if len(words) < 2 * _GENERATED:
            raise MoescopeError("the tokenizer finds too few tokens in the check's English text")
        prompt = text + words + words[:-_GENERATED]
        return cls(prompt, words[-_GENERATED:], len(text), len(text) + len(words))
