"""A job's input: its format, its identity and its rows. It is read as a stream, once to count and once to run."""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from tokenloom.batch import parquet
from tokenloom.batch.cells import column_name, spells_a_chat
from tokenloom.batch.csv_table import DELIMITERS, CsvTable
from tokenloom.batch.lines import Line, read_lines
from tokenloom.batch.records import Row, UnreadableRow
from tokenloom.batch.row_parser import RowParser
from tokenloom.errors import ArgumentError
from tokenloom.inputs.pictures import read_file, with_paths
from tokenloom.inputs.strict_json import parse_json
from tokenloom.system.files import raise_if_full

_SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
}
_SAMPLE_ROWS = 1000


class JobInput:
    """A job's rows. `name` is a file, a pipe, a folder of Parquet files, or - for standard input."""

    def __init__(self, name: str, format: str | None, parser: RowParser, spool_folder: Path) -> None:
        self.parser = parser
        self.subject = "Standard input" if name == "-" else name
        self.columns: list[str] = []  # a table's
        self.header_under_title: int | None = None  # its line
        self.total = 0
        self.spelled_chats = 0  # cells of the prompts' column that look like chats in JSON
        self.may_have_requests = False  # in OpenAI's form
        self._path = Path(name)
        self._parts = parquet.files_in(self._path) if name != "-" and self._path.is_dir() else []
        is_file = name != "-" and self._path.is_file() and not self._path.is_relative_to("/dev")
        self._folder = self._path if self._parts else self._path.parent if is_file else Path()
        first = self._parts[0] if self._parts else name
        with contextlib.ExitStack() as self._stack:
            self._file = self._stack.enter_context(_opened(first, self.subject, spool_folder))
            self._stamps = self._stamp()
            self.format = format or self._guess_format()
            self._check_format(chosen=format is not None)
            self._scan()
            self._stack = self._stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def digest(self) -> str:
        whole = hashlib.sha256()
        for file in self._files():
            file.seek(0)
            while block := file.read(2**20):
                whole.update(block)
        return whole.hexdigest()

    def rows(self) -> Generator[Row, None, None]:
        for index, (line, entry) in enumerate(self._entries()):
            if isinstance(entry, str):
                entry = _parsed(entry)
            yield self.parser.parse(index, line, entry, cells=self.format in ("csv", "parquet"))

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
        for _, entry in self._entries():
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

    def _all_lines(self) -> Iterator[Line]:
        return read_lines(self._file, self.subject, self.parser.encoding, self.parser.strict_encoding)

    def _lines(self) -> Iterator[Line]:
        return (line for line in self._all_lines() if line.text.strip())

    def _guess_format(self) -> str:
        suffix = self._path.suffix.lower()
        if self._parts or suffix in _SUFFIXES:
            return "parquet" if self._parts else _SUFFIXES[suffix]
        self._file.seek(0)
        if self._file.read(5) == b"PAR1\x15":
            return "parquet"
        braced = any(line.text.lstrip().startswith("{") for line in islice(self._lines(), 1))
        if braced and (suffix != ".txt" or self.parser.column is not None):
            return "jsonl"
        return "lines" if self.parser.column is None else "csv"

    def _check_format(self, chosen: bool) -> None:
        """Refuses a file that would be misread as a whole."""
        if self._parts and self.format != "parquet":
            raise ArgumentError(f"{self.subject} is a folder, which only Parquet can be. Name a file")
        if self.format == "lines" and self.parser.column is not None:
            raise ArgumentError("--column names a field, and plain lines have none. Leave it out, or set --format")
        start = [] if self.format == "parquet" else [line.text.strip() for line in islice(self._lines(), 5)]
        if not start and self.format != "parquet":
            raise ArgumentError(f"{self.subject} has no rows")
        if self.format == "jsonl" and _is_one_document(start):
            raise ArgumentError(
                f"{self.subject} is one JSON document. Put each row's object on a line of its own: `jq -c '.[]'` does "
                "that for a list, and `jq -c .` for indented objects"
            )
        if self.format == "jsonl":
            self._check_for_prompts()
        for number, text in enumerate(start if self.format == "lines" and not chosen else []):
            if other := _looks_like(text, not number, self.parser):
                raise ArgumentError(
                    f"{self.subject} starts like {other.upper()}: {text!r:.80}. Give --format {other}, or "
                    f"--format lines for one {self.parser.noun} a line"
                )

    def _entries(self) -> Iterator[tuple[int, object]]:
        """Yields each row's line number, with its fields, its JSON text or what is wrong."""
        if self.format == "parquet":
            names = [str(part) for part in self._parts] or [self.subject]
            headers = (parquet.column_names(*each) for each in zip(self._files(), names, strict=True))
            self.columns = list(dict.fromkeys(name for header in headers for name in header))
            tables = (parquet.read_rows(*each, self.parser) for each in zip(self._files(), names, strict=True))
            yield from enumerate((fields for table in tables for fields in table), 1)
        elif self.format == "csv":
            table = CsvTable(self._all_lines(), self.parser)
            self.columns, self.header_under_title = table.names, table.header_under_title
            yield from table
        else:
            for number, text, problem in self._lines():
                plain = text.removesuffix("\n")
                if problem:
                    fields = _parsed(plain) if self.format == "jsonl" else None
                    id = fields.get("id", fields.get("custom_id")) if isinstance(fields, dict) else None
                    yield number, UnreadableRow(problem, id)
                else:
                    yield number, plain if self.format == "jsonl" else {"prompt": plain}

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


@contextlib.contextmanager
def _opened(name: str | Path, subject: str, spool_folder: Path) -> Iterator[BinaryIO]:
    """Opens the input. What cannot be read twice, such as a pipe, is copied to a temporary file."""
    try:
        descriptor = os.dup(0) if name == "-" else os.open(name, os.O_RDONLY)
    except FileNotFoundError:
        raise ArgumentError(f"{subject} does not exist. Check the path") from None
    except OSError as error:
        raise ArgumentError(f"{subject} cannot be read: {error.strerror}") from None
    with open(descriptor, "rb", buffering=0) as file:
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and not file.tell():
            yield file
            return
        with tempfile.TemporaryFile(dir=spool_folder, buffering=0) as copy:
            try:
                with open(copy.fileno(), "wb", closefd=False) as writer:
                    shutil.copyfileobj(file, writer)
            except OSError as error:
                raise_if_full(error, f"a copy of the input in {spool_folder}")
                raise
            yield copy


def _parsed(text: str) -> object:
    try:
        return parse_json(text, "The row")
    except ArgumentError as error:
        return UnreadableRow(str(error))


def _is_one_document(start: list[str]) -> bool:
    if start[0].startswith("["):
        return len(start) == 1 or isinstance(_parsed(start[0]), UnreadableRow)
    return start[0] == "{" and len(start) > 1 and start[1].startswith('"')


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
