"""Reads GBNF, llama.cpp's notation for grammars."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from tokenloom.errors import ArgumentError
from tokenloom.grammar.ranges import LAST, Range, characters, outside
from tokenloom.grammar.syntax import Alternation, CharacterSet, Repeat, repeated

MAX_DEPTH = 64

_TOKEN = re.compile(
    r"""\s+ | \#[^\n]* | (?P<rule>[\w-]+)[ \t]*::= | (?P<name>[\w-]+) | "(?P<text>(?:[^"\\]|\\.)*)"
    | \[(?P<set>(?:[^]\\]|\\.)*)] | (?P<count>[*+?] | \{\s*+(?:\d{1,9}\s*+(?:,\s*+\d{0,9})? | ,\s*+\d{1,9})\s*+})
    | (?P<mark>[|().]) | (?P<mistake>.+)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


@dataclass(frozen=True)
class Concatenation:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Reference:
    name: str


Node: TypeAlias = CharacterSet | Concatenation | Alternation["Node"] | Repeat["Node"] | Reference


def is_gbnf(text: str) -> bool:
    return bool(re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", text))


def references(node: Node) -> Iterator[str]:
    if isinstance(node, Reference):
        yield node.name
    elif not isinstance(node, CharacterSet):
        for item in [node.item] if isinstance(node, Repeat) else node.items:
            yield from references(item)


def parse(text: str) -> dict[str, Node]:
    """Returns each rule's body by its name. An error's message is written to follow a colon."""
    rules = _GbnfParser(text).rules()
    for name in ("root", *(name for body in rules.values() for name in references(body))):
        if name not in rules:
            raise ArgumentError(f"there is no rule named {name!r:.80}")
    return rules


class _GbnfParser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = [each for each in _TOKEN.finditer(text) if each.lastgroup]
        self._tokens.reverse()
        self._place = 0

    def rules(self) -> dict[str, Node]:
        rules = {}
        while self._tokens:
            name = self._take("rule") or self._fail("expected a rule, an item or the end")
            rules[name] = self._choice(0)
        return rules

    def _take(self, kind: str, text: str | None = None) -> str | None:
        if not self._tokens:
            return None
        self._place = self._tokens[-1].start()
        found = self._tokens[-1][kind]
        return None if found is None or text not in (None, found) else self._tokens.pop()[kind]

    def _fail(self, problem: str) -> NoReturn:
        line = self._text.count("\n", 0, self._place) + 1
        raise ArgumentError(f"{problem} on line {line}, at {self._text[self._place : self._place + 20]!r}")

    def _choice(self, depth: int) -> Node:
        items = [self._sequence(depth)]
        while self._take("mark", "|"):
            items.append(self._sequence(depth))
        return Alternation(tuple(items)) if len(items) > 1 else items[0]

    def _sequence(self, depth: int) -> Node:
        items = []
        while item := self._item(depth):
            if count := self._take("count"):
                item = repeated(item, count) or self._fail("a count runs backwards")
            items.append(item)
        return items[0] if len(items) == 1 else Concatenation(tuple(items))

    def _item(self, depth: int) -> Node | None:
        if name := self._take("name"):
            return Reference(name)
        if (text := self._take("text")) is not None:
            codes = map(self._code, re.findall(f"(?s){_CHARACTER}", text))
            return Concatenation(tuple(self._one_of([(code, code)]) for code in codes))
        if (text := self._take("set")) is not None:
            pairs = re.findall(f"(?s)({_CHARACTER})(?:-({_CHARACTER}))?", text.removeprefix("^"))
            ranges = [(self._code(low), self._code(high or low)) for low, high in pairs]
            if any(high < low for low, high in ranges):
                self._fail("a range runs backwards")
            return self._one_of(outside(ranges) if text.startswith("^") else ranges)
        if self._take("mark", "."):
            return self._one_of([(0, LAST)])
        if not self._take("mark", "("):
            return None
        if depth == MAX_DEPTH:
            self._fail(f"brackets are nested more than {MAX_DEPTH} deep")
        inner = self._choice(depth + 1)
        return inner if self._take("mark", ")") else self._fail("expected )")

    def _one_of(self, ranges: list[Range]) -> CharacterSet:
        return CharacterSet(characters(ranges) or self._fail("no character can match"))

    def _code(self, spelling: str) -> int:
        if len(spelling) > 2 and (code := int(spelling[2:], 16)) <= LAST:
            return code
        if len(spelling) > 1 and spelling[1].isalnum():
            return ord(_ESCAPES.get(spelling[1]) or self._fail(f"{spelling} is not an escape"))
        return ord(spelling[-1])
