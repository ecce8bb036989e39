"""CSV as spreadsheets and people write it."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from statistics import mode

from tokenloom.batch.lines import MAX_ROW_CHARACTERS, Line
from tokenloom.batch.rows import Reading, Unreadable
from tokenloom.errors import ArgumentError

HEADER_LINES = 50

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_STRAY_QUOTE = 'A quote opens a cell and does not close it. Put quotes around the whole cell, and double each " in it'


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter


def _split(line: Line, delimiter: str) -> _Header:
    names = next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))
    while names and not names[-1].strip():
        names.pop()
    if delimiter not in line.text:  # one column, so its commas need no quotes
        delimiter = _NO_DELIMITER
    return _Header(line.number, names, delimiter, f"{delimiter} " in line.text)


def _widest(line: Line, reading: Reading) -> _Header:
    splits = [_split(line, delimiter) for delimiter in _DELIMITERS]
    return max(
        splits,
        key=lambda each: (bool(reading.prompt_columns(each.names)), len(each.names), each.delimiter != _NO_DELIMITER),
    )


def _find_header(lines: list[Line], reading: Reading) -> _Header:
    """The first line that names the prompts' column, unless it is a title that has only that word."""
    splits = [split for line in lines if (split := _widest(line, reading)).names]
    if not splits:
        raise ArgumentError(f"The table has no header in its first {HEADER_LINES} lines")
    for header, following in zip(splits, [*splits[1:], None], strict=False):
        if not reading.prompt_columns(header.names):
            continue
        if not following or following.names == header.names or not reading.prompt_columns(following.names):
            return header
        if len(header.names) == 1:
            return following
        raise ArgumentError(f"Either line {header.line} or line {following.line} could be the header. Remove one")
    usual = mode(len(split.names) for split in splits)  # the error lists the names of the likeliest header
    return next(split for split in splits if len(split.names) >= usual)


class Table:
    """Iterating gives each row's line, and its fields or what is wrong with it."""

    def __init__(self, lines: Iterator[Line], reading: Reading) -> None:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        start = list(islice(lines, HEADER_LINES))
        self._header = _find_header(start, reading)
        self._lines = chain(start[self._header.line :], lines)
        self.names = self._header.names
        self._used = reading.used_columns(self.names)

    def __iter__(self) -> Iterator[tuple[int, object]]:
        width = len(self.names)
        for line, cells, problem in _records(self._lines, self._header):
            if not problem and any(cell.strip() for cell in cells[width:]):
                problem = (
                    f"The row has {len(cells)} cells and the header has {width}. "
                    f"Put quotes around a cell that contains {self._header.delimiter!r}"
                )
            named = zip(self.names, cells, strict=False)
            fields = {self._used[name]: cell for name, cell in named if name in self._used}
            if problem:  # which may have shifted all but the first cell
                trusted = len(cells) == width or self._used.get(self.names[0]) == "id"
                yield line, Unreadable(problem, fields.get("id") if trusted else None)
            elif any(cell.strip() for cell in cells) and (width == 1 or cells != self.names):  # joined files repeat it
                yield line, fields


def _records(lines: Iterable[Line], header: _Header) -> Iterator[tuple[int, list[str], str | None]]:
    """Cells, and any problem. After a stray quote it goes on from the next line, so that no other row is swallowed."""
    fresh, again, taken = iter(lines), deque[Line](), list[Line]()
    reader = partial(csv.reader, delimiter=header.delimiter, skipinitialspace=header.spaced)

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
