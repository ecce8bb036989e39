"""Writes pieces of llguidance's Lark."""

import json
import re

from tokenloom.grammar.definitions import Definitions
from tokenloom.text.codec import Codec

ANY = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text)


def escape(text: str) -> str:
    """For use inside /.../. Python's own escapes are not all Rust's."""
    return re.sub(r"\W", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


class Lark(Definitions):
    """Collects the definitions that the expressions from its methods refer to."""

    def __init__(self, codec: Codec) -> None:
        super().__init__()
        self._codec = codec

    def _special(self, marker: str) -> str | None:
        id = self._codec.token_to_id(marker)
        return f"<[{id}]>" if id in self._codec.special_ids else None

    def marker(self, marker: str) -> str:
        return self._special(marker) or literal(marker)

    def text_without(self, marker: str, *openings: str) -> str:
        """Any text that neither holds the marker nor starts with one of these patterns."""
        banned = [f"(?s:.*){escape(marker)}", *openings]
        return self.terminal(" & ".join([ANY, *(f"~/{pattern}(?s:.*)/" for pattern in banned)]))

    def through(self, text: str, marker: str, may_be_empty: bool = True) -> str:
        """The lexer never goes back, so a marker that is ordinary text must be one lexeme with the text before it."""
        special = self._special(marker)
        return f"{text}{'?' * may_be_empty} {special}" if special else self.terminal(f"{text} {literal(marker)}")

    def between(self, opener: str, text: str, closer: str) -> str:
        """With ordinary markers it is one lazy lexeme, which wins over any other that starts the same way."""
        if self._special(opener) or self._special(closer):
            return f"{self.marker(opener)} {self.through(text, closer)}"
        return self.rule(self.terminal(f"{literal(opener)} {text} {literal(closer)}"), "[lazy]")
