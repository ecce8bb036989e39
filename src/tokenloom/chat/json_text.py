"""JSON as models read and write it in calls."""

import json
from typing import NoReturn


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def parse_json(text: str) -> object:
    """None if it is not JSON."""
    try:
        return json.loads(text, parse_constant=_not_json)
    except (ValueError, RecursionError):
        return None
