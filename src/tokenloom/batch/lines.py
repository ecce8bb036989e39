"""The lines of a text file, with whatever line ends it was saved."""

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from tokenloom.errors import ArgumentError
from tokenloom.inputs.text_files import decode_lines

MAX_ROW_CHARACTERS = 16_000_000

_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_TEXT = {
    b"PK\x03": "a workbook or a zip file. Give --format xlsx, or unpack it",
    b"\xd0\xcf\x11": "an old or encrypted workbook. Save it as .xlsx or CSV, without a password",
}


class Line(NamedTuple):
    number: int
    text: str  # with its newline, if it has one
    problem: str | None


def read_lines(file: BinaryIO, subject: str, encoding: str | None, strict: bool, newline: str | None) -> Iterator[Line]:
    """Yields a file's lines from its start. One that is too long or has a zero byte gets a `problem` of its own.

    Bytes that are not in the encoding are an error. Unless `strict`, they too are only their line's problem. `newline`
    is `open`'s.
    """
    with open(file.fileno(), "rb", closefd=False) as data:
        data.seek(0)
        if advice := _NOT_TEXT.get(data.read(3)):
            raise ArgumentError(f"{subject} is not text, but {advice}")
        data.seek(0)
        errors = "strict" if strict else "surrogateescape"
        pieces = decode_lines(data, subject, encoding, limit=MAX_ROW_CHARACTERS + 1, newline=newline, errors=errors)
        for number, line in enumerate(pieces, 1):
            if len(line) > MAX_ROW_CHARACTERS and not line.endswith(("\n", "\r")):
                next((rest for rest in pieces if rest.endswith(("\n", "\r"))), None)
                start = "[" if line.lstrip().startswith("[") else "?"  # a JSON array may be one line
                yield Line(number, f"{start}\n", f"The line is over the limit of {MAX_ROW_CHARACTERS:,} characters")
            elif "\0" in line:
                yield Line(number, line, "The line has a zero byte. The file may be damaged")
            elif _UNDECODED.search(line):
                yield Line(number, line, "The line is not UTF-8 text. Save the file as UTF-8")
            else:
                yield Line(number, line.removeprefix("\ufeff"), None)  # files that were joined have several
