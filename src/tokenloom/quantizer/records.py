"""The texts and conversations in a calibration file of JSON."""

import reprlib
from functools import partial
from typing import Any, NamedTuple

from tokenloom.errors import ArgumentError
from tokenloom.inputs.strict_json import json_or_none

_FIELDS = {"text": str, "prompt": str, "messages": list, "content": str}
_parsed = partial(json_or_none, lenient=True)


class Record(NamedTuple):
    place: str  # such as "line 3"
    content: str | list[Any]


def _field(fields: object) -> str | None:
    if not isinstance(fields, dict):
        return None
    return next((name for name, kind in _FIELDS.items() if isinstance(fields.get(name), kind)), None)


def _record(fields: Any, subject: str, place: str) -> Record:
    if (name := _field(fields)) is None:
        found = f". This one has {reprlib.repr(list(fields))}" if isinstance(fields, dict) else ""
        raise ArgumentError(
            f"{subject}, {place}: each record must be a JSON object with a string as 'text', 'prompt' or 'content', "
            f"or a list as 'messages'{found}"
        )
    if name != "prompt" or (completion := fields.get("completion")) is None:
        return Record(place, fields[name])
    if not isinstance(completion, str):
        raise ArgumentError(f"{subject}, {place}: 'completion' must be a string, as 'prompt' is")
    return Record(place, fields[name] + completion)


def read_records(text: str, name: str, subject: str) -> list[Record] | None:
    """Parses a file's records, or returns None for plain text. `name` is the file's, and `subject` starts an error."""
    name, first = name.lower(), _parsed(text.lstrip().partition("\n")[0])
    if isinstance(whole := _parsed(text), list):
        return [_record(item, subject, f"item {number}") for number, item in enumerate(whole, 1)]
    if isinstance(whole, dict):
        return [_record(whole, subject, "line 1")]
    known = name.endswith((".jsonl", ".ndjson")) or _field(first) is not None
    if not known and not isinstance(first, dict):
        if name.endswith(".json"):
            raise ArgumentError(f"{subject} is not a valid JSON array or JSON Lines. If it is plain text, name it .txt")
        return None
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if known or name.endswith(".json") or all(isinstance(_parsed(line), dict) for _, line in lines):
        return [_record(_parsed(line), subject, f"line {number}") for number, line in lines]
    return None
