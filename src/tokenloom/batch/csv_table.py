"""CSV as spreadsheets and people write it."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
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
_LINE_END = re.compile("\r\n?")
_SWALLOWING_QUOTE = (
    "A cell starts with a quote that swallows the rows up to line {}. Put quotes around all of the cell, and "
    'double each " in it. If those lines are one cell, use a workbook or JSON Lines'
)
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


class Record(NamedTuple):
    line: int
    number: int  # as a spreadsheet shows it
    cells: list[str]
    fields: object  # those that the job reads, or an UnreadableRow. None for a blank row or the header again


class CsvTable:
    """A CSV file, whose `lines` keep their own ends. Iterating gives the records under the header.

    If it `is_converted` from a workbook, its cells are sure to be in their columns. If it `is_old_job`, begun without
    checksums, its stray quotes are read as they were then, so that its stored results still match.
    """

    def __init__(self, lines: Iterator[Line], parser: RowParser, is_converted: bool, is_old_job: bool) -> None:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        start = list(islice(lines, HEADER_LINES))
        splits = list(_candidates(start, parser))
        header = _find_header(splits, parser)
        self._dialect, self._lines = header.dialect, chain(start[header.last_line :], lines)
        self._is_converted, self._is_old_job = is_converted, is_old_job
        self.delimiter = None if header.dialect.delimiter == _NO_DELIMITER else header.dialect.delimiter
        self.names, self.width = header.names, header.dialect.width
        above = (line.text for line in start[: header.line - 1])
        self.title = list(csv.reader(above, delimiter="," if is_converted else header.dialect.delimiter))
        self.header_under_title = None if header is splits[0] else header.line
        self._used = parser.used_columns(self.names)
        if is_converted:
            self._dialect = self._dialect._replace(delimiter=",")

    def __iter__(self) -> Iterator[Record]:
        width, found = len(self.names), _records(self._lines, self._dialect, self._is_old_job or self._is_converted)
        for number, (line, cells, problem) in enumerate(found, len(self.title) + 2):
            if not problem and not self._is_converted and self._overflows(cells):
                problem = (
                    f"The row has {len(cells)} cells and the header has {width}. "
                    f"Put quotes around a cell that contains {self._dialect.delimiter!r}"
                )
            named = zip(self.names, cells, strict=False)
            read = {self._used[name]: _LINE_END.sub("\n", cell) for name, cell in named if name in self._used}
            fields: object = read
            if problem:  # which may have shifted all but the first cell
                trusted = len(cells) == width or self._used.get(self.names[0]) == "id"
                fields = UnreadableRow(problem, _unquoted(read.get("id", "")) if trusted else None)
            elif not any(cell.strip() for cell in cells) or (
                width > 1 and cells == self.names
            ):  # joined files repeat it
                fields = None
            yield Record(number if self._is_converted else line, number, cells, fields)

    def _overflows(self, cells: list[str]) -> bool:
        """Whether a cell was cut in two. A spreadsheet gives every row the header's width, with any unnamed columns."""
        extra = cells[len(self.names) :]
        return any(map(str.strip, extra)) and (len(cells) != self.width or extra[0].startswith(" "))


def _unquoted(cell: str) -> str:
    return cell[1:-1] if _QUOTED.fullmatch(cell) else cell


def _swallows_rows(lines: list[Line], dialect: _Dialect) -> bool:
    """Whether each line of a record would be a row but for the quotes, as when two stray ones pair up."""
    texts, delimiter = [text for line in lines if (text := line.text.strip("\r\n")).strip()], dialect.delimiter
    if len(texts) < 2 or dialect.width < 2:
        return False
    firsts = [text.partition(delimiter)[0].strip('"') for text in texts if delimiter in text]
    ids = [int(first) for first in firsts if first.isdecimal() and len(first) < 19]
    if len(ids) == len(texts) and ids == list(range(ids[0], ids[0] + len(ids))):
        return True
    # Prose has them before a space, at a line's end and within numbers. A row may have the last two kinds as well.
    separator = re.escape(delimiter) + ("" if dialect.spaced else "(?! )")
    unlike_prose = rf"(?<!\d){separator}(?=.)|{separator}(?=\D)"
    return (
        (len(ids) == len(texts) or (not ids and (len(texts) - 1) * (dialect.width - 1) > 1))
        and all(len(re.split(separator, text)) == dialect.width for text in texts)
        and all(re.search(unlike_prose, text) for text in texts)
    )


def _records(lines: Iterable[Line], dialect: _Dialect, is_old_job: bool) -> Iterator[tuple[int, list[str], str | None]]:
    """Yields (line, cells, problem). After a stray quote it goes on from the next line, so no other row is lost."""
    fresh, again, taken = iter(lines), deque[Line](), list[Line]()
    reader = partial(csv.reader, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced)

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(fresh, None)):
            taken.append(line)
            yield line.text

    while True:
        with suppress(csv.Error):
            for cells in reader(feed(), strict=True):
                problem = next((line.problem for line in taken if line.problem), None)
                if len(taken) > 1 and not is_old_job and _swallows_rows(taken, dialect):
                    problem = _SWALLOWING_QUOTE.format(taken[-1].number)
                yield taken[0].number, cells, problem
                taken.clear()
            return
        split = partial(reader, quoting=csv.QUOTE_MINIMAL if is_old_job else csv.QUOTE_NONE)
        try:
            cells = next(split([taken[0].text[: 10_000 if is_old_job else None]]))
        except csv.Error:
            cells = ["?"]
        yield taken[0].number, cells, taken[0].problem or _STRAY_QUOTE
        again.extendleft(reversed(taken[1:]))
        taken.clear()
