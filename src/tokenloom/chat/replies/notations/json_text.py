"""Calls whose arguments are JSON, with the name beside them in one object or before them."""

from collections.abc import Collection, Mapping, Sequence

from tokenloom.chat.call_layout import CallLayout, is_tag
from tokenloom.chat.replies.json_calls import call_rule, copy_call, read_call
from tokenloom.chat.replies.notations.base import Notation, markup_parts, markup_rule
from tokenloom.chat.replies.scanner import Parser, Scanner
from tokenloom.grammar.lark import Lark

_ID, _ARGS = "[CALL_ID]", "[ARGS]"  # Mistral's models may write an id before the second, whatever their template does


class ObjectCall(Notation):
    """`{"name": ..., "arguments": {...}}`, as Hermes, Qwen3 and Nemotron Nano 2 write it."""

    unmistakable = False

    def read(self, scan: Scanner) -> Parser[bool]:
        return read_call(scan, self.markers)

    def rule(self, lark: Lark, arguments: Mapping[str, str]) -> str:
        return call_rule(lark, arguments)

    def openings(self, names: Collection[str]) -> Sequence[str]:
        return ["{"]


class NameAndJson(Notation):
    """`name[ARGS]{...}`, as Mistral writes it, and DeepSeek and Kimi with other markup, which may be left out."""

    def __init__(self, layout: CallLayout) -> None:
        self._takes_id = layout.after_name == _ARGS
        super().__init__(layout, [_ID] * self._takes_id)

    def read(self, scan: Scanner) -> Parser[bool]:
        if not (name := (yield from self.read_name(scan))):
            return False
        if self._takes_id and (yield from scan.accept(_ID)):
            yield from scan.take_while(str.isalnum)
        for piece in self.after_name:
            yield from scan.accept(piece)
        return (yield from copy_call(scan, name, self.markers))

    def rule(self, lark: Lark, arguments: Mapping[str, str]) -> str:
        def head(name: str) -> str:
            if not self._takes_id:
                return lark.joined([*self.name_parts(name), *markup_parts(lark, self.after_name)])
            id = f"({lark.marker(_ID)} /[a-zA-Z0-9]{{9}}/)?"
            return f"{lark.joined(self.name_parts(name))} {id} {markup_rule(lark, self.after_name)}"

        return " | ".join(f"{head(name)} {lark.gap()} {rule}" for name, rule in arguments.items())

    def openings(self, names: Collection[str]) -> Sequence[str]:
        tags = [*filter(is_tag, self.after_name[:1]), *[_ID] * self._takes_id]
        return [name + tag for name in names for tag in tags]
