"""The interface of a tool-call convention: how its calls are read, and their grammar."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from tokenloom.chat.replies.argument_grammars import WriterFactory, json_arguments_grammar
from tokenloom.chat.replies.scanner import CopyText, Parser, Scanner
from tokenloom.grammar.grammars import schema_text
from tokenloom.grammar.lark import Lark
from tokenloom.text.codec import Codec


class Convention(ABC):
    # How a template writes the call NAME(KEY="VALUE"), without whitespace, if the convention is not learnt from it.
    sample: str
    # The first starts a call. The parser is shown the special tokens in them.
    markers: tuple[str, ...]
    # Whether a call can be told from JSON that is an answer.
    always_marked = True
    # The marker that ends a call, if there is one.
    closer: str | None = None
    # Whether a call that lacks its first marker still looks like nothing else. JSON may be an answer.
    unmistakable = True
    # Whether a model may write its calls once more, without the first marker, as LFM2 does. They count once.
    echoes = False
    # Tokens that end a reply, whether or not the checkpoint lists them.
    ends: tuple[str, ...] = ()
    # Writes the grammar of a call's arguments, unless they are JSON.
    writer: WriterFactory | None = None

    def after(self, codec: Codec, prompt: Sequence[int], splits: bool) -> Self:
        """Returns the convention for the reply to a prompt. `splits` says that thinking is to be set apart."""
        return self

    @abstractmethod
    def read_calls(self, scan: Scanner) -> Parser[bool]:
        """Reads the calls that follow the first marker. Returns False, having emitted nothing, if there is none."""

    def openings(self, names: Collection[str]) -> Sequence[str]:
        """Returns the ways in which a call can start after its first marker. These find a call that lacks it."""
        return ["{"]

    def barriers(self, ends: Sequence[str]) -> Sequence[str]:
        """Returns what an unmarked call, or one in thinking, cannot hold. `ends` end the text around it."""
        return [*ends, self.markers[0]]

    @abstractmethod
    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        """Returns Lark for what follows the first marker, given each tool's name and the Lark for its arguments."""

    def arguments_rule(self, lark: Lark, tool: str, parameters: Mapping[str, Any]) -> str:
        name = f"the parameters of {tool}"
        text = schema_text(name, parameters)
        if self.writer is None:
            return lark.subgrammar(json_arguments_grammar(name, text))
        return self.writer(lark, name, schema := json.loads(text)).value(schema)

    def repeated(self, lark: Lark, expression: str, parallel: bool) -> str:
        """Returns Lark for a call after its marker and, if `parallel`, for more of them, each with a marker."""
        call = lark.rule(expression)
        return f"{call} ({lark.gap()} {lark.marker(self.markers[0])} {call})* {lark.gap()}" if parallel else call

    def lead_rule(self, lark: Lark) -> str:
        """Returns Lark for what may come before the answer or the calls, if the convention has thinking of its own."""
        return ""

    def answer_rule(self, lark: Lark, answer: str) -> str:
        """Returns Lark for a reply that is no call, given the Lark for its text."""
        return answer

    def calls_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        """Returns Lark for a reply that is all calls."""
        return f"{lark.gap()} {lark.marker(self.markers[0])} {self.rule(lark, arguments, parallel)}"

    def free_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool, *not_opening: str) -> str:
        """Returns Lark for any text that starts with none of the regexes `not_opening`, and then perhaps calls."""
        text = lark.text_without(self.markers[0], *not_opening)
        calls = f"{lark.through(text, self.markers[0])} {self.rule(lark, arguments, parallel)}"
        return f"{lark.mentions(text, self.markers, but=self.markers[0])} ({text}? | {calls})"

    def read_answer(self, scan: Scanner, copy_text: CopyText) -> Parser[None]:
        while True:
            yield from copy_text(scan, "text", self.markers[:1])
            start = scan.at
            if not (yield from scan.accept(self.markers[0])):
                break
            after, scan.starved = scan.at, False
            if (yield from self.read_calls(scan)):
                if self.echoes:
                    yield from scan.accept(scan.since(after).strip())
                while self.closer and (yield from scan.accept(self.closer)):
                    pass
                continue
            scan.go_back(start)
            if (yield from scan.peek()):
                scan.at = after
                scan.emit("text", scan.since(start))
        if not scan.calls:
            yield from scan.copy_rest()
