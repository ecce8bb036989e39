"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,2]}<tool_call|>`."""

from collections.abc import Mapping
from typing import Any

from tokenloom.replies.bare_values import copy_string, json_in
from tokenloom.replies.conventions.base import Convention
from tokenloom.replies.json_calls import as_json
from tokenloom.replies.lark import Lark, literal
from tokenloom.replies.scanner import Reading, Scanner
from tokenloom.replies.schemas import WORDS, Case, Schema

OPEN, CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_CALL, _ANY_KEY = "call:", r"/[\w-]+:/"
_SPACED = {",": ", ", ":": ": "}


def _read_arguments(scan: Scanner) -> Reading[None]:
    """From the first brace to where the brackets balance."""
    brackets: list[str] = []
    last = ""
    while not (yield from scan.sees(OPEN, CLOSE)) and (character := (yield from scan.peek())):
        if (yield from scan.accept(QUOTE)):
            yield from copy_string(scan, [QUOTE])
        elif character in "{}[],:":
            last = yield from scan.take()
            scan.emit("arguments", _SPACED.get(last, last))
            if last in "{[":
                brackets.append(last)
            elif last in "}]":
                brackets.pop()
        else:
            is_key = brackets[-1] == "{" and last != ":"
            word = (yield from scan.take_until([OPEN, CLOSE, *(":}" if is_key else ",]}")])).strip()
            value = json_in(word)
            scan.emit("arguments", value if value and (value[0] == '"' or not is_key) else as_json(word))
        if not brackets:
            return
        yield from scan.skip_spaces()


class _Rules:
    """Keys come in the order that the template sorts them into."""

    def __init__(self, lark: Lark, schema: Schema) -> None:
        self._lark, self._schema = lark, schema
        self._anything: str | None = None

    def value(self, part: object, depth: int = 0) -> str:
        if part in (True, {}):
            return self._any_value()
        return self._schema.either(self._lark, [self._case(case, depth) for case in self._schema.cases(part, depth)])

    def _any_value(self) -> str:
        if not self._anything:
            scalars = " | ".join(
                [self._case({"type": "string"}, 0), self._case({"type": "number"}, 0), *WORDS.values()]
            )
            self._anything = self._lark.recursive(
                lambda own: f'{scalars} | "[" ({own} ("," {own})*)? "]" | {_open_object(own)}'
            )
        return self._anything

    def _case(self, case: Case, depth: int) -> str:
        lark, schema, kind = self._lark, self._schema, case["type"]
        if kind == "string":
            quote = lark.marker(QUOTE)
            if "const" in case:
                return f"{quote} {literal(case['const'])} {quote}"
            return f"{quote} {schema.string_rule(lark, case, QUOTE, QUOTE)}"
        if kind not in ("array", "object"):
            return schema.json_rule(lark, case)
        if "const" in case:
            schema.refuse("a list or an object in 'const' or 'enum'")
        return self._array(case, depth + 1) if kind == "array" else self._object(case, depth + 1)

    def _array(self, case: Case, depth: int) -> str:
        low, high = self._schema.bounds(case, "Items")
        if high == 0:
            return '"[" "]"'
        item = self.value(case.get("items", True), depth)
        more = "" if high == 1 else f'("," {item}){{{max(low - 1, 0)},{"" if high is None else high - 1}}}'
        return f'"[" ({item} {more}){"" if low else "?"} "]"'

    def _object(self, case: Case, depth: int) -> str:
        if (others := self._schema.others(case)) is not None:
            return _open_object(self.value(others, depth))
        first = later = ""  # the members from here on, without a comma before them and with one
        for key, part, required in sorted(self._schema.members(case), key=lambda each: each[0].lower(), reverse=True):
            member = f"{literal(f'{key}:')} {self.value(part, depth)}"
            if required:
                first = f"{member} {later}"
            else:
                first = self._lark.rule(f"{member} {later} | {first}" if first else f"({member})?")
            later = self._lark.rule(f'("," {member}){"" if required else "?"} {later}')
        return f'"{{" {first} "}}"'


def _open_object(value: str) -> str:
    return f'"{{" ({_ANY_KEY} {value} ("," {_ANY_KEY} {value})*)? "}}"'


class Gemma4(Convention):
    sample = f"{OPEN}{_CALL}NAME{{KEY:{QUOTE}VALUE{QUOTE}}}{CLOSE}"
    markers = (OPEN, CLOSE, QUOTE)
    ends = ("<|tool_response>",)

    def read_calls(self, scan: Scanner) -> Reading[bool]:
        if not (yield from scan.accept(_CALL)):
            return False
        name = yield from scan.take_while(lambda character: character not in "{<" and not character.isspace())
        if name not in scan.names or not (yield from scan.sees("{")):
            return False
        scan.emit("call", name)
        yield from _read_arguments(scan)
        yield from scan.accept(CLOSE)
        return True

    def arguments_rule(self, lark: Lark, tool: str, parameters: Mapping[str, Any]) -> str:
        return _Rules(lark, Schema(tool, parameters)).value(parameters)

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        functions = " | ".join(f"{literal(_CALL + name)} {rule}" for name, rule in arguments.items())
        call = lark.rule(f"({functions}) {lark.marker(CLOSE)}")
        return f"{call} ({lark.marker(OPEN)} {call})*" if parallel else call
