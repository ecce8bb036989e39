"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,2]}<tool_call|>`."""

from collections.abc import Mapping
from typing import Any

from tokenloom.replies.bare_values import copy_string, json_in
from tokenloom.replies.conventions.base import Convention
from tokenloom.replies.json_calls import as_json
from tokenloom.replies.lark import Lark, literal
from tokenloom.replies.scanner import Reading, Scanner
from tokenloom.replies.schemas import BareWriter
from tokenloom.structure import strings
from tokenloom.structure.combining import Case

OPEN, CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_CALL, _ANY_KEY = "call:", r'/[^\s<":,{}\[\]]([^\n<:,{}\[\]]*[^\s<:,{}\[\]])?/'  # what the reader takes as one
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


class _Rules(BareWriter):
    quote = QUOTE

    def compound(self, case: Case, path: str) -> str:
        if case["type"] != "string":
            return super().compound(case, path)
        may_be_empty = case.get("const", "") == "" and strings.allows(case, "")
        return f"{self.lark.marker(QUOTE)} {self.lark.through(self.text(case, QUOTE), QUOTE, may_be_empty)}"

    def key(self, case: Case) -> str:
        content = f"({self.strings.content(case)}){'' if 'const' in case else f' & {_ANY_KEY}'}"
        return self.lark.terminal(f"({content}) {self.mark(':', False, True)}")

    def declared(self, case: Case) -> list[str]:
        """In the order that the template sorts them into."""
        return sorted(case["properties"], key=str.lower)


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
        return _Rules(lark, tool, parameters).arguments()

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        functions = " | ".join(f"{literal(_CALL + name)} {rule}" for name, rule in arguments.items())
        call = lark.rule(f"({functions}) {lark.marker(CLOSE)}")
        return f"{call} ({lark.marker(OPEN)} {call})*" if parallel else call
