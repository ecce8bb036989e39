"""Collects the rules and terminals of a grammar in llguidance's Lark."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class UnenforceableError(Exception):
    """A valid part of a schema that no grammar can express. The message says which, and does not say where."""


class Definitions:
    """`lines` define the names that the methods return."""

    def __init__(self) -> None:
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


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def byte_matcher(lark: str) -> "LLMatcher":
    """A matcher whose tokens are bytes, for asking what a grammar allows with no model."""
    from llguidance import LLMatcher

    return LLMatcher(_bytes(), LLMatcher.grammar_from_lark(lark), log_level=0)


def counted(expression: str, least: int, most: int | None) -> str:
    """Repeats an expression, in a terminal or a rule."""
    if most == 0:
        return '""'
    short = {(0, None): "*", (1, None): "+", (0, 1): "?", (1, 1): ""}
    return f"({expression})" + short.get((least, most), f"{{{least},{most or ''}}}")
