"""CSV from pandas, NumPy, R or a spreadsheet: a layer x expert matrix, a list of counts, or a log of single routes."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from moescope.errors import MoescopeError, within
from moescope.formats.load import Load, of_counts
from moescope.formats.recording import SMALL_BYTES, Hints, check_text_size
from moescope.routing.model import MAX_EXPERTS, MAX_LAYERS

Row = tuple[int, list[str]]  # The line number and the cells.

_HEAD_ROWS = 20  # Titles and the header must be among this many first rows.
_FEW_COLUMNS = 8  # Models have this many experts or more, while a log has few columns and many rows.
_MAX_CELLS = 2 * MAX_EXPERTS  # A row may hold labels, totals and empty cells beside its counts.
_HEADING = re.compile(
    r"(?:(?P<layer>(moe)?layers?)|(?P<expert>(logical)?experts?))(?:id|idx|index|no|num|number)?"
    r"|(?P<count>(?!token$)(logical|num|n)?(counts?|routes|tokens?|load|hits|value)(count)?)"  # `token` numbers them
)
_NUMBER = re.compile(r"[-+]?([.,]?\d[\d.,'\s]*(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_NUMBERED = re.compile(r"[^\d#(\-\N{MINUS SIGN}][^\d]*(\d{1,9})\D*")  # L7, expert_7, model.layers.7.mlp
_COMMENT = re.compile(r"```|#(?!N/A|[A-Z/0]+[!?]|#+$)")  # A spreadsheet's error, such as #REF!, is no comment.
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3})*")


def read(path: Path, hints: Hints) -> Load:
    check_text_size(path)
    with path.open(encoding="utf-8-sig") as file:
        rows = _rows(file)
        head = list(islice(rows, _HEAD_ROWS))
        for at, (_, cells) in enumerate(head):
            if columns := _list_columns(cells):
                return _read_list(chain(head[at + 1 :], rows), columns, len(cells), hints)
        header, body = _split_header(head)
        if header is None and _is_bare_list([cells for _, cells in body]):
            return _read_list(chain(body, rows), [0, 1, 2], 3, hints)
        if header is None and _may_be_log([cells for _, cells in body]):
            raise MoescopeError(
                "each row may be a route or a layer's counts; add a header, such as `layer,expert` or `layer,0,1,...`"
            )
        return _read_matrix(header, body, rows, hints)


def _rows(file: IO[str]) -> Iterator[Row]:
    """The rows that hold anything, without comments or the empty columns to the left of a sheet's table."""
    sample = [line for line in file.read(SMALL_BYTES).splitlines() if line.strip() and line[0] != "#"][:_HEAD_ROWS]
    # A comma may be a decimal mark or part of a title, so any other separator that most lines have comes first.
    delimiter = next((mark for mark in "\t;|, " if sum(mark in line for line in sample) * 2 > len(sample)), ",")
    file.seek(0)
    reader = csv.reader(_lines(file), delimiter=delimiter, skipinitialspace=True)
    try:
        filled = ((reader.line_num, cells) for cells in map(_content, reader) if cells)
        head = list(islice(filled, _HEAD_ROWS))
        margin = min((next(at for at, cell in enumerate(cells) if cell) for _, cells in head), default=0)
        for line, cells in chain(head, filled):
            yield line, cells if any(cells[:margin]) else cells[margin:]
    except csv.Error as error:
        raise MoescopeError(f"line {reader.line_num}: not CSV ({error})") from None


def _lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(SMALL_BYTES + 1):
        if len(line) > SMALL_BYTES:
            raise MoescopeError(f"a line is beyond the limit of {SMALL_BYTES:,} characters")
        yield line


def _content(cells: list[str]) -> list[str]:
    """The cells up to the last that is filled. A comment has none, unless it is a header from `numpy.savetxt`."""
    within("cells in a row", len(cells) or 1, _MAX_CELLS)
    cells = list(map(str.strip, cells))
    while cells and not cells[-1]:
        cells.pop()
    return [] if cells and _COMMENT.match(cells[0]) and "layer" not in map(_heading, cells) else cells


def _heading(cell: str) -> str | None:
    """Which of "layer", "expert" and "count" a column with this heading holds."""
    found = _HEADING.fullmatch(re.sub(r"[\W_]", "", cell).lower())
    return found.lastgroup if found else None


