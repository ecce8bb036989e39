"""Calls that are written in JSON: reading them as they arrive, and their grammar."""

from collections.abc import Mapping, Sequence

from tokenloom.chat.json_text import as_json, parse_json
from tokenloom.chat.replies.json_values import copy_value, skip_value, unwrapped
from tokenloom.chat.replies.lark import Lark, literal
from tokenloom.chat.replies.scanner import Reading, Scanner
from tokenloom.chat.replies.value_types import Expected
from tokenloom.grammar.json_grammar import GAP
from tokenloom.text.vocabulary import NOT_UNICODE

_ARGUMENTS = ("arguments", "parameters")


def copy_call(scan: Scanner, name: str, markers: Sequence[str]) -> Reading[None]:
    """Emits a call, from the brace that opens its arguments."""
    scan.emit("call", name)
    yield from copy_value(scan, markers, Expected.of(scan.names[name]))


def _read_key(scan: Scanner) -> Reading[str | None]:
    """Leaves the scanner at the value."""
    yield from scan.skip_spaces()
    if not (yield from scan.sees('"')):
        return None
    key = parse_json((yield from skip_value(scan, ())))
    if not isinstance(key, str) or not (yield from scan.accept(":")):
        return None
    yield from scan.skip_spaces()
    return key


def _read_end(scan: Scanner, markers: Sequence[str]) -> Reading[None]:
    """What follows the arguments: perhaps an id of the model's own, and the brace. Anything else is left as text."""
    start, scan.starved = scan.at, False
    if (yield from scan.accept(",")) and (yield from _read_key(scan)) in ("id", "type"):
        yield from skip_value(scan, markers)
    else:
        scan.go_back(start)
    if not (yield from scan.accept("}")):
        scan.go_back(start)


def _emit_whole(scan: Scanner, fields: dict[str, str]) -> bool:
    """A call that could not be streamed: its name came last, or its arguments are missing or in a string."""
    name, arguments = parse_json(fields.get("name", "")), fields.get("arguments", "{}")
    if isinstance(inner := parse_json(arguments), str) and not NOT_UNICODE.search(inner):
        arguments = inner
    if not (isinstance(name, str) and name in scan.names and isinstance(parse_json(arguments), dict)):
        return False
    scan.emit("call", name)
    scan.emit("arguments", unwrapped(arguments, Expected.of(scan.names[name])) or arguments)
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
            yield from copy_call(scan, str(parse_json(fields["name"])), markers)
            yield from _read_end(scan, markers)
            return True
        fields[key] = yield from skip_value(scan, markers)
        if key == "name" and not (isinstance(name := parse_json(fields[key]), str) and name in scan.names):
            return False
    return bool(fields) and (yield from scan.accept("}")) and _emit_whole(scan, fields)


def spaced(lark: Lark, *parts: str) -> str:
    """A terminal for these expressions, with room for whitespace before each."""
    return lark.terminal(" ".join(f"{lark.terminal(GAP)}? {part}" for part in parts))


def call_rule(lark: Lark, arguments: Mapping[str, str]) -> str:
    """Lark for a call of any of these tools in any layout, from the whitespace before it to its last brace."""
    kind = spaced(lark, literal('"type"'), '":"', literal('"function"'), '","')
    start = spaced(lark, '"{"') + f" {kind}? " + spaced(lark, literal('"name"'), '":"')
    key = spaced(lark, '","', f"({' | '.join(literal(as_json(key)) for key in _ARGUMENTS)})", '":"')
    heads = {name: f"{start} {spaced(lark, literal(as_json(name)))} {key} {lark.terminal(GAP)}?" for name in arguments}
    own_id = spaced(lark, '","', literal('"id"'), '":"', r'/"[a-zA-Z0-9_-]{1,64}"/')
    end = lark.terminal(f"{own_id}? " + spaced(lark, '"}"'))
    return f"({' | '.join(f'{lark.terminal(heads[name])} {rule}' for name, rule in arguments.items())}) {end}"
