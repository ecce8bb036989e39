"""A job's input: its format, its identity and its rows. It is read as a stream, once to count and once to run."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from tokenloom.batch import parquet
from tokenloom.batch.cells import column_name, spells_a_chat
from tokenloom.batch.conversions import Spool
from tokenloom.batch.csv_table import DELIMITERS, CsvTable
from tokenloom.batch.lines import Line, read_lines
from tokenloom.batch.records import Row, UnreadableRow
from tokenloom.batch.row_parser import RowParser
from tokenloom.batch.spec import JobSpec
from tokenloom.errors import ArgumentError
from tokenloom.inputs.pictures import read_file, with_paths
from tokenloom.inputs.strict_json import parse_json

_SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    ".parquet": "parquet",
}
_SAMPLE_ROWS = 1000


class JobInput:
    """A job's rows. They come from a file, a pipe, a folder of Parquet files, or standard input."""

    def __init__(self, job: JobSpec, spool_folder: Path, has_checksums: bool) -> None:
        """A job that was begun without checksums also finds its rows as it did then."""
        self.parser, name = job.parser, job.input
        self.subject = "Standard input" if name == "-" else name
        self.columns: list[str] = []  # a table's
        self.sheets: list[str] = []  # a workbook's, with the one that is read first
        self.header_under_title: int | None = None  # its line
        self.total = 0
        self.spelled_chats = 0  # cells of the prompts' column that look like chats in JSON
        self.may_have_requests = False  # in OpenAI's form
        self._has_checksums, self._encoding = has_checksums, job.parser.encoding
        self._path = Path(name)
        self._parts = parquet.files_in(self._path) if name != "-" and self._path.is_dir() else []
        is_file = name != "-" and self._path.is_file() and not self._path.is_relative_to("/dev")
        self._folder = self._path if self._parts else self._path.parent if is_file else Path()
        with ExitStack() as stack:
            spool = Spool(spool_folder, self.subject, stack)
            self._file = spool.open(self._parts[0] if self._parts else name)
            self.format = job.format or self._guess_format()
            if self.format == "xlsx" and not self._parts:
                (self._file, self.sheets), self._encoding = spool.sheet_as_csv(self._file, job.sheet), None
            elif job.sheet is not None:
                raise ArgumentError(f"--sheet is for a workbook, and {self.subject} is read as {self.format}")
            elif self.format == "jsonl" and not self._parts and _is_array(self._start()):
                self._file, self._encoding = spool.array_as_lines(self._file, self._encoding), None
            self._stamps = self._stamp()
            self._check_format(chosen=job.format is not None)
            self._scan()
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def digest(self) -> str:
        whole = hashlib.sha256()
        for file in self._files():
            file.seek(0)
            while block := file.read(2**20):
                whole.update(block)
        return whole.hexdigest()

    def rows(self, wanted: Callable[[int], bool] = lambda index: True) -> Generator[Row, None, None]:
        """Yields the rows whose indices are `wanted`. Only one reading of the input may be under way at a time."""
        for index, (line, sheet_row, entry) in enumerate(self._entries()):
            if not wanted(index):
                continue
            fields = _parsed(entry) if isinstance(entry, str) else entry
            read = json.dumps([fields, self.parser.chat_cells], default=str).encode()
            row = self.parser.parse(index, line, fields, cells=self.format not in ("jsonl", "lines"))
            if self._has_checksums:
                row.sheet_row, row.checksum = sheet_row, hashlib.sha256(read).hexdigest()[:16]
            yield row

    def is_all_requests(self) -> bool:
        """Whether this is a file for OpenAI's Batch API. Its unreadable rows do not count."""
        objects = (fields for fields, _ in self.whole_rows() if isinstance(fields, dict))
        return self.may_have_requests and set(map(self.parser.is_openai, objects)) == {True}

    def csv_table(self) -> CsvTable | None:
        if self.format not in ("csv", "xlsx"):
            return None
        return CsvTable(self._all_lines(newline=""), self.parser, self.format == "xlsx", not self._has_checksums)

    def whole_rows(self) -> Iterator[tuple[object, str]]:
        """For what is no `csv_table`, yields all of each row's fields, and any line of text. A blank one has None."""
        if self.format == "parquet":
            yield from ((fields, "") for fields in self._parquet_rows(None))
            return
        for _, text, _ in self._all_lines():
            plain = text.removesuffix("\n")
            yield None if not text.strip() else _parsed(plain) if self.format == "jsonl" else {"prompt": plain}, plain

    def with_pictures(self, row: Row) -> Row:
        """Reads the files that a row's messages name, from the input's folder. No worker opens one."""
        try:
            row.prompt = with_paths(row.prompt, self._folder, read_file)
        except ArgumentError as error:
            row.error = str(error)
        return row

    def check_unchanged(self) -> None:
        if self._stamp() != self._stamps:
            raise ArgumentError(f"{self.subject} changed while the job was reading it. Put it back, and run again")

    def _scan(self) -> None:
        """Reads the whole input before any row is answered.

        A column holds chats if several of its cells do, and most, so that no one text can pass itself off as a chat.
        """
        column = column_name(self.parser.column or "prompt")
        for _, _, entry in self._entries():
            self.total += 1
            self.spelled_chats += isinstance(entry, dict) and spells_a_chat(entry.get(column))
            self.may_have_requests |= isinstance(entry, str) and '"url"' in entry
        if not self.total:
            raise ArgumentError(f"{self.subject} has no rows")
        if self.parser.column and self.spelled_chats > max(1, self.total / 2):
            self.parser = replace(self.parser, chat_cells=True)

    def check_row_options(self) -> None:
        """Refuses names that no row could have. JSON Lines has no header, and any row may be the first with a field."""
        if self.format == "lines" and self.parser.row_options:
            raise ArgumentError("--row-options names fields, and plain lines have none. Leave it out, or set --format")
        if self.columns:
            self.parser.check_row_options(self.columns)

    def _files(self) -> Iterator[BinaryIO]:
        yield self._file
        for path in self._parts[1:]:
            with path.open("rb") as file:
                yield file

    def _stamp(self) -> list[tuple[int, int]]:
        statuses = [os.fstat(self._file.fileno()), *map(os.stat, self._parts[1:])]
        return [(status.st_size, status.st_mtime_ns) for status in statuses]

    def _all_lines(self, newline: str | None = None) -> Iterator[Line]:
        return read_lines(self._file, self.subject, self._encoding, self.parser.strict_encoding, newline)

    def _start(self) -> list[str]:
        return [line.text.strip() for line in islice(self._lines(), 5)]

    def _lines(self) -> Iterator[Line]:
        return (line for line in self._all_lines() if line.text.strip())

    def _guess_format(self) -> str:
        suffix = Path(self._path.name.lower().removesuffix(".gz")).suffix
        if self._parts or suffix in _SUFFIXES:
            return "parquet" if self._parts else _SUFFIXES[suffix]
        self._file.seek(0)
        if (start := self._file.read(5)) == b"PAR1\x15" or start.startswith(b"PK\x03\x04"):
            return "xlsx" if start.startswith(b"PK") else "parquet"
        braced = any(re.match(r'\{|\[\s*($|\{\s*")', text) for text in self._start()[:1])
        if braced and (suffix != ".txt" or not self.parser.suits_plain_lines):
            return "jsonl"
        return "lines" if self.parser.suits_plain_lines else "csv"

    def _check_format(self, chosen: bool) -> None:
        """Refuses a file that would be misread as a whole."""
        if self._parts and self.format != "parquet":
            raise ArgumentError(f"{self.subject} is a folder, which only Parquet can be. Name a file")
        if self.format == "lines" and self.parser.template and not self.parser.suits_plain_lines:
            raise self.parser.no_prompts("column in plain lines", ["prompt"])
        if self.format == "lines" and self.parser.column is not None:
            raise ArgumentError("--column names a field, and plain lines have none. Leave it out, or set --format")
        start = [] if self.format == "parquet" else self._start()
        if not start and self.format != "parquet":
            raise ArgumentError(f"{self.subject} has no rows")
        if self.format == "jsonl" and start[0] == "{" and len(start) > 1 and start[1].startswith('"'):
            raise ArgumentError(
                f"{self.subject} is one JSON document, and no array. Put each row's object on a line of its own, as "
                "`jq -c .` does"
            )
        if self.format == "jsonl":
            self._check_for_prompts()
        for number, text in enumerate(start if self.format == "lines" and not chosen else []):
            if other := _looks_like(text, not number, self.parser):
                raise ArgumentError(
                    f"{self.subject} starts like {other.upper()}: {text!r:.80}. Give --format {other}, or "
                    f"--format lines for one {self.parser.noun} a line"
                )

    def _parquet_rows(self, parser: RowParser | None) -> Iterator[dict[str, object]]:
        names = [str(part) for part in self._parts] or [self.subject]
        headers = (parquet.column_names(*each) for each in zip(self._files(), names, strict=True))
        self.columns = list(dict.fromkeys(name for header in headers for name in header))
        for each in zip(self._files(), names, strict=True):
            yield from parquet.read_rows(*each, parser)

    def _entries(self) -> Iterator[tuple[int, int | None, object]]:
        """Yields each row's line and its number in a spreadsheet, with its fields, its JSON text or what is wrong."""
        if self.format == "parquet":
            yield from ((number, None, fields) for number, fields in enumerate(self._parquet_rows(self.parser), 1))
        elif table := self.csv_table():
            self.columns, self.header_under_title = table.names, table.header_under_title
            yield from ((each.line, each.number, each.fields) for each in table if each.fields is not None)
        else:
            for number, text, problem in self._lines():
                plain = text.removesuffix("\n")
                if problem:
                    fields = _parsed(plain) if self.format == "jsonl" else None
                    id = fields.get("id", fields.get("custom_id")) if isinstance(fields, dict) else None
                    yield number, None, UnreadableRow(problem, id)
                else:
                    yield number, None, plain if self.format == "jsonl" else {"prompt": plain}

    def _check_for_prompts(self) -> None:
        """Refuses JSON Lines whose objects all lack the prompts' field: the command is wrong, and not each row."""
        names: dict[str, None] = {}
        for line in islice(self._lines(), _SAMPLE_ROWS):
            if isinstance(fields := _parsed(line.text), dict):
                if self.parser.is_openai(fields) or self.parser.prompt_columns(fields):
                    return
                names |= dict.fromkeys(fields)
        if names:
            raise self.parser.no_prompts("field", names)


def _parsed(text: str) -> object:
    try:
        return parse_json(text, "The row")
    except ArgumentError as error:
        return UnreadableRow(str(error))


def _is_array(start: list[str]) -> bool:
    return "".join(start).startswith("[") and (len(start) == 1 or isinstance(_parsed(start[0]), UnreadableRow))


def _looks_like(text: str, first: bool, parser: RowParser) -> str | None:
    """Names the format that a line of supposedly plain text suggests. A CSV header need not be the `first`."""
    if first and (text in ("[", "{") or re.match(r'(\[\s*)?\{\s*"[^"]*"\s*:', text)):
        return "jsonl"
    for delimiter in DELIMITERS:
        cells = [cell.strip('" ') for cell in text.split(delimiter)]
        named = parser.prompt_columns(cells) or (len(cells) > 1 and cells[0].lower() == "id")
        if named and (first or len(cells) > 1) and all(len(cell.split()) <= 2 for cell in cells):
            return "csv"
    return None
