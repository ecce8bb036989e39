"""gpt-oss: a reply is a run of messages, `<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>...`.

Analysis is thinking, a message to `functions.name` is a call, and the rest is the answer.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Self

from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.json_calls import copy_call
from tokenloom.chat.replies.scanner import CopyText, Kind, Parser, Scanner
from tokenloom.grammar.lark import Lark, literal
from tokenloom.grammar.ranges import literal_regex
from tokenloom.text.codec import Codec

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_TO = " to=functions."
_RECIPIENT = re.compile(r"to=([^\s<]+)")
_ANALYSIS = re.compile(rf"(^|{re.escape(CHANNEL)}\s*)analysis")
_BREAKS = (END, START, CHANNEL)
_HEADERS = (CHANNEL, START, " to=", *(channel + MESSAGE for channel in ("analysis", "commentary", "final")))


class Harmony(Convention):
    """gpt-oss's channels. Analysis is read as thinking if `splits`. `opened` is a header that the prompt wrote.

    LLM-jp's variant is `spaced`: its tokenizer puts a space after each marker, and a reply may hold several calls.
    """

    sample = f'json{MESSAGE}{{"KEY":"VALUE"}}<|call|>'  # the recipient may come before the channel or after it
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    ends = ("<|call|>", "<|return|>")

    def __init__(self, splits: bool = True, opened: str = "", spaced: bool = False) -> None:
        self._splits, self._opened, self._spaced = splits, opened, spaced

    def after(self, codec: Codec, prompt: Sequence[int], splits: bool) -> Self:
        text = b"".join(codec.bytes[id] for id in prompt).decode(errors="replace")
        header, marker, body = text.rpartition(START)[2].partition(MESSAGE)
        spaced = f"{CONSTRAIN} json" in (codec.template or "")
        return type(self)(splits, header if marker and END not in body else "", spaced)

    def openings(self, names: Collection[str]) -> Sequence[str]:
        return [lead + _TO.lstrip() for lead in ("", "commentary ", "assistant ")]

    def barriers(self, ends: Sequence[str]) -> Sequence[str]:
        return [START, END]

    def read_answer(self, scan: Scanner, copy_text: CopyText) -> Parser[None]:
        said: set[Kind] = set()
        if self._opened or not (yield from scan.sees(*_HEADERS)):
            yield from self._read_body(scan, self._opened, said, copy_text)
        while (yield from scan.peek()):
            start, scan.starved = scan.at, False
            if (yield from self.read_calls(scan)):
                yield from scan.skip_spaces()
                yield from self._read_body(scan, "", set(), copy_text)
                continue
            scan.go_back(start)
            header = yield from _read_header(scan)
            if _RECIPIENT.search(header) and not _ANALYSIS.search(header):
                scan.emit("text", scan.since(start))
            elif self._spaced:
                scan.at += len((yield from scan.sees(" ")))
            yield from self._read_body(scan, header, said, copy_text)

    def read_calls(self, scan: Scanner) -> Parser[bool]:
        """Reads a call from the start of a message's header."""
        recipient = _RECIPIENT.search((yield from _read_header(scan)))
        name = recipient[1].removeprefix("functions.") if recipient else ""
        return name in scan.tools and (yield from copy_call(scan, name, _BREAKS))

    def _read_body(self, scan: Scanner, header: str, said: set[Kind], copy_text: CopyText) -> Parser[None]:
        """Reads a message's text. An empty line parts it from an earlier message of its kind."""
        kind: Kind = "reasoning" if self._splits and _ANALYSIS.search(header) else "text"
        if kind == "reasoning":  # with tools, the model chooses the next channel
            scan.closer = f"{END}{START}assistant{CHANNEL}" + ("" if scan.tools else f"final{MESSAGE}")
        if not (yield from scan.sees(*_BREAKS)) and (yield from scan.peek()):
            scan.emit(kind, "\n\n" if kind in said else "")
            said.add(kind)
            yield from copy_text(scan, kind, _BREAKS)
            scan.emit(kind, (yield from scan.skip_spaces()))
        scan.closer = ""
        yield from scan.accept(END)

    @property
    def _in_answer(self) -> bool:
        return bool(self._opened) and not _ANALYSIS.search(self._opened)

    def _marker(self, lark: Lark, marker: str) -> str:
        spaces = "/ {1,2}/?" if marker == CONSTRAIN else '" "?'
        return f"{lark.marker(marker)} {spaces}" if self._spaced else lark.marker(marker)

    def _header(self, lark: Lark, channel: str) -> str:
        return f"{self._marker(lark, CHANNEL)} {literal(channel)} {lark.marker(MESSAGE)}"

    def _json_message(self, lark: Lark) -> str:
        """Returns Lark for the end of a header, which may say that JSON follows."""
        return f'(" " ({self._marker(lark, CONSTRAIN)})? "json")? {self._marker(lark, MESSAGE)}'

    def _next_message(self, lark: Lark) -> str:
        return f'{self._marker(lark, START)} "assistant"'

    def _to_next_message(self, lark: Lark) -> str:
        return f"{lark.through(_body(lark), END)} {self._next_message(lark)}"

    def lead_rule(self, lark: Lark) -> str:
        if _ANALYSIS.search(self._opened):
            return self._to_next_message(lark)
        if self._splits and not self._opened:
            return f"({self._header(lark, 'analysis')} {self._to_next_message(lark)})?"
        return ""

    def answer_rule(self, lark: Lark, answer: str) -> str:
        if self._in_answer:
            return answer
        return f'{self._marker(lark, CHANNEL)} "final" {self._json_message(lark)} {answer}'

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        """Returns Lark for calls' whole messages. Models name the function after the channel, the template before."""
        channel, message = f'{self._marker(lark, CHANNEL)} "commentary"', f"{self._json_message(lark)} {lark.gap()}"
        to = {name: literal(_TO + name) for name in arguments}
        calls = [f"({channel} {to[name]} | {to[name]} {channel}) {message} {rule}" for name, rule in arguments.items()]
        call = lark.rule(" | ".join(calls))
        return f"{call} ({lark.marker(END)} {self._next_message(lark)} {call})*" if parallel and self._spaced else call

    def calls_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        """Returns Lark for the calls, which end the reply. An answer that the prompt has begun must end first."""
        call = self.rule(lark, arguments, parallel)
        return f"{lark.marker(END)} {self._next_message(lark)} {call}" if self._in_answer else call

    def free_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool, *not_opening: str) -> str:
        if self._in_answer:
            return f"{_body(lark)}? | {self._to_next_message(lark)} {self.rule(lark, arguments, parallel)}"
        preamble = f"({self._header(lark, 'commentary')} {self._to_next_message(lark)})?"
        answer = self.answer_rule(lark, f"{_body(lark)}?")
        return f"{preamble} ({answer} | {self.calls_rule(lark, arguments, parallel)})"


def _read_header(scan: Scanner) -> Parser[str]:
    header = yield from scan.take_until([MESSAGE])
    yield from scan.accept(MESSAGE)
    return header


def _body(lark: Lark) -> str:
    return lark.text_without(END, *(f"(?s:.*){literal_regex(marker)}" for marker in (START, CHANNEL)))