def _list_columns(cells: list[str]) -> list[int] | None:
    """Where the layer, the expert and the count are, if this row is the header of a list. A log has no count."""
    if cells[-1].isdigit() or not {"layer", "expert"} <= set(headings := list(map(_heading, cells))):
        return None
    if any(headings.count(name) > 1 for name in _HEADING.groupindex):
        raise MoescopeError(f"the header may name only one column each of layer, expert and count, not {cells!s:.100}")
    return [headings.index(name) for name in _HEADING.groupindex if name in headings]


def _split_header(head: list[Row]) -> tuple[Row | None, list[Row]]:
    """A matrix's header, if it has one, and the rows of counts. Title rows are left out."""
    for at, (_, cells) in enumerate(head):
        numeric = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
        if sum(numeric) < 2 and not (numeric[0] and len(cells) > 1):
            continue
        if _numbers_the_experts(cells):
            return head[at], head[at + 1 :]
        # A title may have a comma or two, but is much shorter than a header.
        above = head[at - 1][1] if at else []
        is_header = len(above) >= max(len(cells) - 1, 2) or sum(_number(cell) is not None for cell in above) > 2
        return head[at - 1] if is_header else None, head[at:]
    raise MoescopeError("no counts found; give a layer x expert matrix, or rows under `layer,expert,count`")


def _numbers_the_experts(cells: list[str]) -> bool:
    """Whether a row of numbers is a header, such as `layer,0,1`, or pandas' `,0,1` and `0,1,2,3`."""
    if {"layer", "expert"} & set(map(_heading, cells)):
        return True
    numbers = list(map(_number, cells))
    if numbers[0] is None:
        return set(numbers[1:]) in (set(range(len(cells) - 1)), set(range(1, len(cells))))
    return len(cells) > 3 and numbers == list(range(len(cells)))


def _is_bare_list(rows: list[list[str]]) -> bool:
    """Whether rows with no header are `layer,expert,count`: they start with experts 0 and 1 of one layer."""
    three_columns = all(len(cells) == 3 for cells in rows)
    return three_columns and [_number(cells[1]) for cells in rows[:2]] == [0, 1] and rows[0][0] == rows[1][0]


def _may_be_log(rows: list[list[str]]) -> bool:
    """Whether rows with no header are too narrow and too unequal for a matrix, whose layers route the same tokens."""
    if len(rows) < _FEW_COLUMNS or len(rows[0]) >= _FEW_COLUMNS or not _NUMBER.fullmatch(rows[0][0]):
        return False
    sums = [total for cells in rows if (total := sum(_number(cell) or 0 for cell in cells))]
    return len(set(sums)) > 2  # A last layer may skip tokens, and so have a sum of its own.


def _read_list(rows: Iterable[Row], columns: list[int], width: int, hints: Hints) -> Load:
    counts, parser, layers = np.zeros((MAX_LAYERS, MAX_EXPERTS)), _CountParser(), set()
    entries = experts = 0
    is_log = len(columns) == 2
    for line, cells in rows:
        if not max(columns) < len(cells) <= width:
            raise MoescopeError(f"line {line} has {len(cells)} cells, but the header has {width}")
        if not cells[columns[0]].isdigit() and _list_columns(cells) == columns:
            continue  # The header repeats where files were joined.
        layer = _index(cells[columns[0]], "layer", MAX_LAYERS, line)
        expert = _index(cells[columns[1]], "expert", hints.experts or MAX_EXPERTS, line)
        counts[layer, expert] += 1 if is_log else parser.parse(cells[columns[2]], line)
        layers.add(layer)
        entries, experts = entries + 1, max(experts, expert + 1)
    if not entries:
        raise MoescopeError("it has no rows of counts")
    parser.refuse_ambiguity()
    # A list that leaves out zeros may have left out the last experts.
    complete = hints.experts or (not is_log and entries % (len(layers) * experts) == 0)
    counts = counts[: max(layers) + 1, : hints.experts or experts]
    load = of_counts(counts, hints, frozenset(() if complete else ("experts",)))
    if not is_log or width == len(columns):
        return load
    if np.ptp(counts[counts > 0]) == 0:
        raise MoescopeError("every expert has equally many rows, so this is no log of routes; name a column `count`")
    return replace(load, notes=("Each row was read as one route. If a column holds counts, name it `count`.",))


