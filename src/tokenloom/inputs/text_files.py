"""Text that a user hands over in a file or a pipe. This is the one place where its bytes become text."""

import io
import json
import os
import re
import reprlib
from collections.abc import Iterator

from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.inputs.sizes import format_bytes

MAX_TEXT_BYTES = 1_000_000_000
NAME_THE_ENCODING = "Name its encoding, such as <opt:encoding='windows-1252'>, or save it as UTF-8"
SAVE_AS_UTF8 = "Save it as UTF-8"

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # Python's codecs that read a byte-order mark
# UTF-16 with no mark can pass for UTF-8, as Russian does, or for the other byte order. Its line ends show the mistake.
_WIDE_LINE_END = re.compile(rb"[\r\n]\0(?!\0)")
_MISREAD = re.compile("[\0\u0a00]")  # a zero byte, or a newline with its bytes swapped, which is no character
_BLOCK_BYTES = 1 << 20
_LONGEST_SHOWN = 255


def check_encoding(name: str | None) -> str | None:
    """Refuses a name that is not one of Python's text encodings. None stands for Unicode."""
    if name is not None:
        try:
            io.TextIOWrapper(io.BytesIO(), checks.text("encoding", name))
        except (LookupError, ValueError):
            checks.refuse("encoding", name, "the name of a text encoding, such as windows-1252, gbk or utf-16-le")
    return name


def decode_lines(
    data: io.BufferedReader,
    subject: str,
    encoding: str | None = None,
    *,
    limit: int = -1,
    newline: str | None = None,
    errors: str = "strict",
    advice: str = NAME_THE_ENCODING,
) -> Iterator[str]:
    """Yields lines in pieces of at most `limit` characters, and closes `data`. `newline` and `errors` are `open`'s.

    The text is Unicode unless `encoding` is set, and a byte-order mark overrules that. Older code pages cannot be told
    apart, so none is ever guessed. `subject` begins the message of an error, and `advice` ends it.
    """
    unicode = json.detect_encoding(start := data.peek())
    encoding = encoding if encoding and unicode not in _MARKED else unicode
    if encoding == "utf-8" and _WIDE_LINE_END.search(start):
        raise _not_text(subject, advice)
    number = 1
    with io.TextIOWrapper(data, encoding, errors, newline) as text:
        try:
            while line := text.readline(limit):
                if number == 1 and _MISREAD.search(line):
                    raise _not_text(subject, advice)
                number += line.endswith("\n")
                yield line
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # it holds the block that was being read ahead
                number += len(re.findall(r"\r\n?|\n", error.object[: error.start].decode(error.encoding, "ignore")))
            name = encoding.upper().removesuffix("-SIG")
            advice = "It may be damaged or cut off" if unicode in _MARKED else advice
            raise ArgumentError(f"{subject} is not {name} at line {number}. {advice}") from None


def decode_user_text(data: bytes, subject: str, encoding: str | None = None, advice: str = NAME_THE_ENCODING) -> str:
    """Decodes a whole text, without a byte-order mark and with CRLF as LF."""
    lines = decode_lines(io.BufferedReader(io.BytesIO(data)), subject, encoding, newline="\n", advice=advice)
    if "\0" in (text := "".join(lines)):
        raise _not_text(subject, advice)
    return text.replace("\r\n", "\n")


def read_user_text(
    path: str | os.PathLike[str], what: str, encoding: str | None = None, advice: str = NAME_THE_ENCODING
) -> str:
    """Reads a text file or a pipe. `what` names it in errors, such as "calibration file"."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        checks.refuse(f"The {what}", path, "a path")
    name = os.fsdecode(path)
    subject, expanded = f"The {what} {name}", os.path.expanduser(name)
    if ("\n" in name or len(name) > _LONGEST_SHOWN) and not os.path.lexists(expanded):
        raise ArgumentError(f"The {what} {reprlib.repr(name)} does not exist. Give a file's path, not its text")
    try:
        data = _read(expanded, subject)
    except FileNotFoundError:
        raise ArgumentError(f"{subject} does not exist. Check the path") from None
    except OSError as error:
        if os.path.isdir(expanded):
            raise ArgumentError(f"{subject} is a folder. Name a text file") from None
        raise ArgumentError(f"{subject} cannot be read: {error.strerror}") from None
    text = decode_user_text(data, subject, encoding, advice)
    if not text or text.isspace():
        raise ArgumentError(f"{subject} is empty. Name a file with some text")
    return text


def _not_text(subject: str, advice: str) -> ArgumentError:
    return ArgumentError(
        f"{subject} is not text: it has zero bytes, so it is binary, or UTF-16 or UTF-32 without a byte-order mark. "
        f"{advice.replace('windows-1252', 'utf-16-le')}"
    )


def _read(path: str | os.PathLike[str], subject: str) -> bytes:
    data = io.BytesIO()
    with open(path, "rb") as file:
        stated = os.fstat(file.fileno()).st_size  # 0 for a pipe
        while max(stated, data.tell()) <= MAX_TEXT_BYTES:
            if not data.write(file.read(_BLOCK_BYTES)):
                return data.getvalue()
    raise ArgumentError(f"{subject} is over the limit of {format_bytes(MAX_TEXT_BYTES)}. Use a part of it")
