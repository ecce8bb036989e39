"""Mistral: `[TOOL_CALLS]` and a JSON list, or in later models `[TOOL_CALLS]name[ARGS]{...}` for each call."""

from collections.abc import Collection, Mapping, Sequence

from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.json_calls import call_rule, copy_call, read_call, spaced
from tokenloom.chat.replies.scanner import Parser, Scanner
from tokenloom.grammar.lark import Lark, literal

CALLS, ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_AN_ID = "[a-zA-Z0-9]{9}"


class MistralListCalls(Convention):
    sample = CALLS + '[{"name":"NAME","arguments":{"KEY":"VALUE"}'
    markers = (CALLS,)
    unmistakable = False

    def openings(self, names: Collection[str]) -> Sequence[str]:
        return ["[{", "[ {", "[\n"]

    def read_calls(self, scan: Scanner) -> Parser[bool]:
        end = None
        while (yield from scan.accept("[" if end is None else ",")) and (yield from read_call(scan, self.markers)):
            end = scan.at
        if end is not None:
            scan.go_back(end)
            yield from scan.accept("]")
        return end is not None

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        call = lark.rule(call_rule(lark, arguments))
        opener, comma, closer = (spaced(lark, literal(mark)) for mark in "[,]")
        return f"{opener} {call} ({comma} {call})* {closer}" if parallel else f"{opener} {call} {closer}"


class MistralArgsCalls(Convention):
    sample = CALLS + "NAME" + ARGS + '{"KEY":"VALUE"}'
    markers = (CALLS, ID, ARGS)

    def openings(self, names: Collection[str]) -> Sequence[str]:
        return [name + marker for name in names for marker in (ID, ARGS)]

    def read_calls(self, scan: Scanner) -> Parser[bool]:
        yield from scan.skip_spaces()
        name = yield from scan.take_while(lambda character: character != "[" and not character.isspace())
        if (yield from scan.accept(ID)):
            yield from scan.take_while(str.isalnum)
        is_call = name in scan.tools and (yield from scan.accept(ARGS))
        return is_call and (yield from copy_call(scan, name, self.markers))

    def _after_name(self, lark: Lark) -> str:
        return lark.marker(ARGS)

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        between = f"{self._after_name(lark)} {lark.gap()}"
        call = " | ".join(f"{literal(name)} {between} {rule}" for name, rule in arguments.items())
        return self.repeated(lark, call, parallel)


class MistralArgsWithIdCalls(MistralArgsCalls):
    sample = CALLS + "NAME" + ID + "ID" + ARGS + '{"KEY":"VALUE"}'

    def _after_name(self, lark: Lark) -> str:
        return f"({lark.marker(ID)} /{_AN_ID}/)? {lark.marker(ARGS)}"
