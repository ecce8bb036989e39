"""Splits a Go template into its text and its actions."""

import re
from collections import deque
from collections.abc import Iterator
from typing import TypeAlias

Action: TypeAlias = deque[str]  # its tokens

_SPACE = " \t\r\n"
_START = re.compile(r"\{\{(-[ \t\r\n])?")
_END = re.compile(r"([ \t\r\n]-)?\}\}")
_TOKEN = re.compile(
    r'[ \t\r\n]|"(?:[^"\\\n]|\\.)*"|`[^`]*`|:=|[=|,(]|-?\d+(?![\w.])|(?:\)|\$\w*|(?=\.\w))(?:\.\w+)*|\.|\w+', re.ASCII
)
_ESCAPES = dict(zip('abfnrtv\\"', '\a\b\f\n\r\t\v\\"', strict=True))


class UntranslatableError(Exception):
    """A template is not valid, or uses a part of the language that is left out. The message says what it has."""


def _action(source: str, at: int) -> tuple[Action, re.Match[str]]:
    """Reads the tokens from `at` on, and returns them with the braces that end them. A comment has none."""
    tokens: Action = deque()
    if source.startswith("/*", at) and (close := source.find("*/", at + 2)) > 0:
        at = close + 2
    while not (end := _END.match(source, at)):
        if not (token := _TOKEN.match(source, at)):
            raise UntranslatableError(f"{source[at : at + 20]!r} in an action" if source[at:] else "an unclosed action")
        if token[0] not in _SPACE:
            tokens.append(token[0])
        at = token.end()
    return tokens, end


def pieces(source: str) -> Iterator[str | Action]:
    """Yields texts, without the spaces that a dash beside them removes, and actions."""
    at, trims = 0, False
    while True:
        start = _START.search(source, at)
        text = source[at : start.start() if start else None]
        text = text.lstrip(_SPACE) if trims else text
        if text := text.rstrip(_SPACE) if start and start[1] else text:
            yield text
        if not start:
            return
        tokens, end = _action(source, start.end())
        if tokens:
            yield tokens
        at, trims = end.end(), bool(end[1])


def string_value(token: str) -> str:
    """Returns the text that a quoted token stands for."""

    def unescape(match: re.Match[str]) -> str:
        if match[1]:
            return chr(int(match[1], 16))
        if match[2] not in _ESCAPES:
            raise UntranslatableError(f"the escape {match[0]} in a string")
        return _ESCAPES[match[2]]

    if token[0] == "`":
        return token[1:-1].replace("\r", "")
    return re.sub(r"\\(?:u(?![dD][89a-fA-F])([0-9a-fA-F]{4})|(.))", unescape, token[1:-1])
