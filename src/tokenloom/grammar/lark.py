"""Collects the rules and terminals of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Sequence
from functools import cache
from itertools import groupby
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
        self._parts: dict[str, list[str]] = {}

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

    def parts(self, marker: str) -> Sequence[str]:
        """Returns expressions for the special tokens in a marker and for the ordinary text around them."""
        if marker not in self._parts:
            inside = {}
            if codec := self._codec:
                # A token may end in whitespace that the marker leaves out. The shortest spelling comes last, and wins.
                tokens = [(token, id) for id, token in codec.control_tokens.items() if token.strip() in marker]
                tokens.sort(key=lambda pair: -len(pair[0]))
                inside = {token.strip(): id for token, id in tokens if id in codec.special_ids and token.strip()}
            texts = re.split(f"({'|'.join(map(re.escape, inside))})", marker) if inside else [marker]
            self._parts[marker] = [f"<[{inside[text]}]>" if text in inside else literal(text) for text in texts if text]
        return self._parts[marker]

    def joined(self, parts: Sequence[str]) -> str:
        """Matches special tokens and terminals' expressions in a row. Each run of the latter is one lexeme."""
        runs = ((special, list(run)) for special, run in groupby(parts, is_special))
        return " ".join(
            " ".join(run) if special or not run[1:] else self.terminal(" ".join(run)) for special, run in runs
        )

    def marker(self, marker: str) -> str:
        return " ".join(self.parts(marker))

    def text_without(self, marker: str, *openings: str) -> str:
        """Matches any text that neither holds the marker nor starts with one of the regexes `openings`."""
        banned = [f"(?s:.*){literal_regex(marker)}", *openings]
        return self.terminal(" & ".join([_ANY, *(f"~/{pattern}(?s:.*)/" for pattern in banned)]))

    def through(self, text: str, marker: str, may_be_empty: bool = True) -> str:
        """Matches text and then a marker. An ordinary marker shares the text's lexeme: the lexer never goes back."""
        parts = self.parts(marker)
        return self.joined([text + "?" * (may_be_empty and is_special(parts[0])), *parts])

    def between(self, opener: Sequence[str], text: str, closer: str) -> str:
        """Matches text between an opener's parts and a marker.

        With no special token it is one lazy lexeme, which beats any with its start.
        """
        if any(map(is_special, [*opener, *self.parts(closer)])):
            return f"{self.joined(opener)} {self.through(text, closer)}"
        return self.rule(self.joined([*opener, text, literal(closer)]), "[lazy]")

    def mentions(self, text: str, markers: Sequence[str], but: str = "") -> str:
        """Matches runs of `text` that each end in a special token of the markers, and not of `but`. May be empty."""
        parts = dict.fromkeys(part for marker in markers for part in self.parts(marker))
        special = " | ".join(part for part in parts if is_special(part) and part not in self.parts(but))
        return f"({text}? ({special}))*" if special else ""


def is_special(part: str) -> bool:
    """Whether one of `Lark.parts` is a special token."""
    return part.startswith("<[")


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