def _read_matrix(header: Row | None, first: list[Row], rest: Iterable[Row], hints: Hints) -> Load:
    if not first:
        raise MoescopeError("it has no rows of counts")
    width = len(first[0][1])
    if header:
        label, columns = _matrix_columns(*header, width)
        width = max(len(header[1]), max(columns) + 1)
    elif all(_NUMBERED.fullmatch(cells[0]) and not _NUMBER.fullmatch(cells[0]) for _, cells in first):
        label, columns = 0, list(range(1, width))
    else:
        label, columns = None, list(range(width))
    within("experts", len(columns), MAX_EXPERTS)
    counts, parser, layers = np.zeros((MAX_LAYERS, len(columns))), _CountParser(), list[int]()
    for row, (line, cells) in enumerate(chain(first, rest)):
        if not max(label or 0, *columns) < len(cells) <= width:
            raise MoescopeError(f"ragged rows: line {line} has {len(cells)} cells, but the table has {width} columns")
        layer = _index(str(row) if label is None else cells[label], "layer", MAX_LAYERS, line)
        if layer in layers:
            raise MoescopeError("a layer has more than one row; to add rows up, write them as `layer,expert,count`")
        layers.append(layer)
        counts[layer] = [parser.parse(cells[column], line) for column in columns]
    parser.refuse_ambiguity()
    counts = counts[: max(layers) + 1]
    # Every layer routes the same tokens, so equal sums show that a first column that counts up does hold counts.
    counts_up = not header and label is None and len(layers) > 2 and (np.diff(counts[:, 0]) == 1).all()
    if counts_up and np.ptp(counts.sum(axis=1)):
        raise MoescopeError("the first column may be layer numbers or counts; add a header such as `layer,0,1,...`")
    return of_counts(counts, hints)


def _matrix_columns(line: int, names: list[str], width: int) -> tuple[int | None, list[int]]:
    """The column of layer numbers, if any, and the experts' columns in order. Others, such as totals, are left out."""
    if _heading(names[0]) == "expert" or all(re.match(r"l(ayer)?[\W_]*\d", name.lower()) for name in names[1:]):
        raise MoescopeError(f"line {line}: the columns are layers; transpose the table, so that each row is a layer")
    if len(names) == width - 1 and _number(names[0]) is not None:  # R writes no heading over the rows' names.
        names = ["", *names]
    experts = {column: number for column, name in enumerate(names) if (number := _number(name)) is not None}
    label = next((at for at, name in enumerate(names) if _heading(name) == "layer"), None if 0 in experts else 0)
    # Experts may count from 1, unless another column could be expert 0's under a damaged heading.
    first = int(0 not in experts.values() and len(experts) + (label is not None) == len(names))
    if not experts or sorted(experts.values()) != list(range(first, first + len(experts))):
        raise MoescopeError(f"line {line}: a header must number every expert once, as in `layer,0,1,...`")
    return label, sorted(experts, key=experts.__getitem__)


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


class _CountParser:
    """Reads counts with decimals or with thousands marks, and remembers those that could be read either way.

    `12.000` is 12 only if every count has decimals, and `12,000` is twelve thousand only if some count has none.
    """

    def __init__(self) -> None:
        self._saw_integer = False
        self._ambiguous: dict[str, str] = {}  # The first such line and cell, for each mark.

    def parse(self, cell: str, line: int) -> float:
        if cell.isascii() and cell.isdigit():
            self._saw_integer = True
            return float(cell)
        text = cell
        if grouped := _THOUSANDS.fullmatch(cell):
            mark = grouped[1]
            ambiguous = cell.count(mark) == 1 and (mark == "." or cell.endswith(",000"))
            if ambiguous:
                self._ambiguous.setdefault(mark, f"line {line}: {cell!r}")
            self._saw_integer |= not ambiguous
            text = cell if ambiguous and mark == "." else cell.replace(mark, "")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = np.nan
        if not (value >= 0 and value.is_integer()):
            raise MoescopeError(f"line {line}: the count {cell!r:.40} is not a whole number from 0 up, such as 1234")
        return value

    def refuse_ambiguity(self) -> None:
        if place := self._ambiguous.get("." if self._saw_integer else ","):
            raise MoescopeError(f"{place} may be thousands or a decimal; save plain counts")
