"""Hermes, Qwen 2.5 and Qwen3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from collections.abc import Mapping

from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.json_calls import call_rule, read_call
from tokenloom.chat.replies.scanner import Parser, Scanner
from tokenloom.grammar.lark import Lark

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class HermesCalls(Convention):
    sample = OPEN + '{"name":"NAME","arguments":{"KEY":"VALUE"}}' + CLOSE
    markers = (OPEN, CLOSE)
    closer = CLOSE
    unmistakable = False

    def read_calls(self, scan: Scanner) -> Parser[bool]:
        if not (yield from read_call(scan, self.markers)):
            return False
        start, scan.starved = scan.at, False
        yield from scan.take_while(lambda character: character == "}" or character.isspace())  # a brace too many
        if not (yield from scan.accept(CLOSE)):
            scan.go_back(start)
        return True

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        return self.repeated(lark, f"{call_rule(lark, arguments)} {lark.gap()} {lark.marker(CLOSE)}", parallel)
