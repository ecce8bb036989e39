"""JSON as models read and write it in tool calls."""

import json

from tokenloom.inputs.strict_json import json_or_none
from tokenloom.text.vocabulary import NOT_UNICODE


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_string(text: str) -> str | None:
    """Returns the string that JSON text spells, or None for any other value and for one with a lone surrogate."""
    return value if isinstance(value := json_or_none(text), str) and not NOT_UNICODE.search(value) else None
