"""Collects the rules and terminals of a grammar in llguidance's Lark."""

import json
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from tokenloom.grammar.ranges import literal_regex
from tokenloom.text.codec import Codec

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_ANY = "/(?s:.*)/"
_GAP = r"/[ \t\r\n]{1,64}/ & /[^\n]*(\n[^\n]*){0,4}/"  # bounded, so that a model cannot get lost in whitespace


class Lark:
    """Collects a grammar's definitions in `lines`. Methods return expressions. `codec` has the special tokens."""

    def __init__(self, codec: Codec | None = None) -> None:
        self._codec = codec
        self.lines: list[str] = []
        self._terminals: dict[str, str] = {}

    def terminal(self, expression: str) -> str:
        if expression not in self._terminals:
            self._terminals[expression] = name = f"T{len(self.lines)}"
            self.lines.append(f"{name}: {expression}")
        return self._terminals[expression]

    def rule(self, expression: str, attributes: str = "") -> str:
        name = f"r{len(self.lines)}"
        self.lines.append(f"{name}{attributes}: {expression}")
        return name

    def redefine(self, rule: str, expression: str) -> None:
        """Gives an earlier rule a new expression, which may lead back to it."""
        self.lines[int(rule[1:])] = f"{rule}: {expression}"

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])

    def gap(self) -> str:
        """Returns an expression for optional whitespace."""
        return f"{self.terminal(_GAP)}?"

    def subgrammar(self, grammar: str) -> str:
        """Returns a rule that matches a whole other grammar."""
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def _special(self, marker: str) -> str | None:
        codec = self._codec
        return f"<[{id}]>" if codec and (id := codec.token_to_id(marker)) in codec.special_ids else None

    def marker(self, marker: str) -> str:
        return self._special(marker) or literal(marker)

    def text_without(self, marker: str, *openings: str) -> str:
        """Matches any text that neither holds the marker nor starts with one of the regexes `openings`."""
        banned = [f"(?s:.*){literal_regex(marker)}", *openings]
        return self.terminal(" & ".join([_ANY, *(f"~/{pattern}(?s:.*)/" for pattern in banned)]))

    def through(self, text: str, marker: str, may_be_empty: bool = True) -> str:
        """Matches text and then a marker. An ordinary marker shares the text's lexeme: the lexer never goes back."""
        special = self._special(marker)
        return f"{text}{'?' * may_be_empty} {special}" if special else self.terminal(f"{text} {literal(marker)}")

    def between(self, opener: str, text: str, closer: str) -> str:
        """Matches text between markers. With ordinary ones it is one lazy lexeme, which beats any with its start."""
        if self._special(opener) or self._special(closer):
            return f"{self.marker(opener)} {self.through(text, closer)}"
        return self.rule(self.terminal(f"{literal(opener)} {text} {literal(closer)}"), "[lazy]")

    def mentions(self, text: str, markers: Sequence[str]) -> str:
        """Matches runs of `text` that each end in a marker that is a special token. Empty if none of them is one."""
        special = " | ".join(filter(None, map(self._special, markers)))
        return f"({text}? ({special}))*" if special else ""


def literal(text: str) -> str:
    return json.dumps(text)


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def byte_matcher(lark: str) -> "LLMatcher":
    """Returns a matcher whose tokens are bytes, for asking what a grammar allows with no model."""
    from llguidance import LLMatcher

    return LLMatcher(_bytes(), LLMatcher.grammar_from_lark(lark), log_level=0)


def counted(expression: str, least: int, most: int | None) -> str:
    """Repeats an expression from `least` to `most` times, in a terminal or a rule."""
    if most == 0:
        return '""'
    short = {(0, None): "*", (1, None): "+", (0, 1): "?", (1, 1): ""}
    return f"({expression})" + short.get((least, most), f"{{{least},{most or ''}}}")
