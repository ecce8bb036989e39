"""Llama 3.1 to 3.3: the reply is `{"name": ..., "parameters": {...}}`, perhaps after `<|python_tag|>`."""

from collections.abc import Mapping

from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.json_calls import call_rule, read_call
from tokenloom.chat.replies.scanner import CopyText, Parser, Scanner
from tokenloom.grammar.lark import Lark
from tokenloom.grammar.ranges import literal_regex

TAG = "<|python_tag|>"


class Llama3Calls(Convention):
    sample = '{"name":"NAME","parameters":{"KEY":"VALUE"}}'
    markers = (TAG,)
    always_marked = False
    unmistakable = False

    def read_answer(self, scan: Scanner, copy_text: CopyText) -> Parser[None]:
        start = scan.at
        if not scan.said and not (yield from self.read_calls(scan)):
            scan.at = start
        yield from super().read_answer(scan, copy_text)

    def read_calls(self, scan: Scanner) -> Parser[bool]:
        end = None
        while (yield from read_call(scan, self.markers)):
            end = scan.at
            yield from scan.accept(";")
        if end is not None:
            scan.go_back(end)
        return end is not None

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        """Returns Lark for one call only: the template would refuse several in the next turn."""
        return lark.rule(call_rule(lark, arguments))

    def calls_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        return f"{lark.marker(TAG)}? {self.rule(lark, arguments, parallel)}"

    def free_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool, *not_opening: str) -> str:
        """Returns Lark for a call or for text. The text may be JSON, but none that would be read as a call."""
        named = rf'"name"\s*:\s*"({"|".join(map(literal_regex, arguments))})"'
        call = rf'\s*\{{\s*("(type|id)"\s*:\s*"[^"]*"\s*,\s*)*({named}|"parameters"|"arguments")'
        text = super().free_rule(lark, arguments, parallel, call, *not_opening)
        return f"{text} | {self.rule(lark, arguments, parallel)}"
