"""Llama 3.1 to 3.3: the reply is `{"name": ..., "parameters": {...}}`, perhaps after `<|python_tag|>`."""

from collections.abc import Collection, Mapping, Sequence

from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.json_calls import call_rule, read_call
from tokenloom.chat.replies.lark import Lark, escape
from tokenloom.chat.replies.scanner import Reading, Scanner
from tokenloom.chat.replies.stray_calls import StrayCalls

TAG = "<|python_tag|>"


class Llama3(Convention):
    sample = '{"name":"NAME","parameters":{"KEY":"VALUE"}}'
    markers = (TAG,)
    always_marked = False
    unmistakable = False

    def openings(self, names: Collection[str]) -> Sequence[str]:
        return ["{"]

    def read_answer(self, scan: Scanner, strays: StrayCalls | None) -> Reading[None]:
        start = scan.at
        if not scan.said and not (yield from self.read_calls(scan)):
            scan.at = start
        yield from super().read_answer(scan, strays)

    def read_calls(self, scan: Scanner) -> Reading[bool]:
        end = None
        while (yield from read_call(scan, self.markers)):
            end = scan.at
            yield from scan.accept(";")
        if end is not None:
            scan.go_back(end)
        return end is not None

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        """Never several: the template would refuse them in the next turn."""
        return lark.rule(call_rule(lark, arguments))

    def calls_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        return f"{lark.marker(TAG)}? {self.rule(lark, arguments, parallel)}"

    def free_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool, *not_opening: str) -> str:
        """Text may be JSON, but none that would be read as a call."""
        named = rf'"name"\s*:\s*"({"|".join(map(escape, arguments))})"'
        call = rf'\s*\{{\s*("(type|id)"\s*:\s*"[^"]*"\s*,\s*)*({named}|"parameters"|"arguments")'
        text = super().free_rule(lark, arguments, parallel, call, *not_opening)
        return f"{text} | {self.rule(lark, arguments, parallel)}"
