"""CSV, as people save it: a layer x expert matrix, or `layer,expert,count` rows."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from moescope.errors import MoescopeError
from moescope.routing.files import load
from moescope.routing.files.recording import Given, read_text, within
from moescope.routing.model import MAX_EXPERTS, MAX_LAYERS

Row = tuple[int, list[str]]  # line number, cells

_HEAD_ROWS = 20  # titles and the header are among these
_COLUMNS = {
    "layer": re.compile(r"(moe)?layers?(id|idx|index|no|num|number)?"),
    "expert": re.compile(r"(logical)?experts?(id|idx|index|no|num|number)?"),
    "count": re.compile(r"(logical|num|n)?(counts?|routes|tokens?|load|hits|value)(count)?"),
}
_NUMBER = re.compile(r"[-+]?([.,]?\d[\d.,'\s]*(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_NUMBERED = re.compile(r"\D*?(\d{1,9})([.,]0+)?\D*")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,.'\s])\d{3})(?:\1\d{3})*")


def read(path: Path, given: Given) -> load.Load:
    rows = _rows(read_text(path))
    head = list(islice(rows, _HEAD_ROWS))
    for at, (_, cells) in enumerate(head):
        if columns := _named_columns(cells):
            return _listed(chain(head[at + 1 :], rows), columns, len(cells), given)
    start = next((at for at, (_, cells) in enumerate(head) if _holds_numbers(cells)), None)
    if start is None:
        raise MoescopeError("no counts found; give a layer x expert matrix, or rows under `layer,expert,count`")
    if _counts_up(head[start][1]):
        start += 1
    # A title has one cell, and a header has one for each expert.
    header = head[start - 1] if start and sum(map(bool, head[start - 1][1])) > 1 else None
    if header and start < len(head) and len(header[1]) < len(head[start][1]) - 1:
        header = None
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
        filled = (
            (reader.line_num, cells)
            for cells in map(_trimmed, reader)
            if cells and not (cells[0].startswith("#") and not _named_columns(cells))
        )
        head = list(islice(filled, _HEAD_ROWS))
        margin = min((next(at for at, cell in enumerate(cells) if cell) for _, cells in head), default=0)
        for line, cells in chain(head, filled):
            yield line, cells if any(cells[:margin]) else cells[margin:]
    except csv.Error as error:
        raise MoescopeError(f"line {reader.line_num}: not CSV ({error})") from None


def _trimmed(cells: list[str]) -> list[str]:
    within("cells in a row", max(len(cells), 1), 2 * MAX_EXPERTS)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _named_columns(cells: list[str]) -> list[int] | None:
    """Where the layer, the expert and the count are, if this is the header of a list."""
    if cells[-1].isdigit():
        return None
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    found = [[at for at, name in enumerate(names) if pattern.fullmatch(name)] for pattern in _COLUMNS.values()]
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
    labelled = not _NUMBER.fullmatch(cells[0])
    if labelled and _NUMBERED.fullmatch(cells[0]):
        return False
    numbers = set(cells[labelled:])
    if labelled:
        return any(numbers == {str(first + n) for n in range(len(cells) - 1)} for first in (0, 1))
    return len(cells) > 3 and cells == [str(n) for n in range(len(cells))]


def _looks_listed(rows: list[Row]) -> bool:
    """Whether rows with no header are `layer,expert,count`: they start at expert 0 and 1 of one layer."""
    if len(rows) < 2 or any(len(cells) != 3 for _, cells in rows):
        return False
    (_, first), (_, second) = rows[:2]
    return first[0] == second[0] and (first[1], second[1]) == ("0", "1")


def _listed(rows: Iterable[Row], columns: list[int], width: int, given: Given) -> load.Load:
    counts = np.zeros((MAX_LAYERS, MAX_EXPERTS))
    layers: set[int] = set()
    entries = experts = 0
    numbers = _Counts()
    for line, cells in rows:
        if not max(columns) < len(cells) <= width:
            raise MoescopeError(f"line {line} has {len(cells)} cells, but the header has {width}")
        if _NUMBERED.fullmatch(cells[columns[0]]) is None and _named_columns(cells) == columns:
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


def _matrix(header: Row | None, rows: list[Row], given: Given) -> load.Load:
    within("rows of counts", len(rows), MAX_LAYERS)
    first_line, first = rows[0]
    width = len(first)
    for line, cells in rows:
        if len(cells) != width:
            raise MoescopeError(f"ragged rows: line {line} has {len(cells)} cells, but line {first_line} has {width}")
    names = header[1] if header else []
    if names and len(names) not in (width, width - 1):
        raise MoescopeError(f"ragged rows: the header has {len(names)} cells, but line {first_line} has {width}")
    if names:
        labelled = len(names) < width or not _NUMBERED.fullmatch(names[0])
    else:
        labelled = all(_NUMBERED.fullmatch(cells[0]) and not _NUMBER.fullmatch(cells[0]) for _, cells in rows)
    numbers = _Counts()
    values = np.array([[numbers.read(cell, line) for cell in cells[labelled:]] for line, cells in rows])
    numbers.check()
    if header:
        values = values[:, _expert_order(names[len(names) - values.shape[1] :], header[0])]
    elif not labelled and len(rows) > 2 and (np.diff(values[:, 0]) == 1).all() and np.ptp(values.sum(axis=1)):
        raise MoescopeError("the first column may be layer numbers or counts; add a header such as `layer,0,1,...`")
    layers = [_index(cells[0], "layer", MAX_LAYERS, line) for line, cells in rows] if labelled else range(len(rows))
    if len(set(layers)) < len(rows):
        raise MoescopeError("a layer has more than one row; to add rows up, write them as `layer,expert,count`")
    counts = np.zeros((max(layers) + 1, values.shape[1]))
    counts[layers] = values
    return load.of_counts(counts, given)


def _expert_order(names: list[str], line: int) -> list[int]:
    numbers = [_index(name, "expert", MAX_EXPERTS + 1, line) for name in names]
    if min(numbers) > 1 or sorted(numbers) != list(range(min(numbers), min(numbers) + len(numbers))):
        raise MoescopeError(f"line {line}: the header must name every expert once, from 0 up")
    return sorted(range(len(numbers)), key=numbers.__getitem__)


def _index(cell: str, what: str, limit: int, line: int) -> int:
    """The number in `7`, `7.0`, `L7` or `expert_7`."""
    found = _NUMBERED.fullmatch(cell)
    if not found or cell.startswith(("-", "\N{MINUS SIGN}", "(")):
        raise MoescopeError(f"line {line}: {cell!r:.40} is no {what} number; remove totals, notes and other columns")
    if int(found[1]) >= limit:
        raise MoescopeError(f"line {line}: {what} {found[1]} is beyond the limit of {limit - 1:,}")
    return int(found[1])


class _Counts:
    """Reads counts in the ways that spreadsheets write them. `1.000` is 1 only if no count lacks the decimals."""

    def __init__(self) -> None:
        self._plain = False
        self._doubtful: tuple[int, str] | None = None

    def read(self, cell: str, line: int) -> float:
        if cell.isascii() and cell.isdigit():
            self._plain = True
            return float(cell)
        text = cell
        if grouped := _GROUPED.fullmatch(cell):
            mark = grouped[1]
            if mark in ".," and cell.count(mark) == 1 and (mark == "." or cell.endswith("000")):
                self._doubtful = self._doubtful or (line, cell)
            else:
                self._plain, text = True, cell.replace(mark, "")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = np.nan
        if not (value >= 0 and value.is_integer()):
            raise MoescopeError(f"line {line}: the count {cell!r:.40} is not a whole number from 0 up, such as 1234")
        return value

    def check(self) -> None:
        if self._plain and self._doubtful:
            line, cell = self._doubtful
            raise MoescopeError(f"line {line}: {cell!r} may be thousands or a decimal; save counts without separators")
