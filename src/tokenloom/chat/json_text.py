"""JSON as models read and write it in tool calls."""

import json

from tokenloom.text.vocabulary import NOT_UNICODE


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_json(text: str) -> object:
    """Parses JSON, or returns None. Unlike a user's JSON, a model's may nest deeply and hold numbers such as 1e999."""
    try:
        return json.loads(text, parse_constant=int)  # which raises on NaN and Infinity
    except (ValueError, RecursionError):
        return None


def parse_string(text: str) -> str | None:
    """Returns the string that JSON text spells, or None for any other value and for one with a lone surrogate."""
    return value if isinstance(value := parse_json(text), str) and not NOT_UNICODE.search(value) else None
