"""gpt-oss: a reply is a run of messages, `<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>...`.

Analysis is thinking, a message to `functions.name` is a call, and the rest is the answer.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tokenloom.errors import ArgumentError
from tokenloom.replies.conventions.base import Convention
from tokenloom.replies.json_calls import read_value
from tokenloom.replies.lark import Lark, escape, literal
from tokenloom.replies.scanner import Kind, Reading, Scanner
from tokenloom.text.codec import Codec

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_TO = " to=functions."
_RECIPIENT = re.compile(r"to=([^\s<]+)")
_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")
_BREAKS = (END, START, CHANNEL)


class Harmony(Convention):
    """It reads the thinking too, if it `splits` that from the text. `opened` is a header that the prompt wrote."""

    sample = f'to=functions.NAME{CHANNEL}commentaryjson{MESSAGE}{{"KEY":"VALUE"}}'
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    ends = ("<|call|>", "<|return|>")

    def __init__(self, splits: bool = True, opened: str = "") -> None:
        self._splits, self._opened = splits, opened

    @classmethod
    def after(cls, codec: Codec, prompt: Sequence[int], splits: bool) -> Self:
        text = b"".join(codec.bytes[id] for id in prompt).decode(errors="replace")
        header, marker, body = text.rpartition(START)[2].partition(MESSAGE)
        return cls(splits, header if marker and END not in body else "")

    def fit(self, name: str, message: dict[str, Any]) -> dict[str, Any]:
        """The template would drop a second call, and has one place for all that is said before the first."""
        if len(message["tool_calls"]) > 1:
            raise ArgumentError(
                f"This model's template takes one call in a message, and {name} has more. Give each call a message of "
                "its own, followed by its result"
            )
        if message.get("content") and message.get("thinking"):
            said = f"{message['thinking']}\n\n{message['content']}"
            return message | {"content": "", "thinking": said, "reasoning_content": said}
        return message

    def read_answer(self, scan: Scanner) -> Reading[None]:
        said: set[Kind] = set()
        if self._opened or not (yield from scan.sees(CHANNEL, START, " to=")):
            yield from self._read_body(scan, self._opened, said)
        while (yield from scan.peek()):
            start = scan.at
            if (yield from self.read_calls(scan)):
                continue
            scan.at = start
            header = yield from _read_header(scan)
            if _RECIPIENT.search(header) and not _ANALYSIS.search(header):
                scan.emit("text", scan.since(start))
            yield from self._read_body(scan, header, said)

    def read_calls(self, scan: Scanner) -> Reading[bool]:
        """From the start of a message."""
        recipient = _RECIPIENT.search((yield from _read_header(scan)))
        name = recipient[1].removeprefix("functions.") if recipient else ""
        yield from scan.skip_spaces()
        if name not in scan.names or not (yield from scan.sees("{")):
            return False
        scan.emit("call", name)
        yield from read_value(scan, _BREAKS, emit=True)
        yield from scan.skip_spaces()
        if not (yield from scan.sees(START, CHANNEL)):
            yield from self._read_body(scan, "", set())
        return True

    def _read_body(self, scan: Scanner, header: str, said: set[Kind]) -> Reading[None]:
        """An empty line parts it from an earlier message of its kind."""
        kind: Kind = "reasoning" if self._splits and _ANALYSIS.search(header) else "text"
        if not (yield from scan.sees(*_BREAKS)) and (yield from scan.peek()):
            scan.emit(kind, "\n\n" if kind in said else "")
            said.add(kind)
            yield from scan.copy_until(kind, _BREAKS)
            scan.emit(kind, (yield from scan.skip_spaces()))
        yield from scan.accept(END)

    def lead_rule(self, lark: Lark) -> str:
        if _ANALYSIS.search(self._opened):
            return _to_next_message(lark)
        return f"({_header(lark, 'analysis')} {_to_next_message(lark)})?" if self._splits and not self._opened else ""

    def answer_rule(self, lark: Lark, answer: str) -> str:
        if self._opened and not _ANALYSIS.search(self._opened):
            return answer
        return f'{lark.marker(CHANNEL)} "final" (" " {_json(lark)})? {lark.marker(MESSAGE)} {answer}'

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        """A whole message. The model names the function after the channel, and the template before it."""
        channel, message = f'{lark.marker(CHANNEL)} "commentary"', f'(" " {_json(lark)})? {lark.marker(MESSAGE)}'
        to = {name: literal(_TO + name) for name in arguments}
        calls = [f"({channel} {to[name]} | {to[name]} {channel}) {message} {rule}" for name, rule in arguments.items()]
        return lark.rule(" | ".join(calls))

    def calls_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        """Never several: a call ends the reply."""
        if self._opened and not _ANALYSIS.search(self._opened):
            raise ArgumentError("The prompt has begun this model's answer, so no call can follow. Leave out tools")
        return self.rule(lark, arguments, parallel)

    def free_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool, *not_opening: str) -> str:
        preamble = f"({_header(lark, 'commentary')} {_to_next_message(lark)})?"
        answer = self.answer_rule(lark, f"{_body(lark)}?")
        return f"{preamble} ({answer} | {self.calls_rule(lark, arguments, parallel)})"


def _read_header(scan: Scanner) -> Reading[str]:
    header = yield from scan.take_until([MESSAGE])
    yield from scan.accept(MESSAGE)
    return header


def _header(lark: Lark, channel: str) -> str:
    return f"{lark.marker(CHANNEL)} {literal(channel)} {lark.marker(MESSAGE)}"


def _json(lark: Lark) -> str:
    return f'{lark.marker(CONSTRAIN)}? "json"'


def _body(lark: Lark) -> str:
    return lark.text_without(END, *(f"(?s:.*){escape(marker)}" for marker in (START, CHANNEL)))


def _to_next_message(lark: Lark) -> str:
    return f'{lark.through(_body(lark), END)} {lark.marker(START)} "assistant"'
