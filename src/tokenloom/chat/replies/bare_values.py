"""Reads arguments whose strings have no JSON quotes, and reports them as JSON."""

from collections.abc import Sequence

from tokenloom.chat.json_text import as_json, parse_json
from tokenloom.chat.replies.json_values import json_in, unwrapped
from tokenloom.chat.replies.scanner import Reading, Scanner
from tokenloom.chat.replies.value_types import Expected


def typed_text(text: str, expected: Expected) -> str:
    """JSON for text that may be a string or another value. Where both are allowed, it is a string unless it is JSON."""
    value = json_in(text)
    if "string" not in expected.types:
        return (expected.types and unwrapped(text, expected)) or value or as_json(text)
    if value and not value.startswith('"') and expected.fits(parse_json(value)):
        return unwrapped(value, expected) or value
    return as_json(text)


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


def copy_typed(scan: Scanner, ends: Sequence[str], expected: Expected) -> Reading[bool]:
    """As `copy_string`, for a value that may be of another type. It is held back until it is whole."""
    text = yield from scan.take_until(ends)
    scan.at += len(end := (yield from scan.sees(*ends)))
    scan.emit("arguments", typed_text(text, expected) if end else text)
    return bool(end)
