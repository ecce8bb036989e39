"""The data and functions that Ollama gives a Go template, as Jinja expressions over Transformers' data.

Each value has a kind, which says what fields it has and how it prints. "[]x" is a list of x, and "{}x" a map to x.
"""

import json
import re
from itertools import pairwise
from typing import NamedTuple

from tokenloom.chat.go_templates.lexer import UntranslatableError

ROOT, TEXT, ANY = "root", "text", "any"
_TYPES = "[]type"
_LONGEST_CODE = 20_000


class Value(NamedTuple):
    code: str
    kind: str = ANY


def _get(key: str, kind: str = TEXT) -> Value:
    empty = "''" if kind == TEXT else "[]" if kind.startswith("[]") else "{}"
    return Value(f"(@.get('{key}') or {empty})", kind)


_THINKS = "(enable_thinking if enable_thinking is defined else thinks or reasoning_effort is defined)"
_SCHEMA = {
    "Items": _get("items", ANY),
    "Required": _get("required", "[]text"),
    "Properties": _get("properties", "{}property"),
}
# "@" stands for the value whose field it is.
_FIELDS = {
    ROOT: {
        **{name: Value(name, TEXT) for name in ("System", "Prompt", "Response")},
        "Messages": Value("chat.messages", "[]message"),
        "Tools": Value("Tools", "[]tool"),
        "Think": Value(_THINKS),
        "IsThinkSet": Value("(thinks or enable_thinking is defined or reasoning_effort is defined)"),
        "ThinkLevel": Value(f"(reasoning_effort|default('medium') if {_THINKS} else '')", TEXT),
        "Suffix": Value("''", TEXT),
        "First": Value("false"),  # which Ollama no longer sets
    },
    "message": {
        **{name: Value(f"@.{name}", TEXT) for name in ("Role", "Content", "Thinking", "ToolName", "ToolCallID")},
        "ToolCalls": Value("@.ToolCalls", "[]call"),
        "Images": Value("[]", "[]any"),
    },
    "call": {"ID": _get("id"), "Function": _get("function", "called")},
    "called": {"Name": _get("name"), "Arguments": _get("arguments", "{}any")},
    "tool": {"Type": _get("type"), "Function": _get("function", "function")},
    "function": {"Name": _get("name"), "Description": _get("description"), "Parameters": _get("parameters", "schema")},
    "schema": {**_SCHEMA, "Type": _get("type"), "Defs": _get("$defs", ANY)},
    "property": {
        **_SCHEMA,
        "Type": Value("([@.type] if @.type is string else @.type or [])", _TYPES),
        "Description": _get("description"),
        "Enum": _get("enum", "[]any"),
        "AnyOf": _get("anyOf", "[]property"),
    },
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_VERBS = {"%s", "%v", "%d", "%q"}
_JSON = "|tojson(separators=(',', ':'))"

# Each is put before a template whose code calls it.
MACROS = {
    "go_print": (
        "{% macro go_print(x) %}{% if x is boolean %}{{ x|lower }}{% elif x is none %}null"
        f"{{% elif x is mapping %}}{{{{ x{_JSON} }}}}{{% elif x is string or x is number %}}{{{{ x }}}}"
        "{% else %}[{% for item in x %}{{ ' ' if not loop.first }}{{ go_print(item) }}{% endfor %}]{% endif %}"
        "{% endmacro %}"
    ),
    "go_typescript": (
        "{% macro go_typescript(x) %}{% set names = {'string': 'string', 'number': 'number', 'integer': 'number', "
        "'boolean': 'boolean', 'null': 'null', 'array': 'any[]', 'object': 'Record<string, any>'} %}"
        "{% for each in x.anyOf or ([x.type] if x.type is string else x.type) or ['any'] %}"
        "{{ ' | ' if not loop.first }}{{ go_typescript(each) if x.anyOf else names.get(each, 'any') }}{% endfor %}"
        "{% endmacro %}"
    ),
    "go_yesterday": (
        "{% macro go_yesterday() %}{% set y, m, d = strftime_now('%Y %m %d').split()|map('int') %}"
        "{% set february = 29 if y % 4 == 0 and (y % 100 or y % 400 == 0) else 28 %}"
        "{% set y, m, d = (y, m, d - 1) if d > 1 else (y - 1, 12, 31) if m == 1 else "
        "(y, m - 1, february if m == 3 else 30 if m in (5, 7, 10, 12) else 31) %}"
        "{{ y }}-{{ '0' if m < 10 }}{{ m }}-{{ '0' if d < 10 }}{{ d }}{% endmacro %}"
    ),
}


def text(string: str) -> Value:
    return Value(json.dumps(string, ensure_ascii=False), TEXT)


def field(owner: Value, name: str) -> Value:
    if len(owner.code) > _LONGEST_CODE:
        raise UntranslatableError("an action that is too long")
    if owner.kind in (ANY, "{}any"):
        return Value(f"({owner.code} or {{}}).get('{name}', '')")
    if not (found := _FIELDS.get(owner.kind, {}).get(name)):
        raise UntranslatableError(f"the field .{name}")
    return Value(found.code.replace("@", owner.code), found.kind)


def item_kind(collection: Value) -> str:
    if not collection.kind.startswith(("[]", "{}")):
        raise UntranslatableError("a range, index or slice of what may not be a list or a map")
    return TEXT if collection.kind == _TYPES else collection.kind[2:]


def _as_json(value: Value) -> Value:
    """Unlike Go, it keeps every field of a schema and their order, and does not escape HTML."""
    if value.kind.removeprefix("[]") in (ROOT, "message", "call", "called"):
        raise UntranslatableError("an action that prints a whole message or call")
    return Value(f"({value.code}{_JSON})", TEXT)


def printed(value: Value) -> str:
    if value.kind == TEXT:
        return value.code
    if value.kind == _TYPES:
        return f"go_print({value.code} if {value.code}|length > 1 else {value.code}|join)"
    return f"go_print({value.code})" if value.kind in (ANY, "[]any", "[]text", "{}any") else _as_json(value).code


def _joined(parts: list[str]) -> Value:
    return Value(f"({' ~ '.join(parts or [text('').code])})", TEXT)


def _formatted(form: Value, values: list[Value]) -> Value:
    parts = re.split("(%.?)", json.loads(form.code)) if form.code.startswith('"') else ["", "%"]
    verbs = [verb for verb in parts[1::2] if verb != "%%"]
    if len(verbs) != len(values) or not {*verbs} <= _VERBS:
        raise UntranslatableError("a printf with more than %s, %v, %d and %q, one for each value")
    shown = (
        _as_json(value).code if verb == "%q" else printed(value) for verb, value in zip(verbs, values, strict=True)
    )
    return _joined([next(shown) if part in _VERBS else text(part.replace("%%", "%")).code for part in parts])


def call(name: str, values: list[Value]) -> Value:
    codes = [value.code for value in values]
    match name, values:
        case "and" | "or", [first, *_]:
            kind = first.kind if all(value.kind == first.kind for value in values) else ANY
            return Value(f"({f' {name} '.join(codes)})", kind)
        case "not", [value]:
            return Value(f"(not {value.code})")
        case _, [left, right] if name in _COMPARISONS:
            return Value(f"({left.code} {_COMPARISONS[name]} {right.code})")
        case "eq", [left, _, *_]:
            return Value(f"({left.code} in [{', '.join(codes[1:])}])")
        case "len", [value]:
            return Value(f"({value.code}|length)")
        case "index", [collection, key] if collection.kind.startswith("{}"):
            return Value(f"{collection.code}.get({key.code}, '')", item_kind(collection))
        case "index", [collection, index]:
            return Value(f"{collection.code}[{index.code}]", item_kind(collection))
        case "slice", [collection, *bounds] if len(bounds) < 3 and collection.kind.startswith("[]"):
            return Value(f"{collection.code}[{':'.join([*codes[1:], '', ''][:2])}]", collection.kind)
        case "print", _ if all(TEXT in (one.kind, other.kind) for one, other in pairwise(values)):  # or it adds spaces
            return _joined([printed(value) for value in values])
        case "printf", [form, *rest]:
            return _formatted(form, rest)
        case "json", [value] if value.kind != _TYPES:
            return _as_json(value)
        case "toTypeScriptType", [value] if value.kind == "property":
            return Value(f"go_typescript({value.code})", TEXT)
        case "currentDate", _:
            return Value("strftime_now('%Y-%m-%d')", TEXT)
        case "yesterdayDate", _:
            return Value("go_yesterday()", TEXT)
    raise UntranslatableError(f"{name} with such arguments" if values else f"the word {name}")
