"""Reads arguments that are not written in JSON, and reports them as JSON."""

from collections.abc import Sequence

from tokenloom.replies.json_calls import as_json, parse_json
from tokenloom.replies.scanner import Reading, Scanner

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them


def json_in(text: str) -> str | None:
    """The text as JSON, if it is a value in JSON or one of Python's words."""
    text = _PYTHON.get(text.strip(), text.strip())
    return text if text == "null" or parse_json(text) is not None else None


def copy_string(scan: Scanner, ends: Sequence[str]) -> Reading[bool]:
    """Passes the end too. False if the reply stops before it."""
    scan.emit("arguments", '"')
    while not (end := (yield from scan.sees(*ends))):
        if not (character := (yield from scan.take())):
            return False
        scan.emit("arguments", as_json(character)[1:-1])
    scan.at += len(end)
    scan.emit("arguments", '"')
    return True
