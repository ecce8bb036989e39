"""Functionary 3.2: each part of a reply names its recipient, `>>>all` for text and `>>>name` for a call.

A prompt ends with the first `>>>`.
"""

from collections.abc import Mapping, Sequence
from typing import Self

from tokenloom.chat.call_layout import CallLayout, Style
from tokenloom.chat.replies.conventions.learnt import LearntCalls
from tokenloom.chat.replies.notations.json_text import NameAndJson
from tokenloom.chat.replies.scanner import CopyText, Parser, Scanner
from tokenloom.grammar.lark import Lark, literal
from tokenloom.text.codec import Codec

_TO, _ALL = ">>>", "all\n"
TO_ALL = _TO + _ALL.strip()
_LAYOUT = CallLayout(Style.JSON, _TO, _TO, "", after_name="\n")


class FunctionaryCalls(LearntCalls):
    """`opened` says that the prompt ends with the marker, so that the reply starts with a recipient."""

    sample = _TO + 'NAME{"KEY":"VALUE"}'

    def __init__(self, opened: bool = False) -> None:
        super().__init__(_LAYOUT, NameAndJson(_LAYOUT))
        self._opened = opened

    def after(self, codec: Codec, prompt: Sequence[int], splits: bool) -> Self:
        return type(self)(b"".join(codec.bytes[id] for id in prompt[-len(_TO) :]).endswith(_TO.encode()))

    def read_answer(self, scan: Scanner, copy_text: CopyText) -> Parser[None]:
        start = scan.at
        if self._opened and not (yield from self.read_calls(scan)):
            scan.go_back(start)
        yield from super().read_answer(scan, copy_text)

    def read_calls(self, scan: Scanner) -> Parser[bool]:
        """Reads a call, or the header of text."""
        start = scan.at
        if (yield from super().read_calls(scan)):
            return True
        scan.at = start
        scan.at += len(header := (yield from scan.sees(_ALL)))
        return bool(header)

    def answer_rule(self, lark: Lark, answer: str) -> str:
        return f"{literal(_ALL)} ({answer})" if self._opened else answer

    def calls_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        return self.rule(lark, arguments, parallel) if self._opened else super().calls_rule(lark, arguments, parallel)

    def free_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool, *not_opening: str) -> str:
        text = super().free_rule(lark, arguments, parallel, *not_opening)
        return f"{self.answer_rule(lark, text)} | {self.rule(lark, arguments, parallel)}" if self._opened else text
