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
from tokenloom.batch.records import UnreadableRow
from tokenloom.batch.row_parser import RowParser
from tokenloom.errors import ArgumentError

HEADER_LINES = 50
DELIMITERS = ",;\t|"

_NO_DELIMITER = "\x1f"
_QUOTED = re.compile('"[^"]*"')
_STRAY_QUOTE = (
    'A cell starts with a quote and does not end with one. Put quotes around all of it, and double each " in it'
)


class _Dialect(NamedTuple):
    delimiter: str
    spaced: bool  # a space follows each delimiter
    width: int  # with the empty cells at the end


@dataclass(frozen=True)
class _Header:
    """A record that may be the header. A cell may have line breaks."""

    line: int
    last_line: int
    names: list[str]
    dialect: _Dialect


def _split(lines: list[Line], delimiter: str) -> _Header:
    reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    try:
        names, count = next(records := reader((line.text for line in lines), strict=True)), records.line_num
    except csv.Error:
        names, count = next(reader([lines[0].text])), 1
    bare = _QUOTED.sub('""', "".join(line.text for line in lines[:count]))
    if delimiter not in bare:  # one column, so its commas need no quotes
        delimiter = _NO_DELIMITER
    dialect = _Dialect(delimiter, f"{delimiter} " in bare, len(names))
    while names and not names[-1].strip():
        names.pop()
    return _Header(lines[0].number, lines[count - 1].number, names, dialect)


def _candidates(lines: list[Line], parser: RowParser) -> Iterator[_Header]:
    def fit(each: _Header) -> tuple[bool, int, bool]:
        return bool(parser.prompt_columns(each.names)), len(each.names), each.dialect.delimiter != _NO_DELIMITER

    done = 0
    while done < len(lines):
        best = max((_split(lines[done:], delimiter) for delimiter in DELIMITERS), key=fit)
        done = best.last_line
        if best.names:
            yield best


def _find_header(splits: list[_Header], parser: RowParser) -> _Header:
    """Finds the first record that names the prompts' column, which a title or another column's cell may also do."""
    if not splits:
        raise ArgumentError(f"The table has no header in its first {HEADER_LINES} lines")
    for above, header, below in zip([None, *splits], splits, [*splits[1:], None], strict=False):
        if not parser.prompt_columns(header.names):
            continue
        if above and _may_be_a_row(header, above, parser):
            raise _ambiguous(next(each for each in splits if each.dialect == header.dialect), header)
        if not below or below.dialect == header.dialect or not parser.prompt_columns(below.names):
            return header
        if len(header.names) == 1:
            return below
        raise _ambiguous(header, below)
    usual = mode(len(split.names) for split in splits)  # the error lists the names of the likeliest header
    return next(split for split in splits if len(split.names) >= usual)


def _may_be_a_row(header: _Header, above: _Header, parser: RowParser) -> bool:
    """Whether `header` may be a row under `above`. A padded title differs: its other cells are empty."""
    in_a_table = above.dialect == header.dialect and len(above.names) > 1 and above.last_line + 1 == header.line
    return in_a_table and not all(map(parser.knows, header.names))


def _ambiguous(first: _Header, second: _Header) -> ArgumentError:
    return ArgumentError(
        f"Either line {first.line} or line {second.line} could be the header. Remove any title, and name the column "
        "that has the prompts with --column"
    )


class CsvTable:
    """A CSV file. Iterating gives each row's line number, and its fields or what is wrong with it."""

    def __init__(self, lines: Iterator[Line], parser: RowParser) -> None:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        start = list(islice(lines, HEADER_LINES))
        splits = list(_candidates(start, parser))
        header = _find_header(splits, parser)
        self._dialect, self._lines = header.dialect, chain(start[header.last_line :], lines)
        self.names = header.names
        self.header_under_title = None if header is splits[0] else header.line
        self._used = parser.used_columns(self.names)

    def __iter__(self) -> Iterator[tuple[int, object]]:
        width = len(self.names)
        for line, cells, problem in _records(self._lines, self._dialect):
            if not problem and any(cell.strip() for cell in cells[width:]):
                problem = (
                    f"The row has {len(cells)} cells and the header has {width}. "
                    f"Put quotes around a cell that contains {self._dialect.delimiter!r}"
                )
            named = zip(self.names, cells, strict=False)
            fields = {self._used[name]: cell for name, cell in named if name in self._used}
            if problem:  # which may have shifted all but the first cell
                trusted = len(cells) == width or self._used.get(self.names[0]) == "id"
                yield line, UnreadableRow(problem, fields.get("id") if trusted else None)
            elif any(cell.strip() for cell in cells) and (width == 1 or cells != self.names):  # joined files repeat it
                yield line, fields


def _records(lines: Iterable[Line], dialect: _Dialect) -> Iterator[tuple[int, list[str], str | None]]:
    """Yields (line, cells, problem). After a stray quote it goes on from the next line, so no other row is lost."""
    fresh, again, taken = iter(lines), deque[Line](), list[Line]()
    reader = partial(csv.reader, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced)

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
