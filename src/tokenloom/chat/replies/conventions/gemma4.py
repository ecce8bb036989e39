"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,2]}<tool_call|>`."""

from collections.abc import Collection, Mapping, Sequence

from tokenloom.chat.call_text import as_json, parse_string
from tokenloom.chat.replies.argument_grammars import BareWriter
from tokenloom.chat.replies.argument_values import copy_string, copy_typed, copy_value, typed_word
from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.scanner import Parser, Scanner
from tokenloom.chat.replies.value_types import ValueCursor, ValueSchema
from tokenloom.grammar import strings
from tokenloom.grammar.combining import Case
from tokenloom.grammar.lark import Lark, literal

OPEN, CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_CALL, _ANY_KEY = "call:", r'/[^\s<":,{}\[\]]([^\n<:,{}\[\]]*[^\s<:,{}\[\]])?/'  # what the reader takes as one
_SPACED = {",": ", ", ":": ": "}


def _read_key(scan: Scanner) -> Parser[str]:
    word = (yield from scan.take_until([OPEN, CLOSE, *":}"])).strip().removeprefix(QUOTE).removesuffix(QUOTE)
    return word if (key := parse_string(word)) is None else key


def _read_scalar(scan: Scanner, expected: ValueSchema) -> Parser[None]:
    if (yield from scan.accept(QUOTE)):
        yield from copy_string(scan, [QUOTE]) if expected.allows("string") else copy_typed(scan, [QUOTE], expected)
    elif (yield from scan.sees('"', "'")):
        yield from copy_value(scan, (OPEN, CLOSE), expected)
    else:
        word = (yield from scan.take_until([OPEN, CLOSE, *",]}"])).strip()
        scan.emit("arguments", (typed_word(word, expected) or as_json(word)) if (yield from scan.peek()) else word)


def _read_arguments(scan: Scanner, expected: ValueSchema) -> Parser[None]:
    """Emits a call's arguments as JSON, from the first brace to where the brackets balance."""
    cursor = ValueCursor(expected)
    while not (yield from scan.sees(OPEN, CLOSE)) and (character := (yield from scan.peek())):
        if character in "{}[],:":
            cursor.take((yield from scan.take()))
            scan.emit("arguments", _SPACED.get(character, character))
        elif cursor.at_key:
            cursor.word = yield from _read_key(scan)
            scan.emit("arguments", as_json(cursor.word))
        else:
            yield from _read_scalar(scan, cursor.expected)
        if not cursor.depth:
            return
        yield from scan.skip_spaces()


class _Gemma4Writer(BareWriter):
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
        """Returns an object's keys in the order that the template sorts them into."""
        return sorted(case["properties"], key=str.lower)


class Gemma4Calls(Convention):
    sample = f"{OPEN}{_CALL}NAME{{KEY:{QUOTE}VALUE{QUOTE}}}{CLOSE}"
    markers = (OPEN, CLOSE, QUOTE)
    closer = CLOSE
    ends = ("<|tool_response>",)
    writer = _Gemma4Writer

    def openings(self, names: Collection[str]) -> Sequence[str]:
        return [_CALL]

    def read_calls(self, scan: Scanner) -> Parser[bool]:
        if not (yield from scan.accept(_CALL)):
            return False
        name = yield from scan.take_while(lambda character: character not in "{<" and not character.isspace())
        if name not in scan.tools or not (yield from scan.sees("{")):
            return False
        scan.emit("call", name)
        yield from _read_arguments(scan, ValueSchema.of(scan.tools[name]))
        yield from scan.accept(CLOSE)
        return True

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        functions = " | ".join(f"{literal(_CALL + name)} {rule}" for name, rule in arguments.items())
        return self.repeated(lark, f"({functions}) {lark.marker(CLOSE)}", parallel)
