"""CSV, as people save it: a layer x expert matrix, or `layer,expert,count` rows."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from moescope.errors import MoescopeError, within
from moescope.formats import load
from moescope.formats.recording import Hints, read_text
from moescope.routing.model import MAX_EXPERTS, MAX_LAYERS

Row = tuple[int, list[str]]  # line number, cells

_HEAD_ROWS = 20  # titles and the header are among these
_COLUMNS = {
    "layer": re.compile(r"(moe)?layers?(id|idx|index|no|num|number)?"),
    "expert": re.compile(r"(logical)?experts?(id|idx|index|no|num|number)?"),
    "count": re.compile(r"(logical|num|n)?(counts?|routes|tokens?|load|hits|value)(count)?"),
}
_NUMBER = re.compile(r"[-+]?([.,]?\d[\d.,'\s]*(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_NUMBERED = re.compile(r"[^\d#(\-\N{MINUS SIGN}][^\d]*(\d{1,9})\D*")  # L7, expert_7, model.layers.7.mlp
_COMMENT = re.compile(r"```|#(?!N/A|[A-Z/0]+[!?]|#+$)")  # but not a spreadsheet's error, such as #REF!
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,.'\s])\d{3})(?:\1\d{3})*")


def read(path: Path, given: Hints) -> load.Load:
    rows = _rows(read_text(path))
    head = list(islice(rows, _HEAD_ROWS))
    for at, (_, cells) in enumerate(head):
        if columns := _named_columns(cells):
            return _listed(chain(head[at + 1 :], rows), columns, len(cells), given)
    start = next((at for at, (_, cells) in enumerate(head) if _holds_numbers(cells)), None)
    if start is None:
        raise MoescopeError("no counts found; give a layer x expert matrix, or rows under `layer,expert,count`")
    header = None
    if _counts_up(head[start][1]):
        header, start = head[start], start + 1
    elif start and _heads(head[start - 1][1], head[start][1]):
        header = head[start - 1]
    if header is None and _looks_listed(head[start:]):
        return _listed(chain(head[start:], rows), [0, 1, 2], 3, given)
    return _matrix(header, [*head[start:], *islice(rows, MAX_LAYERS)], given)


def _rows(text: str) -> Iterator[Row]:
    """The rows that hold anything, without comments or the empty columns around a sheet's table."""
    sample = [line for line in text[: 1 << 20].splitlines() if line.strip() and line[0] != "#"][:_HEAD_ROWS]
    # A comma may be a decimal mark or part of a title, so any other separator that most lines have comes first.
    delimiter = next((mark for mark in "\t;|, " if sum(mark in line for line in sample) * 2 > len(sample)), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        filled = ((reader.line_num, cells) for cells in map(_trimmed, reader) if cells and not _is_comment(cells))
        head = list(islice(filled, _HEAD_ROWS))
        margin = min((next(at for at, cell in enumerate(cells) if cell) for _, cells in head), default=0)
        for line, cells in chain(head, filled):
            yield line, cells if any(cells[:margin]) else cells[margin:]
    except csv.Error as error:
        raise MoescopeError(f"line {reader.line_num}: not CSV ({error})") from None


def _is_comment(cells: list[str]) -> bool:
    """`numpy.savetxt` writes its header as a comment, which is kept."""
    return bool(_COMMENT.match(cells[0])) and not any(_names("layer", cell) for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    within("cells in a row", max(len(cells), 1), 2 * MAX_EXPERTS)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _names(what: str, cell: str) -> bool:
    return bool(_COLUMNS[what].fullmatch(re.sub(r"[\W_]", "", cell).lower()))


def _named_columns(cells: list[str]) -> list[int] | None:
    """Where the layer, the expert and the count are, if this is the header of a list."""
    if cells[-1].isdigit():
        return None
    found = [[at for at, cell in enumerate(cells) if _names(what, cell)] for what in _COLUMNS]
    if not (found[0] and found[1]):
        return None
    if any(len(places) != 1 for places in found):
        raise MoescopeError(f"the header must name one column each of layer, expert and count, not {cells!s:.100}")
    return [places[0] for places in found]


def _holds_numbers(cells: list[str]) -> bool:
    """Whether this is a row of counts, perhaps after a layer's name and perhaps with a mistake in it."""
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return numbers >= 2 or (numbers == 1 and len(cells) > 1 and bool(_NUMBER.fullmatch(cells[0])))


def _counts_up(cells: list[str]) -> bool:
    """Whether this is a header of bare expert numbers, as pandas writes."""
    if any(_names(what, cell) for cell in cells for what in ("layer", "expert")):
        return True
    numbers = [_number(cell) for cell in cells]
    if numbers[0] is None:
        return any(set(numbers[1:]) == set(range(first, first + len(cells) - 1)) for first in (0, 1))
    return len(cells) > 3 and numbers == list(range(len(cells)))


def _heads(above: list[str], cells: list[str]) -> bool:
    """Whether the row above the counts is their header. A title may have a comma or two, but is much shorter."""
    return len(above) >= max(len(cells) - 1, 2) or sum(_number(cell) is not None for cell in above) > 2


def _looks_listed(rows: list[Row]) -> bool:
    """Whether rows with no header are `layer,expert,count`: they start at expert 0 and 1 of one layer."""
    if len(rows) < 2 or any(len(cells) != 3 for _, cells in rows):
        return False
    (_, first), (_, second) = rows[:2]
    return first[0] == second[0] and (_number(first[1]), _number(second[1])) == (0, 1)


def _listed(rows: Iterable[Row], columns: list[int], width: int, given: Hints) -> load.Load:
    counts = np.zeros((MAX_LAYERS, MAX_EXPERTS))
    layers: set[int] = set()
    entries = experts = 0
    numbers = _Counts()
    for line, cells in rows:
        if not max(columns) < len(cells) <= width:
            raise MoescopeError(f"line {line} has {len(cells)} cells, but the header has {width}")
        if not cells[columns[0]].isdigit() and _named_columns(cells) == columns:
            continue  # The header again, where files were joined.
        layer = _index(cells[columns[0]], "layer", MAX_LAYERS, line)
        expert = _index(cells[columns[1]], "expert", given.experts or MAX_EXPERTS, line)
        counts[layer, expert] += numbers.read(cells[columns[2]], line)
        layers.add(layer)
        entries, experts = entries + 1, max(experts, expert + 1)
    within("rows of counts", entries, MAX_LAYERS * MAX_EXPERTS * 4)
    numbers.check()
    # A list that leaves out zeros may have left out the last experts.
    stated = given.experts or entries % (len(layers) * experts) == 0
    assumed = frozenset(() if stated else ("experts",))
    return load.of_counts(counts[: max(layers) + 1, : given.experts or experts], given, assumed)


def _matrix(header: Row | None, rows: list[Row], given: Hints) -> load.Load:
    within("rows of counts", len(rows), MAX_LAYERS)
    first_line, first = rows[0]
    if header:
        label, columns = _layout(*header, len(first))
        needed, width = max(label or 0, *columns) + 1, max(len(header[1]), max(columns) + 1)
    else:
        label = (
            0 if all(_NUMBERED.fullmatch(cells[0]) and not _NUMBER.fullmatch(cells[0]) for _, cells in rows) else None
        )
        needed = width = len(first)
        columns = list(range(label is not None, width))
    for line, cells in rows:
        if not needed <= len(cells) <= width:
            model = "the header" if header else f"line {first_line}"
            raise MoescopeError(f"ragged rows: line {line} has {len(cells)} cells, but {model} has {width}")
    numbers = _Counts()
    values = np.array([[numbers.read(cells[column], line) for column in columns] for line, cells in rows])
    numbers.check()
    if label is not None:
        layers = [_index(cells[label], "layer", MAX_LAYERS, line) for line, cells in rows]
    elif not header and len(rows) > 2 and (np.diff(values[:, 0]) == 1).all() and np.ptp(values.sum(axis=1)):
        raise MoescopeError("the first column may be layer numbers or counts; add a header such as `layer,0,1,...`")
    else:
        layers = list(range(len(rows)))
    if len(set(layers)) < len(rows):
        raise MoescopeError("a layer has more than one row; to add rows up, write them as `layer,expert,count`")
    counts = np.zeros((max(layers) + 1, len(columns)))
    counts[layers] = values
    return load.of_counts(counts, given)


def _layout(line: int, names: list[str], width: int) -> tuple[int | None, list[int]]:
    """The column of layer numbers, if any, and the experts' columns in order. Others, such as totals, are left out."""
    if _names("expert", names[0]) or all(re.match(r"l(ayer)?[\W_]*\d", name.lower()) for name in names[1:]):
        raise MoescopeError(f"line {line}: the columns are layers; transpose the table, so that each row is a layer")
    if len(names) == width - 1 and _number(names[0]) is not None:  # R writes no heading over the rows' names.
        names = ["", *names]
    numbers = {column: number for column, name in enumerate(names) if (number := _number(name)) is not None}
    label = next((column for column, name in enumerate(names) if _names("layer", name)), None if 0 in numbers else 0)
    # Experts may count from 1, unless another column could be expert 0's under a damaged heading.
    first = int(0 not in numbers.values() and len(numbers) + (label is not None) == len(names))
    if not numbers or sorted(numbers.values()) != list(range(first, first + len(numbers))):
        raise MoescopeError(f"line {line}: a header must number every expert once, as in `layer,0,1,...`")
    return label, sorted(numbers, key=numbers.__getitem__)


def _number(cell: str) -> int | None:
    """The number of a layer or an expert, written as `7`, `7.0`, `7e0` or `expert_7`."""
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        found = _NUMBERED.fullmatch(cell)
        return int(found[1]) if found else None
    return int(value) if value >= 0 and value.is_integer() else None


def _index(cell: str, what: str, limit: int, line: int) -> int:
    if (number := _number(cell)) is None:
        raise MoescopeError(f"line {line}: {cell!r:.40} is no {what} number; remove rows of totals and notes")
    if number >= limit:
        raise MoescopeError(f"line {line}: {what} {cell:.40} is beyond the limit of {limit - 1:,}")
    return number


class _Counts:
    """Reads counts in the ways that spreadsheets write them.

    `12.000` is 12 only if every count has decimals, and `12,000` is twelve thousand only if some count has none.
    """

    def __init__(self) -> None:
        self._plain = False
        self._doubtful: dict[str, tuple[int, str]] = {}  # by the mark before three digits

    def read(self, cell: str, line: int) -> float:
        if cell.isascii() and cell.isdigit():
            self._plain = True
            return float(cell)
        text = cell
        if grouped := _GROUPED.fullmatch(cell):
            mark = grouped[1]
            doubtful = cell.count(mark) == 1 and (mark == "." or cell.endswith(",000"))
            if doubtful:
                self._doubtful.setdefault(mark, (line, cell))
            self._plain |= not doubtful
            text = cell if doubtful and mark == "." else cell.replace(mark, "")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = np.nan
        if not (value >= 0 and value.is_integer()):
            raise MoescopeError(f"line {line}: the count {cell!r:.40} is not a whole number from 0 up, such as 1234")
        return value

    def check(self) -> None:
        if doubt := self._doubtful.get("." if self._plain else ","):
            raise MoescopeError("line {}: {!r} may be thousands or a decimal; save plain counts".format(*doubt))
