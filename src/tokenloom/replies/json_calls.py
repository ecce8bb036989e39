"""Calls that are written in JSON: reading them as they arrive, and their grammar."""

import json
from collections.abc import Mapping, Sequence
from typing import NoReturn

from tokenloom.replies.lark import literal
from tokenloom.replies.scanner import Reading, Scanner
from tokenloom.text.vocabulary import NOT_UNICODE

_ARGUMENTS = ("arguments", "parameters")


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


def read_value(scan: Scanner, markers: Sequence[str], *, emit: bool = False) -> Reading[str]:
    """A string, object or list, to where its brackets balance. A marker outside a string ends it early."""
    start, depth, quoted, escaped = scan.at, 0, False, False
    while (quoted or not (yield from scan.sees(*markers))) and (character := (yield from scan.take())):
        if emit:
            scan.emit("arguments", character)
        if escaped or (quoted and character == "\\"):
            escaped = not escaped
        elif character == '"':
            quoted = not quoted
        elif not quoted:
            depth += (character in "{[") - (character in "}]")
        if depth <= 0 and not quoted:
            break
    return scan.since(start)


def _read_key(scan: Scanner) -> Reading[str | None]:
    """Leaves the scanner at the value."""
    yield from scan.skip_spaces()
    if not (yield from scan.sees('"')):
        return None
    key = parse_json((yield from read_value(scan, ())))
    if not isinstance(key, str) or not (yield from scan.accept(":")):
        return None
    yield from scan.skip_spaces()
    return key


def _read_end(scan: Scanner, markers: Sequence[str]) -> Reading[None]:
    """What follows the arguments: perhaps an id of the model's own, and the brace. Anything else is left as text."""
    start = scan.at
    if (yield from scan.accept(",")) and (yield from _read_key(scan)) in ("id", "type"):
        yield from read_value(scan, markers)
    else:
        scan.at = start
    if not (yield from scan.accept("}")):
        scan.at = start


def _emit_whole(scan: Scanner, fields: dict[str, str]) -> bool:
    """A call that could not be streamed: its name came last, or its arguments are missing or in a string."""
    name, arguments = parse_json(fields.get("name", "")), fields.get("arguments", "{}")
    if isinstance(inner := parse_json(arguments), str) and not NOT_UNICODE.search(inner):
        arguments = inner
    if not (isinstance(name, str) and name in scan.names and isinstance(parse_json(arguments), dict)):
        return False
    scan.emit("call", name)
    scan.emit("arguments", arguments)
    return True


def read_call(scan: Scanner, markers: Sequence[str]) -> Reading[bool]:
    """`{"name": ..., "arguments": {...}}`. If it is no such call, nothing is emitted and the caller must go back."""
    fields: dict[str, str] = {}
    while (yield from scan.accept("," if fields else "{")):
        key = yield from _read_key(scan)
        key = "arguments" if key in _ARGUMENTS else key
        if key is None or key in fields or key not in ("name", "arguments", "id", "type"):
            return False
        if key == "arguments" and "name" in fields and (yield from scan.sees("{")):
            scan.emit("call", json.loads(fields["name"]))
            yield from read_value(scan, markers, emit=True)
            yield from _read_end(scan, markers)
            return True
        fields[key] = yield from read_value(scan, markers)
        if key == "name" and not (isinstance(name := parse_json(fields[key]), str) and name in scan.names):
            return False
    return bool(fields) and (yield from scan.accept("}")) and _emit_whole(scan, fields)


def call_rule(arguments: Mapping[str, str], key: str) -> str:
    """Lark for a call of any of these tools, up to the end of its arguments."""
    heads = {name: literal(f'{{"name": "{name}", "{key}": ') for name in arguments}
    return f"({' | '.join(f'{heads[name]} {rule}' for name, rule in arguments.items())})"
