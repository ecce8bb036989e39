"""CSV as spreadsheets and people write it."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from statistics import mode
from typing import NamedTuple

from tokenloom.batch.lines import MAX_ROW_CHARACTERS, Line
from tokenloom.batch.rows import Reading, Unreadable
from tokenloom.errors import ArgumentError

HEADER_LINES = 50
DELIMITERS = ",;\t|"

_NO_DELIMITER = "\x1f"
_QUOTED = re.compile('"[^"]*"')
_STRAY_QUOTE = (
    'A cell starts with a quote and does not end with one. Put quotes around all of it, and double each " in it'
)


class _Layout(NamedTuple):
    delimiter: str
    spaced: bool  # a space follows each delimiter
    width: int  # with the empty cells at the end


@dataclass(frozen=True)
class _Header:
    """A record that may be the header. A cell may have line breaks."""

    line: int
    last_line: int
    names: list[str]
    layout: _Layout


def _split(lines: list[Line], delimiter: str) -> _Header:
    reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    try:
        names, count = next(records := reader((line.text for line in lines), strict=True)), records.line_num
    except csv.Error:
        names, count = next(reader([lines[0].text])), 1
    bare = _QUOTED.sub('""', "".join(line.text for line in lines[:count]))
    if delimiter not in bare:  # one column, so its commas need no quotes
        delimiter = _NO_DELIMITER
    layout = _Layout(delimiter, f"{delimiter} " in bare, len(names))
    while names and not names[-1].strip():
        names.pop()
    return _Header(lines[0].number, lines[count - 1].number, names, layout)


def _candidates(lines: list[Line], reading: Reading) -> Iterator[_Header]:
    def fit(each: _Header) -> tuple[bool, int, bool]:
        return bool(reading.prompt_columns(each.names)), len(each.names), each.layout.delimiter != _NO_DELIMITER

    done = 0
    while done < len(lines):
        best = max((_split(lines[done:], delimiter) for delimiter in DELIMITERS), key=fit)
        done = best.last_line
        if best.names:
            yield best


def _find_header(splits: list[_Header], reading: Reading) -> _Header:
    """The first that names the prompts' column. That word may also be in a title, or in a cell of another column."""
    if not splits:
        raise ArgumentError(f"The table has no header in its first {HEADER_LINES} lines")
    for above, header, below in zip([None, *splits], splits, [*splits[1:], None], strict=False):
        if not reading.prompt_columns(header.names):
            continue
        if above and _may_be_a_row(header, above, reading):
            raise _ambiguous(next(each for each in splits if each.layout == header.layout), header)
        if not below or below.layout == header.layout or not reading.prompt_columns(below.names):
            return header
        if len(header.names) == 1:
            return below
        raise _ambiguous(header, below)
    usual = mode(len(split.names) for split in splits)  # the error lists the names of the likeliest header
    return next(split for split in splits if len(split.names) >= usual)


def _may_be_a_row(header: _Header, above: _Header, reading: Reading) -> bool:
    """A spreadsheet pads a title to the table's width, but leaves the other cells empty."""
    in_a_table = above.layout == header.layout and len(above.names) > 1 and above.last_line + 1 == header.line
    return in_a_table and not all(map(reading.knows, header.names))


def _ambiguous(first: _Header, second: _Header) -> ArgumentError:
    return ArgumentError(
        f"Either line {first.line} or line {second.line} could be the header. Remove any title, and name the column "
        "that has the prompts with --column"
    )


class Table:
    """Iterating gives each row's line, and its fields or what is wrong with it."""

    def __init__(self, lines: Iterator[Line], reading: Reading) -> None:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        start = list(islice(lines, HEADER_LINES))
        splits = list(_candidates(start, reading))
        header = _find_header(splits, reading)
        self._layout, self._lines = header.layout, chain(start[header.last_line :], lines)
        self.names = header.names
        self.header_under_title = None if header is splits[0] else header.line
        self._used = reading.used_columns(self.names)

    def __iter__(self) -> Iterator[tuple[int, object]]:
        width = len(self.names)
        for line, cells, problem in _records(self._lines, self._layout):
            if not problem and any(cell.strip() for cell in cells[width:]):
                problem = (
                    f"The row has {len(cells)} cells and the header has {width}. "
                    f"Put quotes around a cell that contains {self._layout.delimiter!r}"
                )
            named = zip(self.names, cells, strict=False)
            fields = {self._used[name]: cell for name, cell in named if name in self._used}
            if problem:  # which may have shifted all but the first cell
                trusted = len(cells) == width or self._used.get(self.names[0]) == "id"
                yield line, Unreadable(problem, fields.get("id") if trusted else None)
            elif any(cell.strip() for cell in cells) and (width == 1 or cells != self.names):  # joined files repeat it
                yield line, fields


def _records(lines: Iterable[Line], layout: _Layout) -> Iterator[tuple[int, list[str], str | None]]:
    """Cells, and any problem. After a stray quote it goes on from the next line, so that no other row is swallowed."""
    fresh, again, taken = iter(lines), deque[Line](), list[Line]()
    reader = partial(csv.reader, delimiter=layout.delimiter, skipinitialspace=layout.spaced)

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(fresh, None)):
            taken.append(line)
            yield line.text

    while True:
        try:
            for cells in reader(feed(), strict=True):
                yield taken[0].number, cells, next((line.problem for line in taken if line.problem), None)
                taken.clear()
            return
        except csv.Error:
            yield taken[0].number, next(reader([taken[0].text[:10_000]])), taken[0].problem or _STRAY_QUOTE
            again.extendleft(reversed(taken[1:]))
            taken.clear()
