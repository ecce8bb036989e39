"""Calls as in Python, `name(key="text", other=[True])`, as LFM2 writes them. JSON's constants are taken too."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tokenloom.chat.call_text import as_json, parse_string
from tokenloom.chat.replies.argument_grammars import BareWriter, PythonWriter
from tokenloom.chat.replies.argument_values import copy_value, read_python_escape, typed_word, unwrapped
from tokenloom.chat.replies.json_calls import read_call
from tokenloom.chat.replies.notations.base import Notation
from tokenloom.chat.replies.scanner import Parser, Scanner
from tokenloom.chat.replies.value_types import ValueSchema
from tokenloom.grammar.combining import Case
from tokenloom.grammar.lark import Lark
from tokenloom.grammar.ranges import literal_regex

_NOT_IN_KEY = "=,()[]{}<'\"\n"
_ANY_KEY = rf"/[^{literal_regex(_NOT_IN_KEY)}]+/ & /\S(.*\S)?/"
_QUOTES = ('"""', "'''", '"', "'")


def _read_key(scan: Scanner) -> Parser[str]:
    """Reads a key and its `=`. Returns "", having consumed nothing, if none comes next."""
    start = scan.at
    yield from scan.skip_spaces()
    key = (yield from scan.take_while(lambda character: character not in _NOT_IN_KEY)).rstrip()
    if key and (yield from scan.accept("=")):
        return key
    scan.at = start
    return ""


def _is_after_value(scan: Scanner) -> Parser[bool]:
    """Whether another argument or the end of the call comes next."""
    ahead = scan.fork()
    ahead.starved = False
    if (yield from ahead.accept(",")) and (yield from _read_key(ahead)):
        return True
    if (yield from ahead.accept(")")):
        yield from ahead.skip_spaces()
        if (yield from ahead.sees("]", ",", "<", *(f"{name}(" for name in scan.tools))):
            return True
    return ahead.starved


def _read_string(scan: Scanner, quote: str, emit: bool) -> Parser[str]:
    """Reads the rest of a string, and returns it as JSON.

    LFM2.5's templates escape nothing, so a quote ends the string only where the call goes on as it should.
    """
    parts = ['"']
    while True:
        if emit:
            scan.emit("arguments", parts[-1])
        if not quote or not (character := (yield from scan.peek())):
            return "".join(parts)
        start = scan.at
        if character == quote[0] and (yield from scan.accept(quote)) and (yield from _is_after_value(scan)):
            parts.append('"')
            quote = ""
        else:
            scan.at = min(start + 1, len(scan.text))
            parts.append((yield from read_python_escape(scan)) if character == "\\" else as_json(character)[1:-1])


def _read_value(scan: Scanner, markers: Sequence[str], expected: ValueSchema) -> Parser[None]:
    yield from scan.skip_spaces()
    if quote := (yield from scan.fork().sees(*_QUOTES)):
        scan.at += len(quote)
        text = yield from _read_string(scan, quote, emit=expected.allows("string"))
        if not expected.allows("string"):
            scan.emit("arguments", ((string := parse_string(text)) is not None and unwrapped(string, expected)) or text)
    elif (yield from scan.sees("[", "{")):
        yield from copy_value(scan, markers, expected)
    else:
        word = (yield from scan.take_until([*markers, *",)"])).strip()
        is_whole = word and (yield from scan.peek())
        scan.emit("arguments", (typed_word(word, expected) or as_json(word)) if is_whole else word)


class _KeywordWriter(BareWriter):
    """Writes arguments as an object in round brackets, whose keys are bare."""

    def __init__(self, lark: Lark, name: str, root: Mapping[str, Any]) -> None:
        super().__init__(lark, name, root)
        self._values = PythonWriter(lark, name, root)

    def value(self, part: object, path: str = "") -> str:
        return self._values.value(part, path) if path else super().value(part)

    def key(self, case: Case) -> str:
        return self.lark.terminal(f"({self.strings.content(case)} & {_ANY_KEY}) {self.mark('=', True, True)}")

    def mark(self, mark: str, gap_before: bool, gap_after: bool) -> str:
        return super().mark({"{": "(", "}": ")"}.get(mark, mark), gap_before, gap_after)

    def distinct_comma(self) -> str:
        return self.mark(",", True, True)


class PythonCall(Notation):
    unmistakable = False
    writer = _KeywordWriter

    def read(self, scan: Scanner) -> Parser[bool]:
        if (yield from scan.is_next("{")):  # LFM2 writes JSON if it is asked to
            return (yield from read_call(scan, self.markers))
        if not (name := (yield from self.read_name(scan))) or not (yield from scan.accept("(")):
            return False
        if not (key := (yield from _read_key(scan))) and not (yield from scan.is_next(")")):
            return False
        scan.emit("call", name)
        scan.emit("arguments", "{")
        start, separator, arguments = scan.at, "", ValueSchema.of(scan.tools[name])
        while key:
            scan.emit("arguments", f"{separator}{as_json(key)}: ")
            yield from _read_value(scan, self.markers, arguments.member(key))
            start, separator, scan.starved = scan.at, ", ", False
            key = (yield from _read_key(scan)) if (yield from scan.accept(",")) else ""
        if (yield from scan.accept(")")):
            scan.emit("arguments", "}")
        else:
            scan.go_back(start)
        return True

    def rule(self, lark: Lark, arguments: Mapping[str, str]) -> str:
        heads = {name: lark.joined([lark.gap(), *self.name_parts(name)]) for name in arguments}
        return " | ".join(f"{heads[name]} {rule}" for name, rule in arguments.items())

    def openings(self, names: Collection[str]) -> Sequence[str]:
        return [f"{name}(" for name in names]
