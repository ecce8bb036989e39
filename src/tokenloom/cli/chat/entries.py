"""An entry is one message or command: a line, or several between two fences."""

import io
import re
import sys
from collections.abc import Iterator

from tokenloom.cli.piped import MAX_STDIN_BYTES
from tokenloom.errors import ArgumentError
from tokenloom.inputs.text_files import decode_lines

FENCE = '"""'


def is_open(entry: str) -> bool:
    """Whether an entry starts with a fence, alone or after /system, that no later line closes."""
    first, *rest = (line.rstrip() for line in entry.split("\n"))
    return bool(re.fullmatch(f"(/system +)?{FENCE}", first)) and FENCE not in rest


def unfenced(text: str) -> str:
    lines = text.rstrip().split("\n")
    return "\n".join(lines[1:-1]) if len(lines) > 1 and lines[0].rstrip() == lines[-1] == FENCE else text


def piped_entries(encoding: str | None) -> Iterator[str]:
    """Yields entries from standard input. It never reads ahead, so that a program can wait for each reply."""
    if sys.stdin is None:
        return
    data = sys.stdin.buffer
    assert isinstance(data, io.BufferedReader)
    lines, size = [], 0
    for line in decode_lines(data, "Standard input", encoding, limit=MAX_STDIN_BYTES + 1):
        size += len(line)
        if size > MAX_STDIN_BYTES:
            raise ArgumentError(f"A message on standard input is over the limit of {MAX_STDIN_BYTES:,} characters")
        lines.append(line.removesuffix("\n"))
        if line.rstrip() == FENCE if len(lines) > 1 else not is_open(lines[0]):
            yield "\n".join(lines)
            lines, size = [], 0
    if lines:
        raise ArgumentError(f"Standard input ended inside a message. Close it with a line of {FENCE}")
