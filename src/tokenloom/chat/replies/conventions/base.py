"""What a convention provides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tokenloom.chat.replies.any_order import json_arguments_rule
from tokenloom.chat.replies.lark import Lark, literal
from tokenloom.chat.replies.scanner import Reading, Scanner
from tokenloom.chat.replies.stray_calls import StrayCalls
from tokenloom.grammar.grammars import schema_text
from tokenloom.grammar.json_grammar import GAP


def gap(lark: Lark) -> str:
    """Lark for whitespace that may be left out."""
    return f"{lark.terminal(GAP)}?"


def mentions_rule(lark: Lark, text: str, markers: Sequence[str]) -> str:
    """Lark for runs of text that each end in a marker that is a special token. Empty if text can spell them all."""
    special = [rule for marker in markers if (rule := lark.marker(marker)) != literal(marker)]
    return f"({text}? ({' | '.join(special)}))*" if special else ""


class Convention(ABC):
    # How a template writes the call NAME(KEY="VALUE") with the id ID, without whitespace.
    sample: str
    # The first starts a call. The parser is shown them even when they are special tokens.
    markers: tuple[str, ...]
    # Whether a call can be told from JSON that is an answer.
    always_marked = True
    # The marker that ends a call, if there is one.
    closer: str | None = None
    # Whether a call that lacks its first marker still looks like nothing else. JSON may be an answer.
    unmistakable = True
    # Tokens that end a reply, whether or not the checkpoint lists them.
    ends: tuple[str, ...] = ()

    @abstractmethod
    def read_calls(self, scan: Scanner) -> Reading[bool]:
        """Reads what follows the first marker. False if it is no call, and then nothing was emitted."""

    @abstractmethod
    def openings(self, names: Collection[str]) -> Sequence[str]:
        """What the text after the first marker starts with, by which a call that lacks the marker is found."""

    def barriers(self, ends: Sequence[str]) -> Sequence[str]:
        """What such a call, or one in thinking, cannot hold, given the markers that end the text around it."""
        return [*ends, self.markers[0]]

    @abstractmethod
    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        """Lark for what follows the first marker, given each tool's name and the Lark for its arguments."""

    def arguments_rule(self, lark: Lark, tool: str, parameters: Mapping[str, Any]) -> str:
        name = f"the parameters of {tool}"
        return lark.rule(json_arguments_rule(name, schema_text(name, parameters)))

    def repeated(self, lark: Lark, call: str, parallel: bool) -> str:
        """Lark for a call that follows its marker and, if `parallel`, for more of them, each with a marker."""
        return f"{call} ({gap(lark)} {lark.marker(self.markers[0])} {call})* {gap(lark)}" if parallel else call

    def lead_rule(self, lark: Lark) -> str:
        """What may come before the answer or the calls, if the convention has thinking of its own."""
        return ""

    def answer_rule(self, lark: Lark, answer: str) -> str:
        """A reply that is no call, given the Lark for its text."""
        return answer

    def calls_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        """A reply that is all calls."""
        return f"{gap(lark)} {lark.marker(self.markers[0])} {self.rule(lark, arguments, parallel)}"

    def free_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool, *not_opening: str) -> str:
        """Any text, which may hold a call that lacks its first marker, and then perhaps calls."""
        text = lark.text_without(self.markers[0], *not_opening)
        calls = f"{lark.through(text, self.markers[0])} {self.rule(lark, arguments, parallel)}"
        return f"{mentions_rule(lark, text, self.markers[1:])} ({text}? | {calls})"

    def read_answer(self, scan: Scanner, strays: StrayCalls | None) -> Reading[None]:
        while True:
            yield from strays.copy_text(scan, self.markers[:1]) if strays else scan.copy_until("text", self.markers[:1])
            start = scan.at
            if not (yield from scan.accept(self.markers[0])):
                break
            after, scan.starved = scan.at, False
            if (yield from self.read_calls(scan)):
                while self.closer and (yield from scan.accept(self.closer)):
                    pass
                continue
            scan.go_back(start)
            if (yield from scan.peek()):
                scan.at = after
                scan.emit("text", scan.since(start))
        if not scan.calls:
            yield from scan.copy_rest()
