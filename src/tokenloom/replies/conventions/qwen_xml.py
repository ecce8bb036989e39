"""Qwen3.5 and Qwen3-Coder: `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.

A string is written bare, so only the tool's schema tells the number 7 from the string "7".
"""

from collections.abc import Mapping
from typing import Any

from tokenloom.errors import ArgumentError
from tokenloom.replies.bare_values import copy_string, json_in
from tokenloom.replies.conventions.base import Convention
from tokenloom.replies.conventions.hermes import CLOSE, OPEN
from tokenloom.replies.json_calls import as_json, parse_json
from tokenloom.replies.lark import Lark, literal
from tokenloom.replies.scanner import Reading, Scanner
from tokenloom.replies.schemas import Case, Schema, type_of

_FUNCTION, _FUNCTION_END, _PARAMETER, _PARAMETER_END = "<function=", "</function>", "<parameter=", "</parameter>"
_VALUE_ENDS = (f"\n{_PARAMETER_END}", _PARAMETER_END)


def _types(schema: Schema, key: str) -> set[str]:
    """Empty if the schema does not say, or cannot be followed."""
    try:
        parts = [case.get("properties") for case in schema.cases(schema.root)]
        parts = [listed[key] for listed in parts if isinstance(listed, dict) and key in listed]
        return {str(case["type"]) for part in parts for case in schema.cases(part)}
    except ArgumentError:
        return set()


def _typed(text: str, types: set[str]) -> str:
    if (value := json_in(text)) is None:
        return as_json(text)
    kind = type_of(parse_json(value))
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return value if fits or "string" not in types else as_json(text)


def _read_name(scan: Scanner, opener: str) -> Reading[str]:
    if not (yield from scan.accept(opener)):
        return ""
    name = yield from scan.take_while(lambda character: character not in ">\n")
    return name if (yield from scan.accept(">")) else ""


def _read_value(scan: Scanner, types: set[str]) -> Reading[bool]:
    scan.at += len((yield from scan.sees("\n")))
    if types == {"string"}:
        return (yield from copy_string(scan, _VALUE_ENDS))
    text = yield from scan.take_until(_VALUE_ENDS)
    scan.at += len(end := (yield from scan.sees(*_VALUE_ENDS)))
    scan.emit("arguments", _typed(text, types) if end else text)
    return bool(end)


def _value_rule(lark: Lark, schema: Schema, part: object) -> str:
    """Up to the end of its tag."""
    end = _VALUE_ENDS[0]

    def rule(case: Case) -> str:
        if case["type"] != "string":
            return f"{schema.json_rule(lark, case)} {literal(end)}"
        return literal(case["const"] + end) if "const" in case else schema.string_rule(lark, case, end, _PARAMETER_END)

    return schema.either(lark, [rule(case) for case in schema.cases(part)])


def _parameters_rule(lark: Lark, schema: Schema, case: Case) -> str:
    if "const" in case:
        schema.refuse("'const' or 'enum' for all the arguments")
    rules = []
    for key, part, required in schema.members(case):
        opener = literal(f"\n{_PARAMETER}{key}>\n")
        rules.append(f"({opener} {_value_rule(lark, schema, part)}){'' if required else '?'}")
    if (others := schema.others(case)) is not None:
        rules.append(rf"(/\n{_PARAMETER}[^>\n]+>\n/ {_value_rule(lark, schema, others)})*")
    return " ".join([*rules, literal(f"\n{_FUNCTION_END}")])


class QwenXml(Convention):
    sample = f"{OPEN}{_FUNCTION}NAME>{_PARAMETER}KEY>VALUE{_PARAMETER_END}{_FUNCTION_END}{CLOSE}"
    markers = (OPEN, CLOSE)

    def read_calls(self, scan: Scanner) -> Reading[bool]:
        if (name := (yield from _read_name(scan, _FUNCTION))) not in scan.names:
            return False
        scan.emit("call", name)
        scan.emit("arguments", "{")
        start, separator = scan.at, ""
        while key := (yield from _read_name(scan, _PARAMETER)):
            scan.emit("arguments", f"{separator}{as_json(key)}: ")
            if not (yield from _read_value(scan, _types(Schema(name, scan.names[name]), key))):
                return True
            start, separator = scan.at, ", "
        scan.at = start
        closed = yield from scan.accept(_FUNCTION_END)
        if (yield from scan.accept(CLOSE)) or closed:
            scan.emit("arguments", "}")
        return True

    def arguments_rule(self, lark: Lark, tool: str, parameters: Mapping[str, Any]) -> str:
        schema = Schema(tool, parameters)
        return schema.either(lark, [_parameters_rule(lark, schema, case) for case in schema.cases(parameters)])

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        heads = {name: literal(f"\n{_FUNCTION}{name}>") for name in arguments}
        functions = " | ".join(f"{heads[name]} {rule}" for name, rule in arguments.items())
        call = lark.rule(f'({functions}) "\\n" {lark.marker(CLOSE)}')
        return f'{call} ("\\n" {lark.marker(OPEN)} {call})*' if parallel else call
