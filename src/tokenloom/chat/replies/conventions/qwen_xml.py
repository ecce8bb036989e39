"""Qwen3.5 and Qwen3-Coder: `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.

A string is written bare, so only the tool's schema tells the number 7 from the string "7".
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tokenloom.chat.call_text import as_json
from tokenloom.chat.replies.argument_grammars import AnyOrderWriter, BareWriter
from tokenloom.chat.replies.argument_values import copy_string, copy_typed
from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.conventions.hermes import CLOSE, OPEN
from tokenloom.chat.replies.scanner import Parser, Scanner
from tokenloom.chat.replies.value_types import ValueSchema
from tokenloom.grammar.combining import Case
from tokenloom.grammar.lark import Lark, literal

_FUNCTION, _FUNCTION_END, _PARAMETER, _PARAMETER_END = "<function=", "</function>", "<parameter=", "</parameter>"
_VALUE_ENDS = (f"\n{_PARAMETER_END}", _PARAMETER_END)


def _read_name(scan: Scanner, opener: str) -> Parser[str]:
    if not (yield from scan.accept(opener)):
        return ""
    name = yield from scan.take_while(lambda character: character not in ">\n")
    return name if (yield from scan.accept(">")) else ""


def _read_value(scan: Scanner, expected: ValueSchema) -> Parser[bool]:
    scan.at += len((yield from scan.sees("\n")))
    if expected.types == {"string"}:
        return (yield from copy_string(scan, _VALUE_ENDS))
    return (yield from copy_typed(scan, _VALUE_ENDS, expected))


class _XmlWriter(BareWriter):
    """Writes arguments as an object whose only punctuation is its end. A list or an object among them is JSON."""

    def __init__(self, lark: Lark, name: str, root: Mapping[str, Any]) -> None:
        super().__init__(lark, name, root)
        self._json = AnyOrderWriter(lark, name, root)

    def scalar(self, case: Case) -> str | None:
        text = self.text(case, _PARAMETER_END) if case["type"] == "string" else super().scalar(case)
        return text and f"({text}) {literal(_VALUE_ENDS[0])}"

    def compound(self, case: Case, path: str) -> str:
        if not path:
            return super().compound(case, path)
        return f"({self._json.compound(case, path)}) {literal(_VALUE_ENDS[0])}"

    def key(self, case: Case) -> str:
        return self.lark.terminal(rf'"\n{_PARAMETER}" (({self.strings.content(case)}) & /[^>\n]+/) ">\n"')

    def mark(self, mark: str, gap_before: bool, gap_after: bool) -> str:
        return literal(f"\n{_FUNCTION_END}") if mark == "}" else '""'

    def distinct_comma(self) -> str:
        return '""'


class QwenXmlCalls(Convention):
    sample = f"{OPEN}{_FUNCTION}NAME>{_PARAMETER}KEY>VALUE{_PARAMETER_END}{_FUNCTION_END}{CLOSE}"
    markers = (OPEN, CLOSE)
    closer = CLOSE
    writer = _XmlWriter

    def openings(self, names: Collection[str]) -> Sequence[str]:
        return [_FUNCTION]

    def barriers(self, ends: Sequence[str]) -> Sequence[str]:
        return [*ends, OPEN, _FUNCTION]

    def read_calls(self, scan: Scanner) -> Parser[bool]:
        if (name := (yield from _read_name(scan, _FUNCTION))) not in scan.tools:
            return False
        scan.emit("call", name)
        scan.emit("arguments", "{")
        start, separator, arguments = scan.at, "", ValueSchema.of(scan.tools[name])
        while key := (yield from _read_name(scan, _PARAMETER)):
            scan.emit("arguments", f"{separator}{as_json(key)}: ")
            if not (yield from _read_value(scan, arguments.member(key))):
                return True
            start, separator = scan.at, ", "
        scan.go_back(start)
        closed = yield from scan.accept(_FUNCTION_END)
        if (yield from scan.accept(CLOSE)) or closed:
            scan.emit("arguments", "}")
        return True

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        heads = {name: literal(f"\n{_FUNCTION}{name}>") for name in arguments}
        functions = " | ".join(f"{heads[name]} {rule}" for name, rule in arguments.items())
        return self.repeated(lark, f'({functions}) "\\n" {lark.marker(CLOSE)}', parallel)
