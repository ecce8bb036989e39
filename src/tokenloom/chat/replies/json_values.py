"""Reads a value that is written in JSON, or nearly so, and reports it as JSON in the schema's types.

Whatever already fits is passed on as it was written, and as soon as it arrives.
"""

from collections.abc import Sequence

from tokenloom.chat.json_text import as_json, parse_json
from tokenloom.chat.replies.scanner import Feed, Reading, Scanner
from tokenloom.chat.replies.value_types import Cursor, Expected
from tokenloom.text.vocabulary import NOT_UNICODE

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
_CONTAINERS = {"{": "object", "[": "array"}
_QUOTES = "\"'"
_MOST_WRAPPINGS = 4  # of a value in a string in a string


def json_in(text: str) -> str | None:
    """The text as JSON, if it is a value in JSON or one of Python's words."""
    text = _PYTHON.get(text.strip(), text.strip())
    return text if text == "null" or parse_json(text) is not None else None


def skip_value(scan: Scanner, markers: Sequence[str]) -> Reading[str]:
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


def _read_string(scan: Scanner, emit: bool) -> Reading[str]:
    """A string in either kind of quotes, as JSON. Raw line breaks and tabs are escaped."""
    quote, parts = (yield from scan.take()), ['"']
    while True:
        if emit:
            scan.emit("arguments", parts[-1])
        if quote == "" or not (character := (yield from scan.take())):
            return "".join(parts)
        if character == "\\":
            escaped = yield from scan.take()
            parts.append("'" if escaped == "'" else character + escaped)
        elif character == quote:
            parts.append('"')
            quote = ""
        else:
            parts.append(as_json(character)[1:-1])


def copy_value(scan: Scanner, markers: Sequence[str], expected: Expected, wrappings: int = 0) -> Reading[None]:
    """Emits an object or a list as arguments, to where its brackets balance or a marker stands outside a string."""
    cursor = Cursor(expected)
    while not (yield from scan.sees(*markers)) and (character := (yield from scan.peek())):
        if character.isspace():
            scan.emit("arguments", (yield from scan.take()))
        elif character in _CONTAINERS and cursor.depth and _wants_text(cursor.expected, _CONTAINERS[character]):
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
            cursor.word = str(parse_json((yield from _read_string(scan, emit=True))))
        elif cursor.expected.allows("string"):
            yield from _read_string(scan, emit=True)
        else:
            string = parse_json(text := (yield from _read_string(scan, emit=False)))
            is_text = isinstance(string, str) and not NOT_UNICODE.search(string)
            scan.emit("arguments", (is_text and unwrapped(str(string), cursor.expected, wrappings)) or text)
        if not cursor.depth:
            return


def _wants_text(expected: Expected, kind: str) -> bool:
    return not expected.allows(kind) and expected.allows("string")


def typed_word(word: str, expected: Expected) -> str | None:
    """JSON for a value that has no quotes or brackets. None if it is only a bare word."""
    value = json_in(word)
    if value and expected.fits(parse_json(value)):
        return value
    if "string" in expected.types and value != "null":
        return value and as_json(word)
    return expected.respelt(word) or value


def unwrapped(text: str, expected: Expected, wrappings: int = 0) -> str | None:
    """JSON for the value that a string spells, if that is of an expected type."""
    text = text.strip()
    if wrappings > _MOST_WRAPPINGS:
        return None
    if len(text) > 1 and text[0] == text[-1] in _QUOTES:
        return unwrapped(text[1:-1], expected, wrappings + 1)
    if text[:1] not in _CONTAINERS:
        value = json_in(text)
        return value if value and expected.fits(parse_json(value)) else expected.respelt(text)
    if not expected.allows(_CONTAINERS[text[0]]):
        return None
    inner = Scanner({}, Feed(text, ended=True))
    next(copy_value(inner, (), expected, wrappings + 1), None)
    value = "".join(part for _, part in inner.found)
    return value if inner.at == len(text) and parse_json(value) is not None else None
