"""Grammars for a tool's arguments in the conventions that do not write them in JSON."""

import json
from collections.abc import Mapping
from typing import Any

from tokenloom.chat.replies.lark import Lark
from tokenloom.grammar.combining import Case
from tokenloom.grammar.grammars import schema_text
from tokenloom.grammar.json_grammar import JsonWriter
from tokenloom.grammar.strings import bare


class BareWriter(JsonWriter):
    """Strings have no escapes, and Python's words for true, false and null will do, as Jinja prints them."""

    lark: Lark
    spelling = staticmethod(bare)

    def __init__(self, lark: Lark, tool: str, parameters: Mapping[str, Any]) -> None:
        self.name = f"the parameters of {tool}"
        self.root = json.loads(schema_text(self.name, parameters))
        super().__init__(lark, self.name, self.root)

    def arguments(self) -> str:
        return self.value(self.root)

    def scalar(self, case: Case) -> str | None:
        if case["type"] in ("boolean", "null"):
            return f'{super().scalar(case)} | "{case["const"]}"'
        return None if case["type"] == "string" else super().scalar(case)

    def text(self, case: Case, end: str) -> str:
        """A terminal for a string that does not hold the marker at which a reader would end it."""
        return self.lark.terminal(f"({self.strings.content(case)}) & {self.lark.text_without(end)}")
