"""Text that a user hands over in a file or a pipe."""

import codecs
import os
import re
import reprlib
from typing import BinaryIO

from tokenloom import checks
from tokenloom.errors import ArgumentError
from tokenloom.units import format_bytes

MAX_TEXT_BYTES = 1_000_000_000

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
    (codecs.BOM_UTF8, "UTF-8"),
)
_SAMPLE_BYTES = 4096
_BLOCK_BYTES = 1 << 20
_LONGEST_SHOWN = 255
_NEVER_IN_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a]")


def read_user_text(path: str | os.PathLike[str], what: str) -> str:
    """The text of a file or pipe. `what` names it in errors, such as "calibration file"."""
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
    except IsADirectoryError:
        raise ArgumentError(f"{subject} is a folder. Name a text file") from None
    except OSError as error:
        raise ArgumentError(f"{subject} cannot be read: {error.strerror}") from None
    text = decode_user_text(data, subject)
    if not text or text.isspace():
        raise ArgumentError(f"{subject} is empty. Name a file with some text")
    return text


def decode_user_text(data: bytes | bytearray, subject: str) -> str:
    """Without a byte-order mark, and with CRLF as LF. `subject` begins the message of an error."""
    mark, encoding = _mark_and_encoding(data)
    binary = _not_text(subject)
    try:
        text = str(memoryview(data)[len(mark) :], encoding)
    except UnicodeDecodeError as error:
        if encoding == "UTF-8" and 0 in data:
            raise binary from None
        raise ArgumentError(
            f"{subject} is not {encoding} (byte {len(mark) + error.start}). Convert it to UTF-8"
        ) from None
    if "\0" in text:
        raise binary
    return text.replace("\r\n", "\n")


def stream_encoding(file: BinaryIO, subject: str) -> str:
    """Judged by the file's start. It is left just after any byte-order mark."""
    sample = file.read(_SAMPLE_BYTES)
    mark, encoding = _mark_and_encoding(sample)
    if encoding == "UTF-8" and 0 in sample.partition(b"\n")[0] + sample[:16]:
        raise _not_text(subject)
    file.seek(len(mark))
    return encoding


def _mark_and_encoding(data: bytes | bytearray) -> tuple[bytes, str]:
    return next((pair for pair in _MARKS if data.startswith(pair[0])), (b"", _unmarked_encoding(data)))


def _not_text(subject: str) -> ArgumentError:
    return ArgumentError(
        f"{subject} is not text: it has zero bytes, so it is binary, or UTF-16 or UTF-32 without a byte-order mark. "
        "Convert it to UTF-8"
    )


def _read(path: str | os.PathLike[str], subject: str) -> bytearray:
    data = bytearray()
    with open(path, "rb") as file:
        stated = os.fstat(file.fileno()).st_size  # 0 for a pipe
        while max(stated, len(data)) <= MAX_TEXT_BYTES:
            if not (block := file.read(_BLOCK_BYTES)):
                return data
            data += block
    raise ArgumentError(f"{subject} is over the limit of {format_bytes(MAX_TEXT_BYTES)}. Use a part of it")


def _unmarked_encoding(data: bytes | bytearray) -> str:
    """UTF-16 shows itself by its spaces and Latin letters, whose zero bytes all fall on one side."""
    sample = data[:_SAMPLE_BYTES]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if len(data) % 2 or max(even, odd) <= max(8 * min(even, odd), len(sample) // 32):
        return "UTF-8"
    encoding = "UTF-16-LE" if odd > even else "UTF-16-BE"
    return "UTF-8" if _NEVER_IN_TEXT.search(sample.decode(encoding, "ignore")) else encoding
