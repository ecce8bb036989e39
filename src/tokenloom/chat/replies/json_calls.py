"""Calls that are written in JSON: reading them as they arrive, and their grammar."""

from collections.abc import Mapping, Sequence

from tokenloom.chat.call_text import as_json, parse_string
from tokenloom.chat.replies.argument_values import copy_value, skip_value, unwrapped
from tokenloom.chat.replies.scanner import Parser, Scanner
from tokenloom.chat.replies.value_types import ValueSchema
from tokenloom.grammar.lark import Lark, literal
from tokenloom.inputs.strict_json import json_or_none

_ARGUMENTS = ("arguments", "parameters")


def copy_call(scan: Scanner, name: str, markers: Sequence[str]) -> Parser[bool]:
    """Emits a call of the tool `name`, if its arguments' opening brace comes next. Returns whether it did."""
    yield from scan.skip_spaces()
    if not (yield from scan.sees("{")):
        return False
    scan.emit("call", name)
    yield from copy_value(scan, markers, ValueSchema.of(scan.tools[name]))
    return True


def _read_key(scan: Scanner) -> Parser[str | None]:
    """Reads an object's key and colon, and leaves the scanner at the value. None if no key comes next."""
    yield from scan.skip_spaces()
    if not (yield from scan.sees('"')):
        return None
    key = json_or_none((yield from skip_value(scan, ())))
    if not isinstance(key, str) or not (yield from scan.accept(":")):
        return None
    yield from scan.skip_spaces()
    return key


def _read_end(scan: Scanner, markers: Sequence[str]) -> Parser[None]:
    """Consumes a call's closing brace, and any id of the model's own before it. Anything else is left as text."""
    start, scan.starved = scan.at, False
    if (yield from scan.accept(",")) and (yield from _read_key(scan)) in ("id", "type"):
        yield from skip_value(scan, markers)
    else:
        scan.go_back(start)
    if not (yield from scan.accept("}")):
        scan.go_back(start)


def _emit_whole(scan: Scanner, name: str | None, arguments: str) -> bool:
    """Emits a call that could not be streamed: its name came last, or its arguments are missing or in a string."""
    if (inner := parse_string(arguments)) is not None:
        arguments = inner
    if name is None or not isinstance(json_or_none(arguments), dict):
        return False
    scan.emit("call", name)
    scan.emit("arguments", unwrapped(arguments, ValueSchema.of(scan.tools[name])) or arguments)
    return True


def read_call(scan: Scanner, markers: Sequence[str]) -> Parser[bool]:
    """Reads `{"name": ..., "arguments": {...}}`. On anything else it emits nothing, and the caller must go back."""
    fields: dict[str, str] = {}
    name = None
    while (yield from scan.accept("," if fields else "{")):
        key = yield from _read_key(scan)
        key = "arguments" if key in _ARGUMENTS else key
        if key is None or key in fields or key not in ("name", "arguments", "id", "type"):
            return False
        if key == "arguments" and name and (yield from copy_call(scan, name, markers)):
            yield from _read_end(scan, markers)
            return True
        fields[key] = yield from skip_value(scan, markers)
        if key == "name" and (name := parse_string(fields[key])) not in scan.tools:
            return False
    return bool(fields) and (yield from scan.accept("}")) and _emit_whole(scan, name, fields.get("arguments", "{}"))


def spaced(lark: Lark, *parts: str) -> str:
    """Returns a terminal for these expressions, with optional whitespace before each."""
    return lark.terminal(" ".join(f"{lark.gap()} {part}" for part in parts))


def call_rule(lark: Lark, arguments: Mapping[str, str]) -> str:
    """Returns Lark for a call of any of these tools in any layout, from the whitespace before it to its last brace."""
    kind = spaced(lark, literal('"type"'), '":"', literal('"function"'), '","')
    start = spaced(lark, '"{"') + f" {kind}? " + spaced(lark, literal('"name"'), '":"')
    key = spaced(lark, '","', f"({' | '.join(literal(as_json(key)) for key in _ARGUMENTS)})", '":"')
    heads = {name: f"{start} {spaced(lark, literal(as_json(name)))} {key} {lark.gap()}" for name in arguments}
    own_id = spaced(lark, '","', literal('"id"'), '":"', r'/"[a-zA-Z0-9_-]{1,64}"/')
    end = lark.terminal(f"{own_id}? " + spaced(lark, '"}"'))
    return f"({' | '.join(f'{lark.terminal(heads[name])} {rule}' for name, rule in arguments.items())}) {end}"
