"""Inputs that are copied to a temporary file as text, since a job reads its input several times."""

import contextlib
import csv
import gzip
import io
import json
import os
import re
import shutil
import stat
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from tokenloom.batch.cells import cell_text
from tokenloom.errors import ArgumentError, TokenloomError, literal
from tokenloom.inputs.sizes import format_bytes
from tokenloom.inputs.strict_json import parse_json
from tokenloom.inputs.text_files import decode_user_text
from tokenloom.system.files import raise_if_full

MAX_ARRAY_BYTES = 256_000_000
MAX_WORKBOOK_BYTES = 2_000_000_000  # unpacked
_SHEET_ROWS = 2**20


class Spool:
    """Makes the temporary files in `folder`, and leaves them to `stack` to close. `subject` names the input."""

    def __init__(self, folder: Path, subject: str, stack: contextlib.ExitStack) -> None:
        self._folder, self._subject, self._stack = folder, subject, stack

    def open(self, name: str | Path) -> BinaryIO:
        """Opens the input. A pipe is copied, and gzip is unpacked."""
        try:
            descriptor = os.dup(0) if name == "-" else os.open(name, os.O_RDONLY)
        except FileNotFoundError:
            raise ArgumentError(f"{self._subject} does not exist. Check the path") from None
        except OSError as error:
            raise ArgumentError(f"{self._subject} cannot be read: {error.strerror}") from None
        file: BinaryIO = self._stack.enter_context(open(descriptor, "rb", buffering=0))  # noqa: SIM115
        if not stat.S_ISREG(os.fstat(descriptor).st_mode) or file.tell():
            file = self._copy(file)
        start, _ = file.read(3), file.seek(0)
        try:
            return self._copy(gzip.GzipFile(fileobj=file)) if start == b"\x1f\x8b\x08" else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ArgumentError(f"{self._subject} is gzip that is damaged or cut off: {error}") from None

    def array_as_lines(self, file: BinaryIO, encoding: str | None) -> BinaryIO:
        """Turns a JSON array into JSON Lines, so that a row's line is its place in the array."""
        if os.fstat(file.fileno()).st_size > MAX_ARRAY_BYTES:
            raise ArgumentError(
                f"{self._subject} is a JSON array over the limit of {format_bytes(MAX_ARRAY_BYTES)}. Make it JSON "
                "Lines, as with `jq -c '.[]'`"
            )
        file.seek(0)
        items = parse_json(decode_user_text(file.read(), self._subject, encoding), self._subject, lenient=True)
        with self._new() as (copy, writer):
            writer.writelines(
                json.dumps({"prompt": it} if isinstance(it, str) else it).encode() + b"\n" for it in items
            )
        return copy

    def sheet_as_csv(self, file: BinaryIO, name: str | None) -> tuple[BinaryIO, list[str]]:
        """Turns a workbook's sheet into CSV. Also returns the names of the sheets, with that one first."""
        import openpyxl

        with (
            self._new() as (copy, writer),
            self._reading_a_workbook(),
            io.TextIOWrapper(writer, "utf-8", newline="") as text,
        ):
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK_BYTES:
                raise ArgumentError(
                    f"{self._subject} unpacks to over {format_bytes(MAX_WORKBOOK_BYTES)}. Save its sheet as CSV"
                )
            load = partial(openpyxl.load_workbook, file, read_only=True, keep_links=False)
            book, valueless = load(data_only=True), list[bool]()
            names = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible" or sheet.title == name]
            if name is not None and name not in names:
                raise ArgumentError(
                    literal(f"{self._subject} has no sheet {name!r}, only {', '.join(map(repr, names))}")
                )
            names.sort(key=lambda each: each != name)
            csv.writer(text, quoting=csv.QUOTE_ALL).writerows(_sheet_rows(book[names[0]], valueless))
            if valueless and (place := _uncalculated(book[names[0]], load()[names[0]])):
                raise ArgumentError(
                    f"{self._subject} has a formula in {place} that was never calculated. Open it in a spreadsheet "
                    "program, and save it"
                )
        return copy, names

    @contextlib.contextmanager
    def _reading_a_workbook(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
                yield
        except Exception as error:  # its reader can fail in any way
            if isinstance(error, TokenloomError | MemoryError) or getattr(error, "errno", None):
                raise
            raise ArgumentError(
                f"{self._subject} cannot be read as an .xlsx workbook ({literal(str(error)):.200}). Save it again as "
                "one, without a password, or as CSV"
            ) from None

    def _copy(self, source: Any) -> BinaryIO:
        with self._new() as (copy, writer):
            shutil.copyfileobj(source, writer)
        return copy

    @contextlib.contextmanager
    def _new(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """Yields a new file, and a buffered writer of it."""
        copy = self._stack.enter_context(tempfile.TemporaryFile(dir=self._folder, buffering=0))  # noqa: SIM115
        try:
            with open(copy.fileno(), "wb", closefd=False) as writer:
                yield copy, writer
        except OSError as error:
            raise_if_full(error, f"a copy of the input in {self._folder}")
            raise
        copy.seek(0)


def _shown(cell: Any) -> str:
    """A whole number keeps the zeros that its format puts before it, as in an id."""
    from openpyxl.utils.escape import unescape

    if type(cell.value) is int and cell.value >= 0 and re.fullmatch("0{2,40}", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return str(unescape(cell.value)) if isinstance(cell.value, str) else cell_text(cell.value)


def _lacks_a_value(cell: Any) -> bool:
    """Whether a cell is stored with no value, not even an empty text. It has a format or a formula."""
    return cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate")


def _uncalculated(values: Any, formulas: Any) -> str | None:
    """Names the first cell that has a formula and no value, from the two readings of one sheet."""
    formulas.reset_dimensions()
    pairs = zip(*(chain.from_iterable(sheet.iter_rows()) for sheet in (values, formulas)), strict=True)
    return next((cell.coordinate for cell, other in pairs if other.data_type == "f" and _lacks_a_value(cell)), None)


def _sheet_rows(sheet: Any, valueless: list[bool]) -> Iterator[list[str]]:
    """Yields the rows without the empty cells at their ends, and without the empty rows at the sheet's.

    `valueless` gets an entry if any cell may be a formula that was never calculated.
    """
    sheet.reset_dimensions()  # which some programs state wrongly
    blank = 0
    for index, row in enumerate(sheet.iter_rows()):
        if index >= _SHEET_ROWS:
            raise ValueError(f"it has over {_SHEET_ROWS:,} rows")
        cells = ["" if cell.value is None else _shown(cell) for cell in row]
        if not valueless and any(map(_lacks_a_value, row)):
            valueless.append(True)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield from [*[[]] * blank, cells]
        blank = 0 if cells else blank + 1
