"""Writing to the terminal: results to stdout, everything else to stderr."""

import json
import re
import sys
from collections.abc import Mapping
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str, stream: TextIO | None = None) -> None:
    """A terminal gets control characters spelled out, so that text cannot command it. A pipe gets the exact text."""
    stream = stream or sys.stdout
    if stream.isatty():
        text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def note(text: str) -> None:
    write(text + "\n", sys.stderr)


def write_json(value: object) -> None:
    """Bytes become lists of numbers."""
    write(json.dumps(value, default=list, allow_nan=False) + "\n")


def write_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields))
    write("".join(f"{name:<{width}}  {value}\n" for name, value in fields.items()))
