"""Writes a Lark grammar, or a regex in Rust's syntax, as the `pattern` of a JSON schema.

A tool's input stands inside a call, escaped as the model's notation wants, and only a pattern is spelt in all of those.
No pattern can count brackets, so a rule that holds itself is written out a few levels deep, and is free below that.
"""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from tokenloom.errors import ArgumentError
from tokenloom.grammar import patterns
from tokenloom.grammar.constraint import reason
from tokenloom.grammar.cost_check import check_cost
from tokenloom.grammar.errors import TooComplexError, UnenforceableError
from tokenloom.grammar.lark import byte_matcher

_ANY_TEXT = "(?s:.*)"
_DEPTHS = (4, 2, 1, 0)  # of a rule inside itself. The first that fits is taken
_MOST_CHARACTERS = 20_000
_MOST_STEPS = 50_000
_TOKEN = re.compile(
    r"""\s+ | (?://|\#)[^\n]* | ->\s*\w+ | (?P<token>
        "(?:[^"\\\n]|\\.)*"i? | /(?:[^/\\]|\\.)+/[a-z]* | [?!]?[\w-]+(?:\.-?\d+)?[ \t]*: | %\w+ | [\w-]+(?:\.\w+)*
        | \{[\d, ]+\} | ~\s*\d+(?:\s*\.\.\s*\d+)? | \.\. | .)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_DOT = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]|(\.)", re.DOTALL)
_DECIMAL = r"(?:\d+\.\d*|\.\d+)"
_FLOAT = rf"(?:\d+[eE][-+]?\d+|{_DECIMAL}(?:[eE][-+]?\d+)?)"
_COMMON = {
    **{"DIGIT": r"\d", "HEXDIGIT": "[0-9a-fA-F]", "INT": r"\d+", "SIGNED_INT": r"[-+]?\d+", "DECIMAL": _DECIMAL},
    **{"FLOAT": _FLOAT, "SIGNED_FLOAT": f"[-+]?{_FLOAT}", "NUMBER": rf"{_FLOAT}|\d+"},
    **{"SIGNED_NUMBER": rf"[-+]?(?:{_FLOAT}|\d+)", "ESCAPED_STRING": r'"(?:[^"\\]|\\[^\n])*"'},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[a-zA-Z]", "WORD": "[a-zA-Z]+"},
    **{"CNAME": r"[_a-zA-Z]\w*", "WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+"},
    **{"CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+"},
}


class Pattern(NamedTuple):
    """Matches every text of a grammar. Unless it `is_exact`, it matches others too, which `fits` tells apart."""

    regex: str
    is_exact: bool


def from_regex(regex: str) -> Pattern:
    return Pattern(f"^(?:{_with_rusts_dot(regex)})$", True)


@lru_cache(64)
def from_lark(name: str, lark: str) -> Pattern:
    """`name` is what errors call the grammar."""
    check_cost(name, lark)
    if (matcher := byte_matcher(lark)).is_error():
        raise ArgumentError(f"{name} is not valid Lark: {reason(matcher)}")
    for depth in _DEPTHS:
        with suppress(TooComplexError, UnenforceableError, RecursionError):
            pattern = _Translator(lark, depth).pattern()
            patterns.parse(pattern.regex)
            return pattern
    return Pattern(_ANY_TEXT, False)


def fits(lark: str, text: str) -> bool:
    matcher, data = byte_matcher(lark), list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def _with_rusts_dot(regex: str, flags: str = "") -> str:
    """Rust's dot leaves out only the newline, and a schema's leaves out the carriage return too."""
    if "s" in flags or re.search(r"\(\?[a-z]*s", regex):
        return regex
    return _DOT.sub(lambda found: r"[^\n]" if found[1] else found[0], regex)


def _escaped(token: str) -> str:
    try:
        text: str = ast.literal_eval(token.removesuffix("i"))
    except (SyntaxError, ValueError):
        raise UnenforceableError from None
    return re.escape(text)


def _alternatives(tokens: Sequence[str]) -> list[list[str]]:
    found, depth = [list[str]()], 0
    for token in tokens:
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if token == "|" and not depth:
            found.append([])
        else:
            found[-1].append(token)
    return found


class _Translator:
    """Reads a grammar that llguidance has accepted. What only llguidance knows, such as `%json`, is unenforceable."""

    def __init__(self, lark: str, depth: int) -> None:
        self._depth, self._steps, self._is_exact = depth, 0, True
        self._rules: dict[str, list[str]] = {}
        self._open: list[str] = []
        ignored, body = list[str](), list[str]()
        for token in filter(None, (found["token"] for found in _TOKEN.finditer(lark))):
            if token == "%ignore":
                body = ignored
                body += ["|"] * bool(body)
            elif token == "%import":
                body = []
            elif token[0] == "%":
                raise UnenforceableError
            elif found := re.fullmatch(r"([?!]?)([\w-]+)\S*\s*:", token):
                body = self._rules[found[2]] = []
            else:
                body.append(token)
        self._gap = f"{self._choice(ignored, '')}*" if ignored else ""

    def pattern(self) -> Pattern:
        regex = self._rule("start")
        return Pattern(f"^{self._gap}{regex}$", self._is_exact and not self._gap)

    def _rule(self, name: str) -> str:
        if name not in self._rules:
            if name not in _COMMON:
                raise UnenforceableError
            return f"(?:{_COMMON[name]})"
        if self._open.count(name) > self._depth:
            self._is_exact = False
            return _ANY_TEXT
        self._open.append(name)
        gap, starts, tails = "" if name.isupper() else self._gap, list[str](), list[str]()
        for tokens in _alternatives(self._rules[name]):
            if tokens[:1] == [name] and tokens[1:] and tokens[1][0] not in "*+?{~":  # left recursion is a repetition
                tails.append(self._sequence(tokens[1:], gap))
            else:
                starts.append(self._sequence(tokens, gap))
        self._open.pop()
        return f"(?:(?:{'|'.join(starts)})(?:{'|'.join(tails)})*)" if tails else f"(?:{'|'.join(starts)})"

    def _choice(self, tokens: Sequence[str], gap: str) -> str:
        return f"(?:{'|'.join(self._sequence(each, gap) for each in _alternatives(tokens))})"

    def _sequence(self, tokens: Sequence[str], gap: str) -> str:
        """Translates items in a row. `gap` matches what is ignored after each terminal."""
        left, regex = list(reversed(tokens)), ""
        while left:
            item = self._item(left, gap)
            if left and left[-1][0] in "*+?{~" and (count := left.pop().replace(" ", "")):
                count = f"{{{count[1:].replace('..', ',')}}}" if count[0] == "~" else count.replace("{,", "{0,")
                item += count
            regex += item
            self._steps += 1
            if len(regex) > _MOST_CHARACTERS or self._steps > _MOST_STEPS:
                raise TooComplexError
        return regex

    def _item(self, left: list[str], gap: str) -> str:
        """Takes one item from the end of `left`, and returns a group."""
        token = left.pop()
        if token in ("(", "["):
            inner, depth = list[str](), 1
            while left and (depth := depth + (left[-1] in ("(", "[")) - (left[-1] in (")", "]"))):
                inner.append(left.pop())
            del left[-1:]
            return self._choice(inner, gap) if token == "(" else f"(?:{self._choice(inner, gap)}?)"
        if token[0] == '"' and left[-1:] == [".."]:
            _, last = left.pop(), left.pop()
            terminal = f"(?:[{_escaped(token)}-{_escaped(last)}])"
        elif token[0] == '"':
            terminal = f"(?{'i' * token.endswith('i')}:{_escaped(token)})"
        elif token[0] == "/":
            regex, _, flags = token[1:].rpartition("/")
            terminal = f"(?{flags}:{_with_rusts_dot(regex, flags)})"
        elif token.isupper():
            terminal = self._rule(token)
        else:
            return self._rule(token)
        return f"(?:{terminal}{gap})" if gap else terminal
