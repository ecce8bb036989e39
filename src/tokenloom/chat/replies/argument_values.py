"""Reads a call's values, written in JSON, nearly so or bare, and emits them as JSON in the schema's types.

Whatever already fits is passed on as it was written, and as soon as it arrives.
"""

import re
from collections.abc import Sequence

from tokenloom.chat.call_text import as_json, parse_string
from tokenloom.chat.replies.scanner import Parser, ReplyBuffer, Scanner
from tokenloom.chat.replies.value_types import ValueCursor, ValueSchema
from tokenloom.inputs.strict_json import json_or_none

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
_CONTAINERS = {"{": "object", "[": "array"}
_QUOTES = "\"'"
_HEX_DIGITS = {"x": 2, "U": 8}  # after the escapes that JSON lacks
_CODE_POINT = re.compile(r"x[\da-fA-F]{2}|U(?!0000[dD][89a-fA-F])00(0[\da-fA-F]|10)[\da-fA-F]{4}", re.ASCII)
_MOST_WRAPPINGS = 4  # of a value in a string in a string


def _json_in(text: str) -> str | None:
    """Returns the text as JSON if it is a JSON value or one of Python's constants, and otherwise None."""
    text = _PYTHON.get(text.strip(), text.strip())
    return text if text == "null" or json_or_none(text) is not None else None


def skip_value(scan: Scanner, markers: Sequence[str]) -> Parser[str]:
    """Takes a string, object or list, to where its brackets balance. A marker outside a string ends it early."""
    start, depth = scan.at, 0
    while not (yield from scan.sees(*markers)) and (character := (yield from scan.peek())):
        if character in _QUOTES:
            yield from _read_string(scan, emit=False)
        else:
            depth += (character in "{[") - (character in "}]")
            scan.at += 1
        if depth <= 0:
            break
    return scan.since(start)


def read_python_escape(scan: Scanner) -> Parser[str]:
    """Reads what follows a backslash in one of Python's strings, and returns the escape as JSON would have it."""
    letter, start, digits = (yield from scan.take()), scan.at, ""
    for _ in range(_HEX_DIGITS.get(letter, 0)):
        digits += yield from scan.take()
    if _CODE_POINT.fullmatch(letter + digits):
        return as_json(chr(int(digits, 16)))[1:-1]
    scan.at = start
    if letter in '"\\bfnrtu':
        return f"\\{letter}"
    return letter if letter == "'" else as_json(f"\\{letter}")[1:-1]


def _read_string(scan: Scanner, emit: bool) -> Parser[str]:
    """Reads a string in either kind of quotes, and returns it as JSON. Raw line breaks and tabs are escaped."""
    quote, parts = (yield from scan.take()), ['"']
    while True:
        if emit:
            scan.emit("arguments", parts[-1])
        if quote == "" or not (character := (yield from scan.take())):
            return "".join(parts)
        if character == "\\" and quote == "'":
            parts.append((yield from read_python_escape(scan)))
        elif character == "\\":
            escaped = yield from scan.take()
            parts.append("'" if escaped == "'" else character + escaped)
        elif character == quote:
            parts.append('"')
            quote = ""
        else:
            parts.append(as_json(character)[1:-1])


def copy_value(scan: Scanner, markers: Sequence[str], expected: ValueSchema, wrappings: int = 0) -> Parser[None]:
    """Emits an object or a list as arguments, to where its brackets balance or a marker stands outside a string."""
    cursor = ValueCursor(expected)
    while not (yield from scan.sees(*markers)) and (character := (yield from scan.peek())):
        if character.isspace():
            scan.emit("arguments", (yield from scan.take()))
        elif character in _CONTAINERS and _wants_text(cursor.expected, _CONTAINERS[character]):
            text = yield from skip_value(scan, markers)
            scan.emit("arguments", as_json(text) if (yield from scan.peek()) else text)
        elif character in "{}[],:":
            cursor.take((yield from scan.take()))
            scan.emit("arguments", character)
        elif character not in _QUOTES:
            word = (yield from scan.take_until([*markers, *"{}[],:\n"])).rstrip()
            scan.back_over_spaces()
            is_value = not cursor.at_key and (yield from scan.peek())
            scan.emit("arguments", (typed_word(word, cursor.expected) if is_value else None) or word)
        elif cursor.at_key:
            cursor.word = str(json_or_none((yield from _read_string(scan, emit=True))))
        elif cursor.expected.allows("string"):
            yield from _read_string(scan, emit=True)
        else:
            string = parse_string(text := (yield from _read_string(scan, emit=False)))
            scan.emit("arguments", (string is not None and unwrapped(string, cursor.expected, wrappings)) or text)
        if not cursor.depth:
            return


def _wants_text(expected: ValueSchema, kind: str) -> bool:
    return not expected.allows(kind) and expected.allows("string")


def typed_word(word: str, expected: ValueSchema) -> str | None:
    """Returns JSON for a value that has no quotes or brackets, or None if it is only a bare word."""
    value = _json_in(word)
    if value and expected.fits(json_or_none(value)):
        return value
    if "string" in expected.types and value != "null":
        return value and as_json(word)
    return expected.respelt(word) or value


def unwrapped(text: str, expected: ValueSchema, wrappings: int = 0) -> str | None:
    """Returns JSON for the value that a string spells, if the schema allows its type."""
    text = text.strip()
    if wrappings > _MOST_WRAPPINGS:
        return None
    if len(text) > 1 and text[0] == text[-1] in _QUOTES:
        return unwrapped(text[1:-1], expected, wrappings + 1)
    if text[:1] not in _CONTAINERS:
        value = _json_in(text)
        return value if value and expected.fits(json_or_none(value)) else expected.respelt(text)
    if not expected.allows(_CONTAINERS[text[0]]):
        return None
    inner = Scanner({}, ReplyBuffer(text, ended=True))
    next(copy_value(inner, (), expected, wrappings + 1), None)
    value = "".join(part for _, part in inner.found)
    return value if inner.at == len(text) and json_or_none(value) is not None else None


def _typed_text(text: str, expected: ValueSchema) -> str:
    """Returns JSON for bare text. Where a string and other types are both allowed, it is a string unless it is JSON."""
    value = _json_in(text)
    if "string" not in expected.types:
        return (expected.types and unwrapped(text, expected)) or value or as_json(text)
    if value and not value.startswith('"') and expected.fits(json_or_none(value)):
        return unwrapped(value, expected) or value
    return as_json(text)


def copy_string(scan: Scanner, ends: Sequence[str]) -> Parser[bool]:
    """Emits bare text as a JSON string, and consumes its end marker. False if the reply stops before that."""
    scan.emit("arguments", '"')
    while not (end := (yield from scan.sees(*ends))):
        if not (character := (yield from scan.take())):
            return False
        scan.emit("arguments", as_json(character)[1:-1])
    scan.at += len(end)
    scan.emit("arguments", '"')
    return True


def copy_typed(scan: Scanner, ends: Sequence[str], expected: ValueSchema) -> Parser[bool]:
    """Like `copy_string`, for a value that may be of another type. The value is held back until it is whole."""
    text = yield from scan.take_until(ends)
    scan.at += len(end := (yield from scan.sees(*ends)))
    scan.emit("arguments", _typed_text(text, expected) if end else text)
    return bool(end)
